"""Where the package and its goldens lie."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = None if (PACKAGE / "_shipped").is_dir() else PACKAGE.parent
"""The clone that the package runs from, unless it was installed from a wheel."""
SHIPPED_GOLDENS = CHECKOUT / "golden" if CHECKOUT else PACKAGE / "_shipped"
