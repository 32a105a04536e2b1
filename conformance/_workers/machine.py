"""What about this machine decides how float32 rounds."""

import hashlib
import os
import platform
from functools import cache
from pathlib import Path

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
    if device != "cpu":
        return common
    switches = {name: os.environ[name] for name in _KERNEL_SWITCHES if name in os.environ}
    return common | _processor() | {"threads": str(threads)} | switches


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
