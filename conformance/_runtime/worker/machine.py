"""What about this machine decides how float32 rounds."""

import hashlib
import os
import platform
import re
import subprocess
from functools import cache
from pathlib import Path

_NVIDIA_MODULE = Path("/proc/driver/nvidia/version")
_KERNEL_SWITCHES = (
    "ATEN_CPU_CAPABILITY",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
)


def describe_platform(device: str, threads: int, dtype: str) -> dict[str, str]:
    common = {"system": f"{platform.system()} {platform.machine()}", "precision": dtype}
    common["ranks"] = "1"
    if (kind := device.partition(":")[0]) != "cpu":
        return common if kind == "cuda" else common | {"device type": kind}
    switches = {name: os.environ[name] for name in _KERNEL_SWITCHES if name in os.environ}
    return common | _processor() | {"threads": str(threads)} | switches


def describe_driver(device: str) -> dict[str, str]:
    """It counts as a library: an upgrade may move a pin, and does not make a new platform."""
    if device.partition(":")[0] != "cuda":
        return {}
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        text = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        text = _NVIDIA_MODULE.read_text() if _NVIDIA_MODULE.exists() else ""
    found = re.search(r"\d+(\.\d+)+", text)
    return {"driver": found[0] if found else "unknown"}


@cache
def _processor() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    first = cpuinfo.read_text().split("\n\n")[0] if cpuinfo.exists() else ""
    facts = {k.strip(): v.strip() for k, _, v in (x.partition(":") for x in first.splitlines())}
    flags = " ".join(sorted(facts.get("flags", facts.get("Features", "")).split()))
    return {
        "cpu": facts.get("model name") or facts.get("CPU part") or platform.processor(),
        "cpu_cache": facts.get("cache size", ""),
        "cpu_flags": hashlib.sha256(flags.encode()).hexdigest()[:12],
    }
