"""Helps tox find a Python for OneFlow, and says what to do where there is none."""

import logging
import os
import platform
from pathlib import Path
from typing import Any

from tox.plugin import impl
from tox.tox_env.errors import Fail, Skip


@impl
def tox_add_core_config(core_conf: Any, state: Any) -> None:
    """pyenv's shims hide every version but the selected one."""
    versions = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser() / "versions"
    found = map(str, versions.glob("3.10*/bin/python3.10"))
    state.conf.options.discover = [*getattr(state.conf.options, "discover", ()), *found]


@impl
def tox_env_teardown(tox_env: Any) -> None:
    if tox_env.name not in ("oneflow", "paddle-gpu"):
        return
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        logging.error(
            "%s has wheels only for Linux x86-64. Build it from source, and run "
            "`pytest conformance --python FRAMEWORK=PATH`.",
            tox_env.name,
        )
        return
    try:
        _ = tox_env.base_python
    except (Fail, Skip):
        logging.error(
            "OneFlow needs Python 3.10, and none was found. Install one (`pyenv install 3.10`, "
            "`uv python install 3.10`, or conda's python=3.10), then put python3.10 on PATH or "
            "run `tox --discover PATH`."
        )
