"""The divergence list as a page of the manual. Run as a module, it prints the shipped list's."""

import html
import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.goldens.divergences import Condition, Divergence, load_divergences
from conformance._search.excuses import EVERY_OPERATOR

_INTRODUCTION = """\
# Framework differences

Where each framework is known to depart from the reference, which follows PyTorch's documented
meaning. A *convention* is another reasonable definition. A *defect* goes against the framework's
own documentation, or loses a result that the dtype could hold. Each was seen with
[these versions](targets.md#what-has-run), on the devices that it names. "When" gives the
[options](operators.md#what-is-searched) under which it shows.

To check your own build for one, run its script. What the suite excuses for each stands in
[`divergences.toml`](../golden/divergences.toml). This page is made from that and the adapters' own
lists, by `python -m conformance._search.manual > docs/differences.md`."""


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


def _scope(entry: Divergence) -> str:
    text = ", ".join((f"`{entry.framework}{entry.versions}`", *entry.devices, *entry.dtypes))
    if entry.targets:
        text += f"; only {_names(entry.targets)}"
    if entry.every_device is True:
        text += "; by its source, every device"
    elif entry.every_device:
        text += f"; by its source, every device for {_names(entry.every_device)}"
    return text


def _section(entry: Divergence) -> Iterator[str]:
    every = entry.operators == (EVERY_OPERATOR,)
    facts = {
        "Holds for": _scope(entry),
        "Operators": "all" if every else _names(entry.operators),
        "When": "; or ".join(map(_condition, entry.when)),
        "Training fails at": ", ".join(f"`{x.where}` ({x.phase})" for x in entry.fails_at),
        "The adapter": _prose(entry.workaround),
        "Varies": "by processor, or from run to run" if entry.varies else "",
        "Upstream": entry.upstream and f"<{entry.upstream}>",
    }
    yield f"### {entry.framework}: {entry.name}\n"
    yield from (f"- {label}: {text}" for label, text in facts.items() if text)
    yield f"\n```python\n{entry.reproduction.strip()}"
    yield f"# gives {entry.prints}; expected {entry.should_print}\n```"


if __name__ == "__main__":
    print(describe_divergences(load_divergences(SHIPPED_GOLDENS)))
