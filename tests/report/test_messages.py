"""How a failure with several findings reads."""

import math

from conformance._core.verdict import Finding, Verdict
from conformance._report.messages import describe_failure


def test_each_cause_is_told_once_and_only_a_few_findings_without_one():
    def finding(where, cause="", error=0.5, allowed=0.1):
        return Finding(
            step=0, phase="forward", where=where, error=error, allowed=allowed, cause=cause
        )

    findings = [
        finding("first", "a slip"),
        *(finding(f"blocks.{i}.norm", "an eps") for i in range(9)),
    ]
    findings += [*map(finding, "abcdef"), finding("last", "a rate", math.inf, 0)]
    verdict = Verdict(target="t", recipe="r", check="c", dtype="d", against="a", findings=findings)
    assert [x[10:] for x in describe_failure(verdict).splitlines() if x.startswith("  also")] == [
        "blocks.0.norm, forward, step 0: 5.0e-01; an eps (and 8 more like it)",
        *(f"{x}, forward, step 0: 5.0e-01" for x in "abc"),
        "last, forward, step 0: a rate",
    ]
