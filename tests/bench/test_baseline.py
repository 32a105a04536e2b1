"""`conformance bench --baseline`, on made-up timings."""

import msgspec
import pytest

from conformance._bench.baseline import Baseline
from conformance._core.errors import CannotJudge
from conformance._io.results.result import Result
from conformance._io.results.timing import OperatorTime, Timing
from conformance._report.files import Outputs
from conformance._report.speed import describe_speed


def timing(median=1.0, spread=0.01, target="torch_dynamic", setting="float32", **more):
    return Timing(
        target=target,
        workload="conv",
        setting=setting,
        median_seconds=median,
        quartile_seconds=(median - spread, median + spread),
        peak_memory_bytes=2**20,
        **more,
    )


def document(*timings, **more):
    return msgspec.json.encode({"format": 1, "timings": timings, **more}).decode()


def baseline(folder, *timings):
    (path := folder / "before.json").write_text(document(*timings))
    return Baseline(path)


def result(own):
    return Result(own.target, own.workload, "bench", "float32", "ok", "text", timing=own)


@pytest.mark.parametrize(
    ("median", "spread", "word"),
    [(1.2, 0.01, "slower"), (0.8, 0.01, "faster"), (1.04, 0.01, "same"), (1.2, 0.25, "unclear")],
)
def test_a_change_needs_five_percent_and_separate_quartiles(tmp_path, median, spread, word):
    assert baseline(tmp_path, timing()).compare([now := timing(median, spread)]) == []
    assert now.change.word == word


def test_a_change_names_its_operators_and_what_else_differs(tmp_path):
    def side(seconds, version):
        operators = [OperatorTime("relu", 1, 0.5), OperatorTime("conv", 1, seconds)]
        return timing(seconds + 0.5, operators=operators, environment={"torch": version})

    baseline(tmp_path, side(0.5, "1")).compare([now := side(1.0, "2")])
    text = describe_speed([result(now)])
    assert "slower, +50%" in text
    assert "since the baseline: conv +500 ms" in text
    assert "torch was 1, is 2" in text


def test_other_settings_are_never_compared(tmp_path):
    earlier, other = baseline(tmp_path, timing()), timing(setting="float64")
    assert "has none of these" in earlier.compare([other])[0]
    assert earlier.compare([timing(), other]) == ["the baseline lacks conv on torch_dynamic"]
    assert other.change is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_as_a_shell_saves_it(tmp_path, encoding):
    (path := tmp_path / "before").write_text(document(timing()) + "\r\n", encoding=encoding)
    assert Baseline(path).compare([timing()]) == []


@pytest.mark.parametrize(("form", "name"), [("html", "a.html"), ("junit", "a.xml")])
def test_a_report_is_a_baseline(tmp_path, form, name):
    paths = {"html": None, "markdown": None, "junit": None, form: tmp_path / name}
    Outputs(**paths).write([result(timing())], "command")
    Baseline(tmp_path / name).compare([now := timing(2)])
    assert now.change.word == "slower"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: 1.2 s", "prints with --json"),
        (document(), "holds no timings"),
        (document(timing(0.0)), "median_seconds"),
        (document(timing(), format=2), "format 2"),
    ],
)
def test_a_bad_baseline_says_why(tmp_path, text, message):
    (path := tmp_path / "before.json").write_text(text)
    with pytest.raises(CannotJudge, match=message):
        Baseline(path)


def test_names_stay_text_in_the_page(tmp_path, view):
    name = "<img src=x onerror=alert(1)>"
    own = timing(target=name, operators=[OperatorTime(name, 1, 0.5)])
    Outputs(tmp_path / "a.html", None, None).write([result(own)], "command")
    page = view(tmp_path / "a.html")
    assert name in page.inner_text("table.speed")
    assert page.locator("img").count() == 0
