"""The ways to run one recipe: precisions, layouts, and splitting its batches."""

from collections.abc import Mapping

from conformance._core.contract import Setup

FULL = ("float64", "float32")
AUTOCAST = ("bfloat16", "float16")
MIXED = ("tf32", *AUTOCAST)
"""Their weights and optimizer state are float32."""
PRECISION_NAMES = (*FULL, *MIXED)
AXES = ("ranks", "accumulation", "channels_last", *MIXED, "strides")


def stored_as(precision: str) -> str:
    return "float32" if precision in MIXED else precision


def axes_of(setup: Setup) -> list[str]:
    """Those that an adapter must have declared."""
    used = {"ranks": setup.ranks > 1, "accumulation": setup.accumulation > 1}
    used |= {"channels_last": setup.channels_last, setup.precision: bool(setup.precision)}
    return [axis for axis, on in used.items() if on]


def as_platform(ranks: int, accumulation: int, channels_last: bool) -> dict[str, str]:
    """Defaults that older pins do not name are left out, so that those still match."""
    found = {"ranks": str(ranks)}
    found |= {"accumulation": str(accumulation)} if accumulation > 1 else {}
    return found | ({"layout": "channels-last"} if channels_last else {})


def describe_axes(platform: Mapping[str, str]) -> str:
    """Empty for one rank, one batch and the usual layout."""
    counts = {"ranks": "ranks", "accumulation": "micro-batches"}
    words = [f"{platform[k]} {noun}" for k, noun in counts.items() if platform.get(k, "1") != "1"]
    return ", ".join(filter(None, [*words, platform.get("layout")]))


def with_axes(text: str, *axes: str) -> str:
    return ", ".join(filter(None, (text, *axes)))
