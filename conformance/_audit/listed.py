"""What the list of known differences says of an audit's findings."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conformance._audit.summary import Summary
from conformance._core.accepting import Accepted, accept_flag, describe_accepted
from conformance._core.verdict import AuditFinding
from conformance._io.goldens.divergences import Divergence

_LAYOUT_KEYS = ("strides", "layout")


def under_the_list(
    summary: Summary, listed: Sequence[Divergence], accepted: Accepted
) -> tuple[list[AuditFinding], list[str], list[str]]:
    """The findings, the notices, and the lines of the entries that they cite.

    A listed defect that changes a result is a finding. A listed convention is a notice.
    """
    cited: list[tuple[AuditFinding, list[Divergence]]] = []
    notices = []
    for name, found in summary.departures.items():
        entries = [x for x in listed if x.name == name and x.framework in summary.frameworks][:1]
        about = "".join(f": {x.summary}" for x in entries)
        if entries and entries[0].kind == "convention":
            notices.append(f"{found.operator} at {found.source} follows `{name}`{about}")
        else:
            cause = f"it is the known defect `{name}`{about}"
            cited.append((replace(found, cause=cause, accept=accept_flag(name)), entries))
    for found in summary.findings:
        entries = list(_resembling(found, summary, listed))
        cited.append((found, entries))
        notices += [
            f"{found.operator} at {found.source} resembles the known difference `{x.name}`, "
            f"which is not confirmed: {x.summary}"
            for x in entries
        ]
    findings = []
    for found, entries in sorted(cited, key=lambda x: x[0].step):
        if any(accepted.covers(x.name) for x in entries):
            notices.append(describe_accepted(found))
        else:
            findings.append(found)
    lines = dict.fromkeys(x.line for _, entries in cited for x in entries)
    return findings, list(dict.fromkeys(notices)), list(lines)


def _resembling(
    finding: AuditFinding, summary: Summary, listed: Sequence[Divergence]
) -> Iterator[Divergence]:
    """Listed for this operator, direction, dtype and release, and for strides if those matter."""
    for entry in listed:
        target = f"{entry.framework}_dynamic"
        wrong = [x for x in entry.excuses if x[0] == "d" or x == "y"]
        about_strides = any(key in condition for condition in entry.when for key in _LAYOUT_KEYS)
        about_values = bool(entry.when) and all("values" in condition for condition in entry.when)
        if (
            any(entry.concerns(target, summary.frameworks, device) for device in entry.devices)
            and any(
                re.search(rf"(?<![a-z]){x}(?![a-z]{{2}})", finding.operator)
                for x in entry.operators
            )
            and any((x != "y") == (finding.phase == "backward") for x in wrong)
            and (not entry.dtypes or set(entry.dtypes) & set(summary.dtypes))
            and about_strides == finding.needs_strides
            and not about_values
        ):
            yield entry
