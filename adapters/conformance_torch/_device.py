"""Choosing a device, and making its kernels repeatable and exact."""

import subprocess

import torch

from conformance import Environment, Refused, Unavailable
from conformance_torch._kernels import choose_kernels
from conformance_torch._precision import confirm_products


def environment(mode: str, device: str) -> Environment:
    try:
        import torchvision
    except ModuleNotFoundError as error:
        if error.name != "torchvision":
            raise
        raise Unavailable("torchvision is not installed. Run `pip install torchvision`.") from None
    except RuntimeError as error:
        raise Refused(
            f"torchvision does not load with torch {torch.__version__} ({error}). Install both "
            "from one index, in releases that belong together."
        ) from None
    versions = {"torch": str(torch.__version__), "torchvision": torchvision.__version__}
    platform = {
        "kernels": torch.backends.cpu.get_cpu_capability(),
        "onednn": str(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled),
    }
    if (kind := _find(device).type) == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        platform = {"gpu": torch.cuda.get_device_name(device)}
    elif kind != "cpu":
        name = getattr(torch.get_device_module(kind), "get_device_name", str)
        platform = {"gpu": str(name(device))}
    elif mode == "static":
        versions["compiler"] = _compiler_version()
    return Environment(versions=versions, platform=platform)


def select(name: str, repeatable: bool = True) -> torch.device:
    device = _find(name)
    choose_kernels(name, repeatable)
    confirm_products(device, tf32=False)
    return device


def _find(name: str) -> torch.device:
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError:
        raise Refused(
            f"--device {name}: torch {torch.__version__} has no such back end. Install its plugin, "
            "or use --device cpu."
        ) from None
    if device.type == "cpu":
        return device
    if (device.index or 0) >= (count := module.device_count()):
        raise Refused(
            f"--device {name}: torch {torch.__version__} sees {count} GPUs of that kind. "
            "Check the driver and which of them are visible, or use --device cpu."
        )
    if hasattr(module, "set_device"):
        module.set_device(device.index or 0)
    return device


def _compiler_version() -> str:
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        compiler = get_cpp_compiler()
    except InvalidCxxCompiler:
        raise Unavailable("inductor needs a C++ compiler. Install g++, or set CXX.") from None
    return subprocess.check_output([compiler, "--version"], text=True).splitlines()[0]
