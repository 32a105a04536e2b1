"""Translating a checkpoint's names and layouts to torchvision's, and saying what does not fit."""

import re

import numpy as np

from conformance._core.contract import Array, Arrays, Batch, Shapes, owner
from conformance._core.errors import CannotJudge
from conformance._core.text import one_line
from conformance._spec.models.language import LanguageModel
from conformance._spec.models.model import Model

_MOST_LISTED = 12
_PADDLE = {"._mean": ".running_mean", "._variance": ".running_var"}


def translate(found: Arrays, model: Model, shapes: Shapes, new_head: bool, source: str) -> Arrays:
    head = f"{model.output}.weight"
    width = shapes[head][1] if head in shapes else 0
    shapes = {k: x for k, x in shapes.items() if not new_head or owner(k) != model.output}
    if not found:
        raise CannotJudge(f"{source} holds no tensors. Save the model's state_dict().")
    renamed = {_rename(name, model): tensor for name, tensor in found.items()}
    prefix = _prefix(renamed, shapes, source)
    tensors = {k.removeprefix(prefix): x for k, x in renamed.items() if k.startswith(prefix)}
    if head in tensors and any(name.endswith("._mean") for name in found):
        tensors[head] = tensors[head].T
    if isinstance(model, LanguageModel) and model.config["tied_head"] and head in tensors:
        _tie(tensors, head, next(iter(shapes)), source)
    with np.errstate(over="ignore"):
        faults = {name: _fault(tensors.get(name), shape) for name, shape in shapes.items()}
    for name in tensors:
        idle = re.fullmatch(model.unused, name) or owner(name) == model.output
        if name not in shapes and not idle and not name.startswith("optimizer"):
            faults[name] = f"is not part of {model.title}"
    if faults := {name: fault for name, fault in faults.items() if fault}:
        raise CannotJudge(_mismatch(source, faults, model, tensors.get(head, np.empty(0)), width))
    return {name: np.array(tensors[name], np.float32, order="C") for name in shapes}


def _tie(tensors: Arrays, head: str, embedding: str, source: str) -> None:
    """A checkpoint may hold a tied weight under either name, or under both."""
    if not np.array_equal(tensors.setdefault(embedding, tensors[head]), tensors[head]):
        raise CannotJudge(
            f"the model's head is tied to its embedding, but in {source} `{head}` differs from "
            f"`{embedding}`. Set `model.tied_head` to false."
        )


def _rename(name: str, model: Model) -> str:
    for pattern, replacement in model.other_names.items():
        name = re.sub(pattern, replacement, name)
    stem, dot, last = name.rpartition(".")
    return stem + _PADDLE.get(dot + last, dot + last)


def _prefix(tensors: Arrays, shapes: Shapes, source: str) -> str:
    """Such as ``module.`` or ``state_dict.model.``: the one under which most names are found."""
    first = next(iter(shapes))
    prefixes = {"", *(name.removesuffix(first) for name in tensors if name.endswith(first))}
    scores = {
        prefix: (sum(prefix + name in tensors for name in shapes), "ema" not in prefix.lower())
        for prefix in prefixes
    }
    best = sorted(prefix for prefix, score in scores.items() if score == max(scores.values()))
    if len(best) > 1 and max(scores.values())[0] > len(shapes) / 2:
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


def _mismatch(source: str, faults: dict[str, str], model: Model, head: Array, width: int) -> str:
    kinds: dict[str, list[str]] = {}
    for name, fault in faults.items():
        kinds.setdefault(fault if "[" not in fault else "shape", []).append(
            f"  {one_line(name)} {fault}"
        )
    lines = []
    for alike in kinds.values():
        more = len(alike) - _MOST_LISTED
        lines += [*alike[:_MOST_LISTED], *[f"  and {more} more like these"] * (more > 0)]
    fix = f"Use the weights of a {model.title}."
    if all(owner(name) == model.output for name in faults) and model.batch is Batch:
        other = head.ndim == 2 and head.shape[1] == width and "shape" in kinds
        fix = f"Pass {f'--classes {len(head)}, or ' * other}--new-head to draw a new last layer."
    return "\n".join([f"{source} does not fit the model, in {len(faults)} tensors:", *lines, fix])
