"""A call, or the calls of a compiled region, as source code for a bug report."""

import importlib
import linecache
import re
from collections.abc import Callable, Sequence
from typing import Any

from conformance._audit.worker.functions.graphs import Recording
from conformance._audit.worker.functions.invocation import Invocation, Slot, mapped
from conformance._audit.worker.functions.kit import Form, Kit
from conformance._core.audit import Tensors


def can_be_written(call: Invocation) -> bool:
    texts: list[str] = []
    mapped(call.template, lambda x: texts.append(repr(x)))
    literal = rf"x\d+|None|True|False|Ellipsis|-?(\d[\d.e+-]*|inf)|'[^']*'|{call.kit.package}\.\w+"
    known = call.operator.startswith(f"{call.kit.package}.") and not (call.random or call.autocast)
    return known and all(re.fullmatch(literal, x) for x in texts)


def _expression(call: Invocation, numbers: Sequence[int]) -> str:
    """A compiler's values have a tensor's methods, but are not of its class."""
    args, kwargs = mapped(
        call.template, lambda x: Slot(numbers[x.index]) if isinstance(x, Slot) else x
    )
    words = [*map(repr, args), *(f"{k}={x!r}" for k, x in kwargs.items())]
    owner, _, name = call.operator.rpartition(".")
    if name == "__setitem__":
        return "{}[{}] = {}".format(*words)
    return f"{words.pop(0) if owner.endswith('.Tensor') else owner}.{name}({', '.join(words)})"


def _names(numbers: Sequence[int]) -> str:
    return ", ".join(repr(Slot(i)) for i in numbers)


def _script_call(count: int, written: Sequence[int], body: str, before: Sequence[str] = ()) -> str:
    lines = [
        *before,
        f"def script_call({_names(range(count))}):",
        *(f"    x{i} = x{i}.clone()" for i in written),
        f"    {body}",
        '\n\nOPERATORS["call"] = script_call',
    ]
    text = "\n".join(lines)
    return 'inf = float("inf")\n\n\n' * bool(re.search(r"\binf\b", text)) + text


def code_of_call(call: Invocation) -> str:
    text, rest = _expression(call, range(len(call.forms))), _names(call.unreturned)
    body = f"return [{text}, {rest}]" if rest else f"return {text}"
    if call.operator.endswith("__setitem__"):
        body = f"{text}\n    return x0"
    return _script_call(len(call.forms), call.written, body)


def code_of_region(recording: Recording, compiler: str) -> str:
    """What its steps made from nothing follows the inputs, as further arguments."""
    keys = [*recording.inputs, *recording.constants]
    numbers = {key: i for i, key in enumerate(keys)}
    lines = [compiler, f"def region({_names(range(len(keys)))}):"]
    for step in (x for x in recording.steps if not x.is_constant):
        text = _expression(step.call, [numbers[x] for x in step.inputs])
        returned = step.outputs[: len(step.outputs) - len(step.call.unreturned)]
        made = [numbers.setdefault(x, len(numbers)) for x in returned]
        if step.is_nested:
            text = f"[{_names(made)}] = {text}"
        elif made and not step.call.operator.endswith("__setitem__"):
            text = f"{_names(made)} = {text}"
        lines.append(f"    {text}")
    results = recording.outputs[: len(recording.outputs) - len(recording.written)]
    lines.append(f"    return [{_names([numbers[x] for x in results])}]\n\n")
    body = f"return [*region({_names(range(len(keys)))}), {_names(recording.written)}]"
    return _script_call(len(keys), recording.written, body.replace(", ]", "]"), lines)


def defined(kit: Kit, code: str) -> Callable[..., Any]:
    """A compiler reads the source of what it is given."""
    file, table = f"<reproducer {hash(code)}>", dict[str, Any]()
    linecache.cache[file] = len(code), None, code.splitlines(True), file
    names = {"__name__": __name__, "OPERATORS": table}
    exec(compile(code, file, "exec"), names | {kit.package: importlib.import_module(kit.package)})
    return table["call"]  # type: ignore[no-any-return]


def reproducer(
    kit: Kit,
    code: str,
    inputs: Tensors,
    forms: Sequence[Form],
    given: Tensors | None,
    wanted: Sequence[int],
) -> dict[str, Any]:
    forms = [(*x[:3], x[3] and bool(given)) for x in forms]
    arrays = {f"x{i}": x for i, x in enumerate(inputs)}
    return {
        "module": kit.reproducer,
        "call": {"operator": "call", "options": {"forms": forms, "wanted": list(wanted)}},
        "inputs": arrays | {f"dy{i}": x for i, x in enumerate(given or ()) if x is not None},
        "code": code,
    }
