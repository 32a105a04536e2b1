"""One call of an ATen operator: as a function of float64 tensors, and as the audit's record."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from conformance import Observed
from conformance_torch._audit import internals, table
from conformance_torch._audit.alone import Table, array, flat, native
from conformance_torch._audit.attention import FUSED, bound_of, checksums_of
from conformance_torch._audit.equivalents import drawn_by, equivalent, state_before
from conformance_torch._audit.resident import LARGEST_COPIED, Held, zeros_like
from conformance_torch._audit.runners import Runner
from conformance_torch._audit.tensors import (
    Noise,
    coarsest,
    dtype_of,
    home_of,
    is_dense,
    is_float,
    layout_of,
    raised,
    unseen,
    widened,
)


class Slot(NamedTuple):
    """Stands for a call's input of this number."""

    number: int


def substituted(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, list | tuple) and any(isinstance(x, kind | list | tuple) for x in value):
        return [substituted(x, kind, replace) for x in value]
    return value


@cache
def signature_of(function: Any) -> tuple[Table, Sequence[str]]:
    """Each argument with its default, and those that it writes to."""
    arguments = internals.schema_of(function).arguments
    written = [x.name for x in arguments if x.alias_info and x.alias_info.is_write]
    return {x.name: x.default_value for x in arguments}, table.entry_of(function).writes or written


def written_by(function: Any, args: Sequence[Any], kwargs: Table) -> list[Any]:
    defaults, written = signature_of(function)
    named = dict(zip(defaults, args, strict=False)) | kwargs if written else {}
    return flat([named.get(name) for name in written])


