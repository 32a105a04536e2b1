"""`conformance compare`: alignment, tolerances, figures and files."""

import csv
import json

import numpy as np
import pytest
from click.testing import CliRunner

from conformance._cli import cli
from conformance._core.errors import CannotJudge
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.runs.run import save_run
from data_files import put
from support import changed

STANDARD = SHIPPED_GOLDENS / "standard"
GOLDEN = np.array(json.loads((STANDARD / "reference.json").read_text())["losses"])
LOSSES = np.array([2.312345678, 1.876543219, 1.512345678, 0.987654321])


def log(losses, start=0, form="", every=1):
    return "".join(f"step {start + every * s} loss {x:{form}}\n" for s, x in enumerate(losses))


@pytest.fixture
def compare(tmp_path):
    def call(a, b, *flags):
        sides = [put(tmp_path / n, x) if "\n" in str(x) else x for n, x in (("a", a), ("b", b))]
        words = ["compare", *map(str, (*sides, *flags)), "--json"]
        result = CliRunner().invoke(cli, words, standalone_mode=False, catch_exceptions=False)
        document = json.loads(result.stdout, parse_constant=pytest.fail)
        assert result.return_value == (0 if document["conforms"] else 1)
        return document

    return call


def test_the_figures(compare, tmp_path):
    other = LOSSES + np.array([0, 1e-6, 1e-3, 2e-3])
    table = "step,loss,val_acc,batch_time\n"
    a = table + "".join(f"{s},{x},{s},0.5\n" for s, x in enumerate(LOSSES))
    b = table + "".join(f"{s},{x},{-s},1.5\n" for s, x in enumerate(other))
    found = compare(a, b, "--out", tmp_path / "out")
    assert (found["conforms"], found["first_step_out_of_bounds"]) == (False, 2)
    assert found["tolerance"] == {"rtol": 1e-5, "atol": 0}
    assert found["largest_loss_difference"] == {"step": 3, "value": pytest.approx(2e-3)}
    assert found["smallest_loss_difference"] == {"step": 0, "value": 0}
    assert (found["accuracy_correlation"], found["train_time_ratio"]) == pytest.approx((-1, 3))
    assert "rtol 1e-05 and atol 0" in (tmp_path / "out" / "check_report.txt").read_text()
    with (tmp_path / "out" / "loss.csv").open() as file:
        assert [float(row["b"]) for row in csv.DictReader(file)] == other.tolist()
    assert compare(a, b, "--rtol=1e-2")["conforms"]
    assert compare(a, b, "--atol=3e-3")["conforms"]


def test_correlation_passes_nothing(compare):
    found = compare(log(LOSSES), log(LOSSES * 1.001))
    assert (found["conforms"], found["loss_correlation"]) == (False, pytest.approx(1))


def test_printed_digits_are_allowed_for_and_no_more(compare):
    assert compare(log(LOSSES), log(LOSSES, form=".3f"))["conforms"]
    assert not compare(log(LOSSES + 1e-3), log(LOSSES, form=".3f"))["conforms"]
    with pytest.raises(CannotJudge, match="only 2 significant digits"):
        compare(log(LOSSES), log(LOSSES, form=".1f"))


@pytest.mark.parametrize("scale", [1e-300, 1e-30, 1e-9, 1e-4, 1, 1e9, 1e300])
@pytest.mark.parametrize("form", ["", ".6e", ".7g"])
def test_the_verdict_does_not_depend_on_the_scale(compare, scale, form):
    losses = scale * LOSSES
    assert compare(log(losses, form=form), log(losses * (1 + 5e-6)))["conforms"]
    assert not compare(log(losses, form=form), log(losses * (1 + 3e-5)))["conforms"]
    assert compare(log(losses, form=".2e"), log(losses, form=form))["conforms"]


@pytest.mark.parametrize("line", ["step {} loss {}\n", '{{"step": {}, "loss": {}}}\n', "{1}\n"])
@pytest.mark.parametrize("before", [0, 1, 1001])
def test_a_tiny_loss_is_judged_after_any_number_of_large_ones(compare, line, before):
    a, b = (
        "".join(line.format(*x) for x in enumerate([*["2.31"] * before, last]))
        for last in ("2e-9", "9e-9")
    )
    assert compare(a, b)["first_step_out_of_bounds"] == before
    assert compare(a, b, "--atol=1e-8")["conforms"]


def test_a_zero_hides_only_what_its_format_rounds_away(compare):
    tiny, zero = [*LOSSES, 9e-9], [*LOSSES, 0]
    assert not compare(log(tiny), log(zero, form=".4e"))["conforms"]
    found = compare(log(tiny), log(tiny, form=".4f"))
    assert found["conforms"]
    assert "at 1 of the steps, they could hide a difference of over 1%" in found["notes"]
    assert compare(log(tiny), log([round(x, 9) for x in tiny[:-1]] + [9e-9]))["conforms"]
    for other in ("", ".4f"):
        with pytest.raises(CannotJudge, match="is printed as zero"):
            compare(log(LOSSES * 1e-9, form=".4f"), log(LOSSES * 4e-9, form=other))


def test_two_goldens_say_that_their_losses_were_compared(compare, golden_dir):
    assert compare("smoke", golden_dir / "smoke")["coverage"]["forward"]["loose"] == 3


