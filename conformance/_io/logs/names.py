"""What a name in a log stands for."""

import re
from functools import lru_cache
from typing import Literal

Role = Literal["loss", "top-1", "top-5", "seconds", "step", "epoch", ""]

VALIDATION = ("val", "valid", "validation", "validate", "validating", "eval", "evaluation")
VALIDATION += ("evaluate", "evaluating", "test", "testing", "dev")  # type: ignore[assignment]
TRAINING = ("train", "training")
_ABOUT_A_LOSS = {"scale", "scaler", "scaling", "weight", "weights", "fn", "type", "time", "coef"}
_ABOUT_A_LOSS |= {"lambda", "name", "diff", "difference", "ppl"}
_STEPS = ("global step", "step", "steps", "iteration", "iter", "iters", "it", "batch")
_STEPS += ("batch id", "batch idx", "step id", "iter id", "num updates")  # type: ignore[assignment]
_OF_A_STEP = {*TRAINING, "trainer", "step", "batch", "iter"}
_BOUNDS = {"best", "min", "max", "lowest", "prev", "previous", "threshold"}
PART = 4
"""The `loss_rank` of a component of the loss, or of a summary."""
_SECONDS = ("seconds", "step time", "iter time", "batch time", "batch cost")
_ACCURACY = re.compile(r"\b(acc|accuracy|prec|top)( top)?( ?k)? ?([15])?\b")


def words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.lower())


def _without_unit(name: str) -> list[str]:
    """The words of a name without its unit, such as the "s" of "step_time: s"."""
    return words(re.sub(r": \w{1,2}$", "", name))


@lru_cache(4096)
def role(name: str) -> Role:
    own = [word for word in words(name) if word not in (*VALIDATION, *TRAINING, "trainer")]
    if any(word.endswith(("loss", "losses")) or "损失" in word for word in own):
        return "" if _ABOUT_A_LOSS.intersection(own) else "loss"
    own = [word for word in _without_unit(name) if word in own]
    text = " ".join(own)
    if text in _STEPS:
        return "step"
    if text in ("epoch", "epoch id", "ep"):
        return "epoch"
    if text in _SECONDS:
        return "seconds"
    found = _ACCURACY.search(text)
    if found and (found[1].startswith("acc") or found[4]):
        return "top-5" if "5" in own else "top-1"
    return ""


def is_validation(name: str) -> bool:
    return any(word.removesuffix("loss") in VALIDATION for word in words(name))


def is_training_loss(name: str) -> bool:
    return role(name) == "loss" and not is_validation(name)


def loss_rank(name: str) -> int:
    """`loss` is 0, `train_loss` 1, `total_loss` 2 and `lm loss` 3. Likewise in validation."""
    rest = {word for word in words(name) if word not in (*VALIDATION, "loss")}
    allowed = (set[str](), _OF_A_STEP, _OF_A_STEP | {"total", "all"}, _OF_A_STEP | {"lm"})
    return next((rank for rank, known in enumerate(allowed) if rest <= known), PART)


def is_bound(name: str) -> bool:
    """Whether it is a limit such as the best loss so far, which starts infinite or unset."""
    return not _BOUNDS.isdisjoint(words(name))


def step_rank(name: str) -> int:
    """Of several counters, the lowest rank is the step."""
    text = " ".join(_without_unit(name))
    return next(rank for rank, known in enumerate(_STEPS) if text.endswith(known))