class OperatorCall:
    """Made before the call, and completed by `returned`. After `release` it keeps no tensor."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Table) -> None:
        defaults, written = signature_of(function)
        self.function, self.name = function, function.overloadpacket.__name__
        self._entry = table.entry_of(function)
        self._given = dict(zip(defaults, args, strict=False)) | kwargs
        self._named = named = defaults | self._given
        by_id = {id(x): (k, x) for k, own in reversed(named.items()) for x in flat(own)}
        order = list(dict.fromkeys(id(x) for own in named.values() for x in flat(own)))
        self.names = [by_id[x][0] for x in order]
        self.tensors = [by_id[x][1] for x in order]
        self.template = {
            k: substituted(x, torch.Tensor, lambda own: Slot(order.index(id(own))))
            for k, x in named.items()
        }
        self.passed = list(self._given)
        self.written = list(
            dict.fromkeys(order.index(id(x)) for k in written for x in flat(named[k]))
        )
        self.layouts = [layout_of(x) for x in self.tensors]
        self._equivalent = equivalent(self.name, named) if function.namespace == "aten" else None
        self.state = state_before(function, named)

    def returned(self, result: Any) -> list[Any]:
        """The outputs, with the inputs that it wrote to. What it drew becomes one more input."""
        results = flat(result)
        self.dtypes = [dtype_of(x) for x in results]
        self.count = len(results[: self._entry.judged])
        if (drawn := drawn_by(self.function, self._named, results, self.state)) is not None:
            self.template["drawn"] = Slot(len(self.tensors))
            self.tensors.append(drawn.clone())
            self.names.append("drawn")
            self.layouts.append(layout_of(self.tensors[-1]))
        self._kept = [i for i in self.written if all(self.tensors[i] is not x for x in results)]
        self._kept = [] if self.name.startswith("rrelu") else self._kept
        return results + [self.tensors[i] for i in self._kept]

    def only_overwrites(self, number: int) -> bool:
        name = self.names[number]
        return number in self.written and (name == "out" or self._entry.overwrites)

    def release(self) -> None:
        self.tensors, self._given, self._named = [], {}, {}

    def apply(self, tensors: Sequence[Any], widen: bool = True, lazy: bool = False) -> list[Any]:
        """It writes to `tensors` as the real call did. An output that it lacks is left empty.

        If it is `lazy`, only the outputs' gradients are wanted, and not their values.
        """
        named = {
            k: substituted(x, Slot, lambda x: tensors[x.number]) for k, x in self.template.items()
        }
        named = internals.tree_map(lambda x: _for_float64(x, widen), named)
        if self._equivalent:
            results = flat(self._equivalent(named | {"lazy": lazy}))
        else:
            results = flat(self._call({k: named[k] for k in self.passed}))
        results += [torch.empty(0)] * (len(self.dtypes) - len(results))
        return [raised(x) if widen else x for x in results] + [tensors[i] for i in self._kept]

    def _call(self, named: Table) -> Any:
        try:
            return self.function(**named | {k: False for k in named if k == "pin_memory"})
        except NotImplementedError:
            if (decomposed := internals.decompositions.get(self.function)) is None:
                raise
            return decomposed(*named.values())

    def observed(self, inputs: list[Any], outputs: list[Any]) -> Observed:
        dtype = coarsest(dtype_of(x) for x in (*self.tensors, *outputs[: self.count]))
        dtype = "tf32" if table.in_tf32(self.function, self.tensors[0]) else dtype
        real = all(is_dense(x) and not x.is_complex() for x in (*self.tensors, *outputs))
        first, entry = self.tensors[0], self._entry
        is_from_float8 = dtype.startswith("float8") and is_float(outputs[0])
        compares = not any(map(is_float, outputs))

        def function(tensors: list[Any], noise: Noise, backward: bool) -> list[Any]:
            own = [x.clone() if i in self.written else x for i, x in enumerate(tensors)]
            results = self.apply(own, lazy=backward)
            for i, x in enumerate(
                results if noise and backward and not self.function.is_view else ()
            ):
                x.data.copy_(noise(x.data, dtype, i, least=1))
            return results

        runner = Runner(function, self.layouts)
        settings = {k: x for k, x in self.template.items() if isinstance(x, bool | str | None)}
        return Observed(
            operator=f"{self.function.namespace}.{self.name}",
            inputs=inputs,
            names=["input" if x == "self" else x for x in self.names],
            dtype=dtype,
            output_dtype=self._output_dtype(outputs[0]) if is_from_float8 else "",
            run=self._as_it_is if compares else runner.on_host,
            run_nearby=runner.nearby,
            checksums=checksums_of(self.name, self.template),
            is_independent=self.name in FUSED,
            linear=entry.linear(self._named),
            bound=bound_of(self.name, self.template, dtype) if self.name in FUSED else None,
            variant=repr(settings) if any(isinstance(x, Held) for x in inputs) else "",
            device=first.device.type,
            axes=self._axes(outputs) if real else (),
            equation=self._equation() if real and is_float(outputs[0]) else None,
            running_sum=entry.running_sum,
            saturates=entry.saturates,
            approximates=entry.approximates,
            coordinates=max(*first.shape[2:], *outputs[0].shape[2:]) if entry.resizes else 0,
        )

    def _output_dtype(self, output: Any) -> str:
        """Of a call on float8. Tensor cores add up its products with about TF32's digits."""
        return coarsest([dtype_of(output), "tf32" if self._entry.is_product else "float64"])

    def without_values(self, inputs: list[Any], wanted: Collection[int]) -> list[Any]:
        """The `inputs`, with zeros for large ones on which no `wanted` gradient depends."""
        entry = self._entry
        return [
            zeros_like(x)
            if isinstance(x, Held)
            and x.dtype.kind == "f"
            and (entry.is_linear or (entry.is_product and self._is_sole_factor(i, wanted)))
            else x
            for i, x in enumerate(inputs)
        ]

    def _is_sole_factor(self, number: int, wanted: Collection[int]) -> bool:
        uses = sum(isinstance(x, Slot) and x.number == number for x in self.template.values())
        return uses == 1 and set(wanted) == {number}

    def _as_it_is(self, inputs: Any, *_: Any, **__: Any) -> list[Any]:
        """A comparison is exact, and its scalar is first rounded to the tensor's dtype."""
        with unseen(), torch.no_grad():
            pairs = zip(inputs, self.layouts, strict=True)
            tensors = [native(x, own | {"device": "cpu"}, strided=False) for x, own in pairs]
            return [array(x) for x in self.apply(tensors, widen=False)]

    def _equation(self) -> Any:
        own = self._entry.equation(self._named)
        if not own or not all(x.numel() for x in self.tensors):
            return None
        positions = [_number_of(self.template.get(name)) for name in own[2]]
        given = [x for x in positions if x is not None]
        return (*own[:2], positions) if len(set(given)) == len(given) else None

    def _axes(self, outputs: list[Any]) -> list[str]:
        tensors = [*self.tensors, *outputs]
        if all(x.numel() <= LARGEST_COPIED for x in tensors) or not (
            axes := table.axes_of(self.function)
        ):
            return []
        letters = partial(axes, self._named, outputs[0])
        named = [(k, x) for k, own in self._named.items() for x in flat(own)]
        if len({(id(x), letters(k, x)) for k, x in named}) > len({id(x) for _, x in named}):
            return []
        pairs = zip([*self.names, *[""] * len(outputs)], tensors, strict=True)
        return [
            "".join(
                "." if n == 1 else x
                for x, n in zip(letters(k, own).ljust(own.ndim, "."), own.shape, strict=False)
            )
            for k, own in pairs
        ]


def _number_of(argument: Any) -> int | None:
    """Of its one tensor, if it has any."""
    slots = argument if isinstance(argument, list) else [argument]
    return next((x.number for x in slots if x is not None), None)


def _for_float64(value: Any, widen: bool) -> Any:
    if isinstance(value, torch.device):
        return home_of(value)
    return widened(value) if widen and isinstance(value, torch.dtype) else value
