"""The divergence list as a page of the manual. Run as a module, it prints the shipped list's."""

import html
import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.goldens.divergences import Condition, Divergence, load_divergences
from conformance._search.excuses import CRASH, ERROR, EVERY_OPERATOR, RACE, describe_case

_INTRODUCTION = """\
# Framework differences

Where each framework is known to depart from the reference, which follows PyTorch's documented
meaning. A *convention* is another reasonable definition. A *defect* goes against the framework's
own documentation, or loses a result that the dtype could hold. Each was seen with
[these versions](targets.md#what-has-run), on the devices that it names. A minimal case gives the
[options](operators.md#what-is-searched) that differ from their simplest values.

This page is made from [`divergences.toml`](../golden/divergences.toml) and the adapters' own
lists by `python -m conformance._search.manual > docs/differences.md`."""
_FAULTS = {ERROR: "an error", CRASH: "a crash", RACE: "a crash that does not repeat"}


def describe_divergences(listed: Sequence[Divergence]) -> str:
    blocks = [_INTRODUCTION]
    for framework, group in groupby(sorted(listed, key=_framework), key=_framework):
        entries = list(group)
        rows = (f"| {_link(x)} | {x.kind} | {_prose(x.summary)} |" for x in entries)
        blocks += [
            f"## {framework}",
            "\n".join(["| name | kind | what |", "|---|---|---|", *rows]),
            *("\n".join(_section(entry)) for entry in entries),
        ]
    return "\n\n".join(blocks)


def _framework(entry: Divergence) -> str:
    return entry.framework


def _link(entry: Divergence) -> str:
    return f"[`{entry.name}`](#{entry.framework}-{entry.name})"


def _prose(text: str) -> str:
    """Code spans stay code, and nothing else can become a tag or end a table's cell."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [html.escape(part, quote=False) for part in parts[::2]]
    return "".join(parts).replace("|", "\\|")


def _names(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _condition(condition: Condition) -> str:
    return " and ".join(
        f"`{name} {value}`"
        if isinstance(value, str) and value[:2] in (">=", "<=", "!=")
        else f"`{name} {'in' if isinstance(value, list) else '='} {json.dumps(value)}`"
        for name, value in condition.items()
    )


def _elsewhere(entry: Divergence) -> str:
    shared, text = entry.every_device, "it holds on all, by the framework's source"
    return text * shared if isinstance(shared, bool) else f"for {_names(shared)} {text}"


def _section(entry: Divergence) -> Iterator[str]:
    scope = (f"`{entry.framework}{entry.versions}`", *entry.devices, *entry.dtypes)
    excused = ", ".join(_FAULTS.get(name, f"a wrong `{name}`") for name in entry.excuses)
    every = entry.operators == (EVERY_OPERATOR,)
    search = f"accepts {excused}" if excused else "holds the target to this behaviour"
    facts = {
        "Holds for": ", ".join(scope) + f"; only {_names(entry.targets)}" * bool(entry.targets),
        "Other devices": _elsewhere(entry),
        "Operators": "all" if every else _names(entry.operators),
        "When": "; or ".join(map(_condition, entry.when)),
        "The search": "" if entry.fails_at or entry.workaround else search,
        "Training fails at": ", ".join(f"`{x.where}` ({x.phase})" for x in entry.fails_at),
        "The adapter": _prose(entry.workaround),
        "Minimal case": "" if entry.case is None else f"`{describe_case(entry.case)}`",
        "Varies": "it may not show on every processor, or in every run" * entry.varies,
        "Upstream": entry.upstream and f"<{entry.upstream}>",
    }
    yield f"### {entry.framework}: {entry.name}\n"
    yield from (f"- {label}: {text}" for label, text in facts.items() if text)
    yield f"\n```python\n{entry.reproduction.strip()}"
    yield f"# gives {entry.prints}; expected {entry.should_print}\n```"


if __name__ == "__main__":
    print(describe_divergences(load_divergences(SHIPPED_GOLDENS)))
