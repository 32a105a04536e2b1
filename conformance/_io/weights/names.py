"""Translating a checkpoint's names and layouts to torchvision's, and saying what does not fit."""

from __future__ import annotations

import re

import numpy as np

from conformance._core.arrays import Array
from conformance._core.errors import CannotJudge
from conformance._core.layers import Shapes
from conformance._core.text import one_line
from conformance._io.weights.formats import Tensors

_ANCHOR = "layer1.0.conv1.weight"
_MOST_LISTED = 12
_PADDLE = {"._mean": ".running_mean", "._variance": ".running_var"}
_BLOCK = r"resnet\.encoder\.stages\.(\d)\.layers\.(\d+)\."
_TRANSFORMERS = {
    r"resnet\.embedder\.embedder\.convolution\.": lambda _: "conv1.",
    r"resnet\.embedder\.embedder\.normalization\.": lambda _: "bn1.",
    _BLOCK + r"layer\.(\d)\.convolution\.": lambda x: f"{_block(x)}conv{int(x[3]) + 1}.",
    _BLOCK + r"layer\.(\d)\.normalization\.": lambda x: f"{_block(x)}bn{int(x[3]) + 1}.",
    _BLOCK + r"shortcut\.convolution\.": lambda x: f"{_block(x)}downsample.0.",
    _BLOCK + r"shortcut\.normalization\.": lambda x: f"{_block(x)}downsample.1.",
    r"classifier\.1\.": lambda _: "fc.",
}


def translate(found: Tensors, shapes: Shapes, source: str) -> dict[str, Array]:
    """If `shapes` has no head, the checkpoint's is passed over."""
    if not found:
        raise CannotJudge(f"{source} holds no tensors. Save the model's state_dict().")
    renamed = {_rename(name): tensor for name, tensor in found.items()}
    prefix = _prefix(renamed, shapes, source)
    tensors = {k.removeprefix(prefix): x for k, x in renamed.items() if k.startswith(prefix)}
    if "fc.weight" in tensors and any(name.endswith("._mean") for name in found):
        tensors["fc.weight"] = tensors["fc.weight"].T
    with np.errstate(over="ignore"):
        faults = {name: _fault(tensors.get(name), shape) for name, shape in shapes.items()}
    for name in tensors:
        idle = name.endswith("num_batches_tracked") or name in ("fc.weight", "fc.bias")
        if name not in shapes and not idle and not name.startswith("optimizer"):
            faults[name] = "is not part of ResNet-50"
    if faults := {name: fault for name, fault in faults.items() if fault}:
        raise CannotJudge(_mismatch(source, faults, tensors))
    return {name: np.array(tensors[name], np.float32, order="C") for name in shapes}


def _block(match: re.Match[str]) -> str:
    return f"layer{int(match[1]) + 1}.{match[2]}."


def _rename(name: str) -> str:
    for pattern, replacement in _TRANSFORMERS.items():
        name = re.sub(pattern, replacement, name)
    stem, dot, last = name.rpartition(".")
    return stem + _PADDLE.get(dot + last, dot + last)


def _prefix(tensors: Tensors, shapes: Shapes, source: str) -> str:
    """Such as ``module.`` or ``state_dict.model.``: the one under which most names are found."""
    prefixes = {name.removesuffix(_ANCHOR) for name in tensors if name.endswith(_ANCHOR)} or {""}
    scores = {
        prefix: (sum(prefix + name in tensors for name in shapes), "ema" not in prefix.lower())
        for prefix in prefixes
    }
    best = sorted(prefix for prefix, score in scores.items() if score == max(scores.values()))
    if len(best) > 1:
        raise CannotJudge(f"{source} holds several models, under {best}. Save one of them alone.")
    return best[0]


def _fault(tensor: Array | None, shape: tuple[int, ...]) -> str:
    if tensor is None:
        return "is missing"
    if tensor.dtype.kind != "f":
        return "does not hold floats of 16, 32 or 64 bits"
    if tensor.shape != shape:
        return f"is {list(tensor.shape)}, but should be {list(shape)}"
    return "" if np.isfinite(tensor.astype(np.float32)).all() else "holds NaN or infinity"


def _mismatch(source: str, faults: dict[str, str], tensors: Tensors) -> str:
    kinds: dict[str, list[str]] = {}
    for name, fault in faults.items():
        kinds.setdefault(fault if "[" not in fault else "shape", []).append(
            f"  {one_line(name)} {fault}"
        )
    lines = []
    for alike in kinds.values():
        more = len(alike) - _MOST_LISTED
        lines += [*alike[:_MOST_LISTED], *[f"  and {more} more like these"] * (more > 0)]
    fix = "Use the weights of a ResNet-50."
    if all(name.startswith("fc.") for name in faults):
        head = tensors.get("fc.weight", np.empty(0))
        other = head.ndim == 2 and head.shape[1] == 2048 and "shape" in kinds
        fix = f"Pass {f'--classes {len(head)}, or ' * other}--new-head to draw a new last layer."
    return "\n".join([f"{source} does not fit the model, in {len(faults)} tensors:", *lines, fix])
