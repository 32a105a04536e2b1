import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance._core.errors import CannotJudge, Skipped
from conformance._io.goldens.pins import save_pin
from conformance._io.targets import REFERENCE
from conformance._training.checker import Checker
from conformance._training.goldens import GoldenStore
from support import SMOKE, changed, snapshot


class Recorded:
    """Serves recorded runs of the reference, which a test may alter."""

    def __init__(self, pool, run32, run64):
        self.settings, self.inputs_digest = pool.settings, pool.inputs_digest
        self.runs = {"float32": run32, "float64": run64}
        self.second = None

    def run(self, request):
        return (request.attempt and self.second) or self.runs[request.dtype]

    def move(self, dtype="float32", by=1e-4, **info):
        first, second, last = self.runs[dtype].info.losses
        return changed(self.runs[dtype], losses=[first, second, last * (1 + by)], **info)


@pytest.fixture
def recorded(pool, run32, run64):
    return Recorded(pool, run32, run64)


@pytest.fixture
def checker(recorded, golden_dir, run32):
    # Under its own name, its pin would be the golden's file.
    recorded.runs["float32"] = changed(run32, target="numpy_dynamic")
    return Checker(recorded, GoldenStore(golden_dir, recorded))


def pin(checker, required=False):
    return checker.pin(REFERENCE, SMOKE, required)


def update(checker):
    return checker.update_pin(REFERENCE, SMOKE).summary


def test_without_a_pin_the_other_checks_decide(checker):
    with pytest.raises(Skipped, match="no pin for this platform"):
        pin(checker)
    with pytest.raises(CannotJudge, match="no pin") as error:
        pin(checker, required=True)
    assert not isinstance(error.value, Skipped)


def test_a_pin_repeats_and_is_then_left_alone(checker, recorded, golden_dir):
    assert "new for this platform" in update(checker)
    before = snapshot(golden_dir)
    recorded.runs["float32"] = recorded.move(by=1e-6)
    assert pin(checker).conforms
    assert "unchanged" in update(checker)
    assert snapshot(golden_dir) == before


def test_a_move_fails_under_the_same_versions_until_it_is_pinned(checker, recorded):
    update(checker)
    recorded.runs["float32"] = recorded.move()
    assert [finding.step for finding in pin(checker).findings] == [2]
    assert "by up to 1.0e-04; first the loss at step 2" in update(checker)
    assert pin(checker).conforms


def test_a_move_under_other_versions_passes_only_if_all_else_holds(checker, recorded):
    update(checker)
    recorded.runs["float32"] = recorded.move(versions={"reference": "2"})
    assert "moved, still conforms" in pin(checker).summary
    assert not pin(checker, required=True).conforms
    recorded.runs["float64"] = recorded.move("float64")
    broken = pin(checker)
    assert not broken.conforms
    assert broken.summary.startswith("no longer conforms (")
    assert "reference 1 -> 2): meaning fails" in broken.summary


def test_a_stale_pin_is_an_error(checker, recorded):
    update(checker)
    recorded.runs["float32"] = recorded.move(by=0, recipe_digest="other")
    with pytest.raises(CannotJudge, match="is stale"):
        pin(checker)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.runs.update(float32=x.move(by=float("nan"))), "NaN or infinite"),
        (lambda x: x.runs.update(float64=x.move("float64")), "differs from the golden at step 2"),
        (lambda x: setattr(x, "second", x.move()), "does not repeat"),
    ],
)
def test_a_bad_run_is_not_pinned(checker, recorded, golden_dir, spoil, message):
    before = snapshot(golden_dir)
    spoil(recorded)
    with pytest.raises(CannotJudge, match=f"(?s)refused to pin.*{message}"):
        update(checker)
    assert snapshot(golden_dir) == before


def test_concurrent_writers_keep_each_others_platforms(tmp_path, run32):
    runs = [changed(run32, target="x", platform={"threads": str(n)}).info for n in range(16)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda run: save_pin(tmp_path, run), runs))
    assert len(json.loads((tmp_path / "x.json").read_text())["pins"]) == 16
