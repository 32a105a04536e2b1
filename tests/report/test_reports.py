"""Reports: merging, JUnit XML, Markdown, the workflow, and the page in a real browser."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.detection.tampered import make_interpreter
from conformance._core.errors import CannotJudge
from conformance._core.verdict import Finding
from conformance._io.results.result import Result, overall_status
from conformance._report import markdown
from conformance._report.charts import line
from conformance._report.collect import collect
from conformance._report.files import Outputs
from data_files import put
from support import CLONE, conformance, python_for

HOSTILE = "</script><img src=x onerror=alert(1)> `|=1+1 @all"
WRONG = Finding(step=1, phase="forward", where="bn1", error=0.5, allowed=1e-6, cause="eps")


def result(target="torch_dynamic", status="ok", version="torch 2", check="replay", **more):
    return Result(target, "smoke", check, "float32", status, "text", version=version, **more)


def drawn(page):
    """The titles of the charts that can be seen, and that have something in them."""
    figures = page.locator("figure:visible").all()
    shown = (x for x in figures if x.locator(".points, .trace").first.get_attribute("d"))
    return [x.locator("b").inner_text() for x in shown]


def test_a_planted_fault_is_marked_in_its_layer(tmp_path, view):
    python = make_interpreter(tmp_path, python_for("paddle"), "paddle", "bn_eps")
    flags = ("--dtype=float32", f"--python=paddle={python}", "--html", tmp_path / "x.html")
    assert conformance("diagnose", "smoke", "--target=paddle_dynamic", *flags).returncode == 1
    page = view(tmp_path / "x.html")
    assert page.locator("h1").inner_text() == "Differs"
    assert "eps is 1e-3" in page.locator("header").inner_text()
    assert "paddle 3." in page.locator("#matrix").inner_text()
    assert len(drawn(page)) == 3
    mark = page.locator(".wide .mark path").bounding_box()
    column = page.locator(".wide rect", has_text="layer3.2.bn2").bounding_box()
    assert column["x"] < mark["x"] + mark["width"] / 2 < column["x"] + column["width"]
    assert page.locator("#command").inner_text().startswith("conformance diagnose smoke")


@pytest.mark.parametrize(
    "pair",
    [
        ("paddle_dynamic", "reference"),
        *(
            pytest.param(pair, marks=pytest.mark.slow)
            for pair in (
                ("torch_dynamic", "oneflow_dynamic"),
                ("torch_dynamic", "torch_aot"),
                ("paddle_dynamic", "paddle_static"),
                ("oneflow_dynamic", "oneflow_static"),
            )
        ),
    ],
    ids="-".join,
)
def test_two_runs_side_by_side(tmp_path, view, pair):
    for target in set(pair) - {"reference"}:
        python_for(target.partition("_")[0])
    conformance("run", "smoke", *(f"--target={x}" for x in pair), "--out", tmp_path)
    found = conformance("compare", *(tmp_path / x for x in pair), "--html", tmp_path / "x.html")
    assert found.returncode == 0, found.stdout + found.stderr
    page = view(tmp_path / "x.html")
    assert page.locator("h1").inner_text() == "Conforms"
    assert {"Loss", "Accuracy, %", "Mean parameter difference", "Seconds"} < set(drawn(page))
    assert ("running variance is biased" in page.content()) == ("paddle" in pair[0])
    assert conformance("report", tmp_path / pair[0], "--html", tmp_path / "y.html").returncode == 0
    page = view(tmp_path / "y.html")
    assert page.locator("#matrix .badge").all_inner_texts() == ["ok", "ok"]


def test_names_from_logs_stay_text(tmp_path, view):
    name = HOSTILE + " loss"
    log = put(tmp_path / "<b>&.json", json.dumps({name: [2.5, 1.25, float("nan")]}))
    flags = ("--html", tmp_path / "x.html", "--junit", tmp_path / "x.xml", "--out", tmp_path)
    assert conformance("compare", log, log, *flags).returncode == 1
    page = view(tmp_path / "x.html")
    assert name in page.locator("dl").first.inner_text()
    assert page.locator("img").count() == 0
    assert page.locator("svg .nan").first.is_visible()
    assert "=" not in (tmp_path / "loss.csv").read_text()
    for merged in ("x.html", "x.xml"):
        assert name in collect([tmp_path / merged], [])[0].figures["A"]


def test_the_suites_report_and_junit_hold_the_same_figures(tmp_path, view):
    files = (f"--report={tmp_path}/x.html", f"--junitxml={tmp_path}/x.xml")
    selection = ("-m", "reference", "-k", "gpt2", f"--markdown={tmp_path}/x.md")
    assert conformance("test", *selection, *files).returncode == 0
    page = view(tmp_path / "x.html")
    assert page.locator("#command").inner_text().startswith("conformance test -m reference")
    named = ElementTree.parse(tmp_path / "x.xml").find(
        ".//property[@name='largest loss difference']"
    )
    assert float(named.get("value")) < 1e-6
    assert len(collect([tmp_path], [])) == 1
    assert "Conforms" in (tmp_path / "x.md").read_text()


def test_merging_keeps_each_version_and_the_worst_verdict(tmp_path, view):
    good = [result(), *(result(check="ops", command=x) for x in "ab")]
    Outputs(html=tmp_path / "in" / "a" / "x.html").write(good, "one")
    bad = [result(status="differs", version="torch 3", findings=[WRONG], message="the message")]
    Outputs(junit=tmp_path / "in" / "b" / "x.xml").write(bad, "two")
    put(tmp_path / "in" / "other.html", "<html>")
    out = tmp_path / "in" / "all.html"
    merged = conformance("report", tmp_path / "in", "--html", out, "--json")
    assert (merged.returncode, len(json.loads(merged.stdout)["results"])) == (1, 4)
    page = view(out)
    rows = [x.split() for x in page.locator("#matrix tr").all_inner_texts()[1:]]
    assert ["torch_dynamic", "torch", "3", "smoke", "differs"] in rows
    assert ["torch_dynamic", "torch", "2", "smoke", "ok"] in rows
    assert not page.locator("#r3").is_visible()
    page.locator("#matrix .ok").last.click()
    assert page.locator("details[open]").count() == 2
    # The earlier merge must not bring the old failure back.
    shutil.rmtree(tmp_path / "in" / "b")
    assert conformance("report", tmp_path / "in", "--html", out).returncode == 0


def test_what_cannot_be_merged_gets_a_message(tmp_path):
    Outputs(html=tmp_path / "x.html").write([result()], "")
    page = (tmp_path / "x.html").read_text()
    for content, message in (
        (page[:-60], "is cut off"),
        (page.replace('"format":1', '"format":2'), "newer than this release"),
        (page.replace('"status":"ok"', '"status":"fine"'), "are damaged"),
        ("<testsuites><testsuite>", "not valid XML"),
        ("<html>", "holds no results"),
    ):
        with pytest.raises(CannotJudge, match=message):
            collect([put(tmp_path / "x.html", content)], [])


def test_junit_without_figures_still_merges(tmp_path):
    row = {"target": "torch_aot", "recipe": "smoke", "check": "pin", "dtype": "", "status": "ok"}
    text = f"<testsuite><property name='conformance' value='{json.dumps(row)}'/></testsuite>"
    assert collect([put(tmp_path / "x.xml", text)], [])[0].label == "torch_aot / smoke / pin"


def test_skips_alone_are_no_pass():
    assert overall_status([result("reference"), result(status="skipped")]) == 2
    assert overall_status([result(), result(status="error")]) == 2
    assert overall_status([result(), result(status="skipped")]) == 0


def test_markdown_fits_a_comment_and_keeps_names_inert():
    many = [result(f"{HOSTILE} {x}", "differs", message="```\n" * 99) for x in range(2000)]
    text = markdown.render(many)
    assert len(text) < 65_536
    assert "more rows" in text
    assert "````text" in text
    assert "| `` </script><img src=x onerror=alert(1)> `\\|=1+1 @all 0 `` |" in text


def test_thinning_keeps_a_lone_spike_and_a_nan():
    values = np.ones(100_000)
    values[[12_345, 54_321]] = 9, np.nan
    thinned = line("x", np.arange(len(values)), values)
    assert len(thinned.x) < 1000
    assert {12_345, 54_321} < set(thinned.x)


def test_the_workflow_passes_actionlint_and_runs_every_tox_environment():
    workflow = CLONE / ".github" / "workflows" / "conformance.yml"
    settings = (CLONE / "tox.ini").read_text()
    lists = (settings.partition(key)[2].splitlines()[0] for key in ("env_list =", "versions ="))
    listed = list(dict.fromkeys(" ".join(lists).replace(",", " ").split()))
    lines = (x for x in workflow.read_text().splitlines() if "- environment:" in x)
    assert [y for x in lines for y in x.split()[-1].split(",")] == listed
    if not shutil.which("actionlint"):
        pytest.skip("Install actionlint.")
    assert subprocess.run(["actionlint", *workflow.parent.glob("*.yml")]).returncode == 0