def test_a_loss_beyond_a_float_is_refused(compare, tmp_path):
    for text in ("2.5\n2e-400\n", "step 0 loss 2.5\nstep 1 loss 2e-400\n"):
        with pytest.raises(CannotJudge, match=r"line 2: .* too small for a float"):
            compare(text, text)
    if np.finfo(np.longdouble).max > np.finfo(float).max:
        np.save(path := tmp_path / "a.npy", np.array(["2.5", "1e400"], np.longdouble))
        with pytest.raises(CannotJudge, match=r"item 2: 1e\+400 does not fit"):
            compare(path, path)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_is_a_difference_even_on_both_sides_or_at_a_lone_step(compare, tmp_path, bad):
    spoilt = log([*LOSSES[:3], bad])
    for other in (spoilt, log([*LOSSES, 0.5]), log(LOSSES[:3])):
        flags = ("--rtol=1", "--out", tmp_path, "--html", tmp_path / "x.html")
        assert compare(spoilt, other, *flags)["first_step_out_of_bounds"] == 3


@pytest.mark.parametrize(
    ("other", "message", "flags"),
    [
        (
            log(LOSSES[:3]),
            "has 4 steps, 0 to 3, and .* has 3 steps.*--common-steps",
            ["--common-steps"],
        ),
        (log(LOSSES[::2], every=2), "--common-steps", ["--common-steps"]),
        (log(LOSSES, start=1), "--shift-b -1", ["--shift-b=-1"]),
        (log(LOSSES, start=50), "no step in common.*--by-order", ["--by-order"]),
        (log(LOSSES)[:-7], "seems to be cut off", ["--common-steps"]),
        (log(LOSSES).replace("loss", "a_loss 1 b_loss"), "several losses", ["--loss=b_loss"]),
    ],
)
def test_a_doubt_gets_a_message_whose_option_settles_it(compare, other, message, flags):
    with pytest.raises(CannotJudge, match=message):
        compare(log(LOSSES), other)
    assert compare(log(LOSSES), other, *flags)["conforms"]


def test_a_log_without_steps_is_matched_in_order(compare):
    assert compare(log(LOSSES, start=10, every=10), f"{LOSSES.tolist()}\n")["conforms"]


def test_a_validation_loss_is_judged_too(compare):
    found = compare(log(LOSSES) + "val loss 1.2345\n", log(LOSSES) + "val loss 1.2399\n")
    assert [x["where"] for x in found["findings"]] == ["validation loss"]


def test_a_recipes_envelope_is_tight_at_first_and_wide_later(compare):
    late, early = GOLDEN.copy(), GOLDEN.copy()
    late[5:] *= 1.002
    early[0] *= 1.002
    found = compare(log(late, start=1), "standard")
    assert found["conforms"]
    assert any("Losses alone prove little" in note for note in found["notes"])
    assert compare(log(early), STANDARD)["first_step_out_of_bounds"] == 0
    assert compare(log(late), log(GOLDEN), "--recipe", STANDARD)["conforms"]
    assert not compare(log(late), log(GOLDEN))["conforms"]
    assert not compare(log(late), STANDARD, "--dtype=float64")["conforms"]
    with pytest.raises(CannotJudge, match="but standard has 10"):
        compare(log(GOLDEN[:5]), STANDARD)


def test_runs_are_judged_on_their_tensors_too(compare, tmp_path, run32, run64):
    save_run(run32, tmp_path / "one")
    save_run(run64, tmp_path / "two")
    found = compare(tmp_path / "one", tmp_path / "two")
    assert found["tolerance"] == {"recipe": "smoke", "dtype": "float32"}
    assert (found["conforms"], len(found["verdicts"])) == (True, 2)
    save_run(changed(run64, {"gradients": -run64.tensors["gradients"]}), tmp_path / "two")
    found = compare(tmp_path / "two" / "run.json", "smoke")
    assert (found["conforms"], found["findings"]) == (False, [])
    with pytest.raises(CannotJudge, match="not made from the recipe"):
        compare(tmp_path / "one", STANDARD)


def test_a_mixed_precision_has_its_own_envelope(compare, tmp_path):
    losses = log(GOLDEN * (1 + 1e-3))
    assert not compare(losses, STANDARD)["conforms"]
    assert compare(losses, STANDARD, "--dtype", "bfloat16")["conforms"]
    with pytest.raises(CannotJudge, match="--precision bfloat16 --update-golden"):
        compare(losses, STANDARD / "ranks-2", "--dtype", "bfloat16")


def test_a_report_never_replaces_an_input(tmp_path):
    path = str(put(tmp_path / "a", log(LOSSES)))
    assert CliRunner().invoke(cli, ["compare", path, path, "--html", path]).exit_code == 2
    assert (tmp_path / "a").read_text() == log(LOSSES)


def test_a_run_that_ended_before_its_first_step_is_refused(compare, tmp_path):
    start = {"kind": "start", "step": 0, "format": 1, "target": "reference", "recipe": "smoke"}
    put(tmp_path / "run" / "log.jsonl", json.dumps(start | {"dtype": "float64"}) + "\n")
    with pytest.raises(CannotJudge, match="no training step"):
        compare(tmp_path / "run", "smoke")
