"""The learning rate that each step really uses, also when the schedule is resumed midway.

Step t's gradient is -1 at element t and 0 elsewhere, so plain SGD leaves the rates in the weight.
"""

from typing import Any

import numpy as np

from conformance._spec.operator_spec import Case, Draw, OperatorSpec, Results
from conformance._spec.optimizers.schedule import Schedule
from conformance._spec.rounded import Rounded


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    return {"weight": np.zeros(case.steps), "weight_gradients": -np.eye(case.steps)}


def _expect(case: Case, **_: Rounded) -> Results:
    settings = ("learning_rate", "period", "factor", "minimum", "warm_up_steps", "warm_up_start")
    schedule = Schedule(name=case.curve, **{name: case[name] for name in settings})
    rates = Rounded.of([schedule.rate(step) for step in range(case.steps)], case.dtype)
    # A rate may be computed from the one before, and a cosine's cancels near its minimum.
    rates = rates.widened(case.steps * rates.precision.operation * case.learning_rate)
    return {"weight": rates.move(lambda x: np.tril(np.broadcast_to(x, (case.steps,) * 2)))}


def _facts(case: Case) -> dict[str, Any]:
    return {
        "past_period": case.steps - 1 - case.warm_up_steps > case.period,
        "resumed_in_warm_up": case.resume_at <= case.warm_up_steps,
    }


SCHEDULE = OperatorSpec(
    name="schedule",
    options={
        "dtype": ("float32",),
        "learning_rate": (0.5,),
        "curve": ("step", "cosine", "constant"),
        "factor": (0.5, 0.125),
        "minimum": (0.0, 0.125),
        "warm_up_steps": (0, 1, 3),
        "warm_up_start": (0.25, 0.5),
        "resumed": ("no", "from_state", "from_step"),
    },
    sizes={
        "steps": (1, 2, 3, 4, 5, 6, 8, 12),
        "period": (1, 2, 3, 5, 12),
        "resume_at": (1, 2, 3, 4, 7),
    },
    inputs=_inputs,
    expect=_expect,
    differentiable=(),
    valid=lambda case: (
        (case.resumed == "no" or case.resume_at < case.steps)
        and (case.curve != "constant" or case.warm_up_steps > 0)
    ),
    facts=_facts,
    kinds=("ramp",),
)
