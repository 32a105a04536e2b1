"""`conformance run` without a golden or replay: its first loss is judged."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from conformance._core.arrays import in_dtype
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.goldens.divergences import load_divergences
from conformance._io.inputs import make_setup, make_weights, open_feed
from conformance._io.recipes import load_recipe
from conformance._runtime.progress import Progress
from conformance._spec.reference import loss
from conformance._spec.reference.trainer import build
from conformance._training.checks.first_loss import FirstLoss, check_first_loss
from conformance._training.run.first_loss import reference_loss
from conformance._training.run.session import RunOutcome
from data_files import put
from support import MLP, TINY, conformance, python_for, sabotaged

WRONG_GELU = "import torch\ntorch.nn.functional.gelu = lambda x, approximate='none': 30 * x.sin()"


def run(folder, *flags):
    result = conformance("run", "gpt2", *flags, "--out", folder / "out", "--json")
    return result.returncode, json.loads(result.stdout)


def checks(document):
    return [[x["check"] for x in own["verdicts"]] for own in document["runs"]]


def test_a_wrong_first_loss_differs_and_a_resumed_run_remembers(tmp_path):
    wrong = ("--python", f"torch={sabotaged(tmp_path, 'torch', WRONG_GELU)}")
    flags = ("--lr=0.002", "--target=reference", "--target=torch_dynamic", "--resume")
    for more in (wrong, ("--python", f"torch={python_for('torch')}")):
        status, found = run(tmp_path, *flags, *more)
        assert (status, found["verdict"]) == (1, "differs")
        assert [x["status"] for x in found["runs"]] == [0, 1]
        [finding] = found["runs"][1]["verdicts"][0]["findings"]
        assert (finding["step"], finding["phase"], finding["where"]) == (0, "forward", "loss")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize("flag", ["--lr=0.002", "--eval-only"])
def test_one_target_is_judged_in_every_precision(tmp_path, dtype, flag):
    flags = (flag, "--target=torch_dynamic", f"--dtype={dtype}", "--python")
    status, found = run(tmp_path, *flags, f"torch={python_for('torch')}")
    assert (status, checks(found)) == (0, [["loss"]])
    assert run(tmp_path, *flags, f"torch={sabotaged(tmp_path, 'torch', WRONG_GELU)}")[0] == 1


def test_each_way_to_start_is_judged_and_says_how_little(tmp_path, command):
    recipe = put(tmp_path / "mlp.toml", MLP)
    start = tmp_path / "out" / "reference"
    for folder, flags, phase, said in (
        (tmp_path, ["--resume"], "forward", "the loss of step 0"),
        (tmp_path, ["--resume", "--steps=3"], "forward", "the loss of step 2"),
        (tmp_path, ["--resume", "--steps=3"], "eval", "the first eval batch's loss"),
        (tmp_path / "b", ["--resume-from", start, "--steps=4"], "forward", "the loss of step 3"),
        (tmp_path / "c", ["--eval-only"], "eval", "the first eval batch's loss"),
    ):
        words = ("run", recipe, "--target=reference", "--dtype=float32", "--out", folder / "out")
        status, printed = command(*map(str, (*words, *flags, "--json")))
        found = json.JSONDecoder().raw_decode(printed)[0]
        assert (status, found["verdict"], checks(found)) == (0, "conforms", [["loss"]])
        whys = {name: x["why"] for name, x in found["coverage"].items()}
        assert whys.pop(phase) == f"only {said} was checked"
        assert set(whys.values()) == {"no check looked at it"}


def test_a_run_without_a_verdict_does_not_conform(tmp_path):
    assert RunOutcome("label", tmp_path).word == "inconclusive"


@pytest.mark.parametrize(
    ("source", "flags"),
    [("llama", {}), (TINY, {"batch_size": 4, "accumulate": 2})],
    ids=["llama", "resnet50"],
)
def test_the_forward_pass_in_pieces_is_the_references(tmp_path, monkeypatch, source, flags):
    monkeypatch.setattr(loss, "_ELEMENTS_AT_ONCE", {"images": 1, "input_ids": 72})
    recipe = load_recipe(str(put(tmp_path / "a.toml", source)) if flags else source, flags)
    trainer = build(make_setup(recipe, mode="", dtype="float64", device="cpu", threads=1))
    trainer.load(weights := make_weights(recipe), {})
    with open_feed(recipe) as feed:
        batch = next(feed.training(0, 1))
    wide = in_dtype(batch, "float64")
    for training, expected in (
        (False, trainer.evaluate(wide).loss),
        (True, trainer.train_step(wide)),
    ):
        found = reference_loss(recipe, weights, batch, training, Progress(None))("float64", ())
        assert found == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("dtype", "found", "expected", "moved", "word"),
    [
        ("float64", 6 + 1e-12, 6, 0, "conforms"),
        ("float64", 6 + 1e-9, 6, 1e-13, "differs"),
        ("float32", 6.0001, 6, 0, "conforms"),
        ("float32", 6.001, 6, 1e-5, "differs"),
        ("float32", 6.001, 6, 1e-3, "conforms"),
        ("float32", 6.1, 6, 0.1, "inconclusive"),
        ("float32", 6.1, 6, np.inf, "differs"),
        ("float32", 0, 1e-8, 0, "conforms"),
        ("float32", 1e-3, 1e-8, 0, "differs"),
        ("float32", 6, np.nan, 0, "inconclusive"),
        ("bfloat16", 6.06, 6.07, 0, "conforms"),
        ("bfloat16", 6.04, 6.07, 5e-4, "differs"),
        ("tf32", 6.0, 6.07, 5e-4, "differs"),
    ],
)
def test_the_tolerance_follows_the_measured_noise(run64, dtype, found, expected, moved, word):
    def reference(dtype, conventions, noise=0.0, seed=0):
        return expected + (moved if noise else 0)

    info = replace(run64.info, dtype=dtype)
    assert check_first_loss(info, FirstLoss(0, True, found), reference, []).word == word


def test_a_convention_counts_only_for_the_framework_that_lists_it(run64):
    def reference(dtype, conventions, noise=0.0, seed=0):
        return 64.0 if conventions == ("floored_logits",) else 90.0

    listed = load_divergences(SHIPPED_GOLDENS)
    for framework, word in (("paddle", "conforms"), ("torch", "differs")):
        info = replace(run64.info, target=f"{framework}_dynamic", versions={framework: "2.9"})
        verdict = check_first_loss(info, FirstLoss(0, True, 64.0), reference, listed)
        assert (verdict.word, bool(verdict.divergences)) == (word, word == "conforms")
