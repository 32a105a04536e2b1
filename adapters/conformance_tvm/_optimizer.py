"""Relax's own optimizers, which are functions from weights, gradients and state to new ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import relax
from tvm.relax.training import optimizer

from conformance import Setup, Unavailable
from conformance_tvm._graphs import Key


class Optimizer:
    def __init__(self, setup: Setup) -> None:
        lacks = {
            "schedule": setup.schedule,
            "clipping": setup.clip_norm or setup.clip_value,
            "AdamW": setup.optimizer == "adamw",
            "choice of implementation": setup.implementation != "default",
        }
        for lack in (name for name, wanted in lacks.items() if wanted):
            raise Unavailable(f"Relax's optimizers have no {lack}.")
        self._setup = setup
        rate, decay = setup.learning_rate, setup.weight_decay
        if setup.optimizer == "adam":
            self._own = optimizer.Adam(rate, (setup.beta1, setup.beta2), setup.eps, decay)
            self._parts = ["mean", "square"]
        elif setup.momentum:
            more = setup.dampening, decay, setup.nesterov
            self._own, self._parts = (
                optimizer.MomentumSGD(rate, setup.momentum, *more),
                ["velocity"],
            )
        else:
            self._own, self._parts = optimizer.SGD(rate, decay), []

    def scalars(self, count: int) -> dict[Key, NDArray[Any]]:
        """The state that belongs to no parameter, after `count` updates."""
        setup, found = self._setup, {("scalar", "count"): np.array(count, np.int64)}
        for name in ("beta1", "beta2") if setup.optimizer == "adam" else ():
            # As the optimizer would have rounded it.
            factors = np.full(count + 1, getattr(setup, name), setup.dtype)
            factors[0] = 1
            found["scalar", name] = np.array(np.cumprod(factors)[-1])
        return found

    def variables(self, weights: dict[str, Any]) -> dict[Key, Any]:
        """The state in the order in which `function` takes it. This comes first."""
        # In place of `init`, which raises for Adam.
        own = self._own
        own.param_list, own.dtype, own.state = list(weights.values()), self._setup.dtype, ()
        types = {key: relax.TensorType((), x.dtype.name) for key, x in self.scalars(0).items()}
        types |= {(part, name): x.ty for part in self._parts for name, x in weights.items()}
        return {key: relax.Var("_".join(key).replace(".", "_"), x) for key, x in types.items()}

    def function(self) -> Any:
        return self._own.get_function().without_attr("global_symbol")
