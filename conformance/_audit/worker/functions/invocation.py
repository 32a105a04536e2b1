"""A call without its tensors, which can be repeated on others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np

from conformance._audit.worker.functions.kit import Form, Kit
from conformance._audit.worker.functions.traits import Traits, traits_of
from conformance._core.audit import Tensors
from conformance._spec import precision

_PARTS = {"complex64": "float32", "complex128": "float64"}
_PLAIN = (type(None), type(...), Number, str, range, Enum, np.ndarray, np.generic, np.dtype, type)


@dataclass(frozen=True)
class Slot:
    """Stands for an input."""

    index: int

    def __repr__(self) -> str:
        return f"x{self.index}"


def mapped(x: Any, change: Callable[[Any], Any], sequences: tuple[type, ...] = ()) -> Any:
    if type(x) in (list, tuple):
        return type(x)(mapped(y, change, sequences) for y in x)
    if isinstance(x, sequences):
        return [mapped(y, change, sequences) for y in x]  # type: ignore[attr-defined]
    if type(x) is dict:
        return {k: mapped(y, change, sequences) for k, y in x.items()}
    if isinstance(x, slice):
        return slice(*(change(y) for y in (x.start, x.stop, x.step)))
    return change(x)


def tensors_in(kit: Kit, x: Any) -> list[Any]:
    if isinstance(x, kit.tensor_type):
        return [x]
    if isinstance(x, dict):
        x = [x[k] for k in sorted(x, key=str)]
    is_sequence = isinstance(x, (list, tuple, *kit.sequences))
    return [tensor for y in x for tensor in tensors_in(kit, y)] if is_sequence else []


def same(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    return bool(np.array_equal(a, b) or (a.dtype.kind == "f" and np.array_equal(a, b, True)))


def coarsest(dtypes: Sequence[str]) -> str:
    return precision.coarsest(_PARTS.get(x, x) for x in dtypes)


def wide_form(form: Form, device: str = "cpu", narrow: bool = False) -> Form:
    is_real, real = bool(precision.coarsest([form[0]])), "float32" if narrow else "float64"
    dtype = real if is_real else form[0].replace("complex64", "complex128")
    return dtype, device or form[1], None, form[3]


@contextmanager
def random_state(kit: Kit, state: Any) -> Iterator[None]:
    """The script's own is put back afterwards."""
    own = kit.random_state()
    kit.set_random_state(state[0])
    try:
        yield
    finally:
        kit.set_random_state(own[0])


@dataclass(eq=False)
class Invocation:
    kit: Kit
    operator: str
    function: Callable[..., Any]
    template: Any = None
    """The arguments and the keywords, with a `Slot` for each tensor."""
    forms: list[Form] = field(default_factory=list)
    stateful: str = ""
    """The type of an argument that a second call might change."""
    written: list[int] = field(default_factory=list)
    unreturned: list[int] = field(default_factory=list)
    """The written inputs that are not among its results. They count as further outputs."""
    random: tuple[Any, Any] | None = None
    """The states before and after it, if it drew numbers."""
    autocast: Any = None
    records: bool = False
    dtype: str = ""
    is_complex: bool = False

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Returns the tensors among them."""
        kit, tensors = self.kit, list[Any]()

        def slot(x: Any) -> Any:
            if isinstance(x, kit.tensor_type):
                tensors.append(x)
                return Slot(len(tensors) - 1)
            if not isinstance(x, (*_PLAIN, *kit.plain)):
                self.stateful = type(x).__name__
            return x.copy() if isinstance(x, np.ndarray) else x

        self.template = mapped((args, kwargs), slot, kit.sequences)
        self.forms, self.autocast = [kit.form(x) for x in tensors], kit.autocast()
        self.records = kit.records()
        return tensors

    def perform(self, real: Callable[[], Any], tensors: list[Any], arrays: Tensors) -> Any:
        """Make the real call, and see what else it changes."""
        kit = self.kit
        before = kit.random_state()
        nodes = [
            kit.node(x) if form[3] and not x.is_leaf else None for x, form in self._of(tensors)
        ]
        result = real()
        if (after := kit.random_state())[1] != before[1]:
            self.random = before, after
        # A method writes only to its own tensor, whatever else shares that memory.
        for i, x in enumerate(tensors[: 1 if ".Tensor." in self.operator else None]):
            moved = kit.is_trained(x) and not x.is_leaf and kit.node(x) is not nodes[i]
            repeated = any(x is tensors[j] for j in self.written)
            if not repeated and (moved or not same(kit.read(x), arrays[i])):
                self.written.append(i)
        results = self._results(result)
        self.unreturned = [i for i in self.written if all(tensors[i] is not y for y in results)]
        dtypes = [x[0] for x in (*self.forms, *map(kit.form, results))]
        if self.traits.product:
            dtypes += [self.autocast[0]] if self.autocast else []
            dtypes += ["tf32"] * ("float32" in dtypes and self.device != "cpu")
        self.dtype, self.is_complex = coarsest(dtypes), any(x in _PARTS for x in dtypes)
        return result

    def _of(self, tensors: list[Any]) -> Iterator[tuple[Any, Form]]:
        return zip(tensors, self.forms, strict=True)

    @property
    def traits(self) -> Traits:
        return traits_of(self.operator)

    @property
    def device(self) -> str:
        return next((x[1] for x in self.forms if x[1] != "cpu"), "cpu")

    def _results(self, result: Any) -> list[Any]:
        part = self.kit.results.get(self.operator)
        return tensors_in(self.kit, result[part] if part else result)

    def outputs(self, result: Any, tensors: list[Any]) -> list[Any]:
        return self._results(result) + [tensors[i] for i in self.unreturned]

    def arguments(self, tensors: list[Any], exact: bool = False) -> Any:
        def filled(x: Any) -> Any:
            if isinstance(x, Slot):
                return tensors[x.index]
            if exact and isinstance(x, np.ndarray) and x.dtype.kind == "f":
                return x.astype(np.float64)
            return self.kit.widened(x) if exact else x

        return mapped(self.template, filled)

    def apply(self, tensors: list[Any], exact: bool) -> list[Any]:
        args, kwargs = self.arguments(tensors, exact)
        widens = exact and self.dtype != "float64"
        function = self.kit.in_float64(self.operator, self.function) if widens else self.function
        if not self.random:
            return self.outputs(function(*args, **kwargs), tensors)
        with random_state(self.kit, self.random[0]):
            result = function(*args, **kwargs)
            if self.kit.random_state()[1] != self.random[1][1]:
                raise ValueError("it draws other random numbers there")
        return self.outputs(result, tensors)

    def exactly(
        self, inputs: Tensors, gradients: Any = None, wanted: Sequence[int] = (), **_: Any
    ) -> Tensors:
        """In float64. Each device has random numbers of its own, so such a call stays on its."""
        forms = [wide_form(x, "" if self.random else "cpu") for x in self.forms]
        with self.kit.modes(gradients is not None, None):
            own = (inputs, forms, self.written, gradients, wanted)
            return evaluate(self.kit, lambda x: self.apply(x, True), *own)

    def again(
        self,
        inputs: Tensors,
        gradients: Any = None,
        wanted: Sequence[int] = (),
        plain: bool = False,
    ) -> Tensors:
        """As the script called it, or on `plain`, contiguous tensors."""
        forms = [(x[0], x[1], None if plain else x[2], x[3]) for x in self.forms]
        with self.kit.modes(gradients is not None, self.autocast):
            own = (inputs, forms, self.written, gradients, wanted)
            return evaluate(self.kit, lambda x: self.apply(x, False), *own)


def evaluate(
    kit: Kit,
    apply: Callable[[list[Any]], list[Any]],
    inputs: Tensors,
    forms: Sequence[Form],
    written: Sequence[int],
    gradients: Tensors | None,
    wanted: Sequence[int],
) -> Tensors:
    """The outputs or, given their gradients, those of the `wanted` inputs."""
    backward = gradients is not None
    leaves: list[Any] = [
        None if x is None else kit.make(x, *form[:3], backward and form[3])
        for x, form in zip(inputs, forms, strict=True)
    ]
    outputs = apply([x.clone() if backward and i in written else x for i, x in enumerate(leaves)])
    if gradients is None:
        return [kit.read(y) for y in outputs]
    return differentiate(kit, outputs, gradients, leaves, wanted)


def differentiate(
    kit: Kit, outputs: list[Any], gradients: Tensors, inputs: list[Any], wanted: Sequence[int]
) -> Tensors:
    """All gradients are asked for, as in the script: a kernel may take another path for fewer."""
    pairs = zip(outputs, gradients, strict=True)
    used = [(y, dy) for y, dy in pairs if dy is not None and kit.is_trained(y)]
    if not used:
        return [None] * len(wanted)
    given = [kit.make(dy, *kit.form(y)[:2], None, False) for y, dy in used]
    trained = {i: x for i, x in enumerate(inputs) if x is not None and kit.is_trained(x)}
    with kit.modes(True, None):
        results = kit.gradients([y for y, _ in used], given, [*trained.values()])
    found = dict(zip(trained, results, strict=True))
    return [None if found.get(i) is None else kit.read(found[i]) for i in wanted]
