"""Real trainers' logs read as their training loss, and no NaN in one passes."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from conformance._cli import cli
from conformance._compare.command import CompareRequest, compare
from conformance._core.errors import CannotJudge
from conformance._io.logs import frames, read_loss_log
from data_files import put
from trainer_logs import LOGS, each

NOT_FINITE = ("nan", "NaN", "-nan", "inf", "-Infinity", "∞", "1.#INF", "-1.#IND00", "1.#QNAN0")
PLACEHOLDERS = ("None", "N/A", "****")
VISUALDL = Path(__file__).parent / "samples" / "vdlrecords.sample.log"
"""By VisualDL 2.5.3's LogWriter: scalars, a group of them, a text, a histogram and settings."""


def read(tmp_path, content, **options):
    return read_loss_log(put(tmp_path / "x.log", content), **options)


def passes(a, b, name="", **options):
    question = CompareRequest(sources=(str(a), str(b)), losses=(name, name), rtol=1e-5, **options)
    try:
        return compare(None, question).conforms  # Two logs need no golden.
    except CannotJudge:
        return False


def run(*words):
    result = CliRunner().invoke(
        cli, ["compare", *map(str, words)], standalone_mode=False, catch_exceptions=False
    )
    return result.return_value, result.stdout


@pytest.mark.parametrize("trainer", LOGS)
def test_a_trainers_log_reads_as_its_training_loss(tmp_path, trainer):
    log = LOGS[trainer]
    path = put(tmp_path / "x.log", log.text())
    found = read_loss_log(path, log.name).losses
    assert found.values.tolist() == log.losses
    assert (found.steps.tolist() if found.numbered else None) == log.steps
    assert passes(path, path, log.name)
    for ending in ("\r\n", "\r")[: 1 + ("\r" not in log.template)]:
        saved = read(tmp_path, log.text().replace("\n", ending).rstrip(), loss=log.name)
        assert saved.losses.values.tolist() == log.losses


@pytest.mark.parametrize("trainer", LOGS)
def test_a_nan_in_place_of_any_loss_never_passes(tmp_path, trainer):
    log, chance = LOGS[trainer], random.Random(trainer)
    sound = put(tmp_path / "sound", log.text())
    for slot, kind in enumerate(log.slots):
        for words in (NOT_FINITE, PLACEHOLDERS)[: 1 + (kind == "$T")]:
            spoilt = put(tmp_path / "spoilt", content := log.text(slot, chance.choice(words)))
            other = chance.choice([sound, spoilt])
            assert not passes(spoilt, other, log.name, common_steps=True), content


@pytest.mark.parametrize("word", [*NOT_FINITE, *PLACEHOLDERS])
@pytest.mark.parametrize(
    "template",
    [
        "step 0 loss: 2.51\nstep 1 loss: @\nstep 2 loss: 1.25\n",
        "loss: @\nloss: 2.51\nloss: 1.25\n",
        "step 0 loss: 2.51\nstep 1 loss: 1.25\nval loss: @\n",
        "step,loss\n0,2.51\n1,@\n2,1.25\n",
        "@\n2.51\n1.25\n",
        "2.51\n1.25\n@",
        '{"loss": 2.51}\n{"loss": 1.25}\n{"eval_loss": "@"}\n',
    ],
)
def test_no_word_for_a_lost_loss_passes(tmp_path, template, word):
    sound, spoilt = (put(tmp_path / n, each(template, x)) for n, x in (("a", 1.75), ("b", word)))
    assert passes(sound, sound)
    assert not passes(spoilt, spoilt)


@pytest.mark.parametrize(
    "content",
    [
        each("iteration @/ 9 | lm loss: 2.5E+00 | loss scale: 1.0 | grad norm: 0.5 |\n", 1, 2)
        + each("iteration @/ 9 | loss scale: 1.0 | grad norm: nan |\n", 3, 4, 5),
        each("iteration @ | time: 1 | lr: 0.1 | lm loss: 2.5 | grad norm: 0.5 | skips: 0\n", 1, 2)
        + each("iteration @ | time: 1 | lr: 0.1 | skips: 1\n", 3, 4, 5),
        each("step @ loss 2.5 z_loss 0.5\n", 1, 2) + each("step @ z_loss 0.5\n", 3, 4, 5),
        each("epoch @ loss: 2.5 lr 0.1\n", 1, 2) + each("epoch @ loss: oops lr 0.1\n", 3, 4, 5),
        "step,loss,lr\n" + each("@,2.5,0.1\n", 1, 2) + each("@,,0.1\n", 3, 4, 5),
        each('{"step": @, "loss": 2.5}\n', 1, 2) + each('{"step": @}\n', 3, 4, 5),
    ],
)
def test_a_loss_that_is_no_longer_printed_is_nan(tmp_path, content):
    found = read(tmp_path, content).losses
    assert found.steps.tolist() == [1, 2, 3, 4, 5]
    assert np.isnan(found.values).tolist() == [False, False, True, True, True]


@pytest.mark.parametrize(
    ("remark", "fails"),
    [
        ("Loss is nan, stopping training", True),
        ("WARNING: NaN loss, the batch is skipped", True),
        ("losses so far: [2.51, nan]\nloss: [2.51, nan]", True),
        ("val loss: 1.5\nval loss: None\nval loss: 1.4", True),
        ("no NaN loss was seen", False),
        ("loss_scale: inf, grad_norm: nan", False),
        ("Best val loss: inf", False),
        ("best_loss: 1.5\nbest_loss: inf", True),
        ("number of nan iterations:   1", True),
        ("aux loss 2.5 (nan count: 0) | nan: 0", False),
        ("step 3", True),
        ("step 3: saving", False),
        ("step 3 保存", False),
        ("tracking loss, nan counts and norms", False),
    ],
)
def test_a_remark_fails_only_if_it_tells_of_a_lost_loss(tmp_path, remark, fails):
    path = put(tmp_path / "x", f"step 1 loss 2.51\nstep 2 loss 1.25\n{remark}\n")
    assert passes(path, path) != fails


def test_a_last_line_that_is_cut_off_is_no_nan(tmp_path):
    assert read(tmp_path, "step 1 loss 2.5\nstep 2 loss 1.5\nstep 3 loss:").losses.finite
    assert not read(tmp_path, "step 1 loss 2.5 norm 1\nstep 2 norm nan").losses.finite


def test_a_nan_that_is_not_compared_is_reported_with_its_line(tmp_path):
    spoilt = put(tmp_path / "a", "step 4 loss 2.51\nval loss nan\nstep 5 loss 1.25\n")
    status, text = run(spoilt, put(tmp_path / "b", "2.51\n1.25\n"), "--html", tmp_path / "x.html")
    assert status == 1
    assert "validation loss at step 4" in text
    assert "`val loss` in A, line 2" in text


def test_the_other_series_are_listed_and_can_be_chosen(tmp_path):
    content = "iter 1 loss 2.5 aux_loss 0.5\niter 2 loss 1.5 aux_loss 0.25\nepoch 1 loss 2\n"
    found = read(tmp_path, content)
    assert found.source == "a console log, `loss per iter`"
    assert found.notes == [
        "passed over 2 of `aux_loss`, 1 of `loss per epoch`; --loss NAME chooses one"
    ]
    for name, losses in {
        "aux_loss": [0.5, 0.25],
        "loss per epoch": [2],
        "loss": [2.5, 1.5],
    }.items():
        assert read(tmp_path, content, loss=name).losses.values.tolist() == losses


def test_an_announced_pass_is_validation(tmp_path):
    found = read(tmp_path, LOGS["paddle.Model.fit"].text()).figures["validation loss"]
    assert found.steps.tolist() == [4, 8]


@pytest.mark.parametrize(
    "heading",
    [
        "step,loss,time: s",
        "step;loss;lr=0.1",
        "step,loss (lr=0.1),x",
        "step loss time:s",
        "step: n,loss: nats,x",
    ],
)
def test_a_heading_may_hold_a_colon_or_an_equals_sign(tmp_path, heading):
    found = read(
        tmp_path, heading + "\n3,2.5,9\n4,1.5,9\n".replace(",", heading[heading.index("loss") - 1])
    )
    assert found.source.startswith("a table")
    assert (found.losses.steps.tolist(), found.losses.values.tolist()) == ([3, 4], [2.5, 1.5])


@pytest.mark.parametrize(
    "line",
    [
        '{"step": @, "loss": 2.5, "key_@": 1}\n',
        '{"step": @, "loss": 2.5, "more": {"key_@": {"x": 1}}}\n',
        '{"step": @, "tag": "loss", "value": 2.5}\n{"step": @, "tag": "tag_@", "value": 1}\n',
        "step @ loss 2.5 key_@ 1\n",
    ],
)
def test_a_new_key_on_each_line(tmp_path, line):
    found = read(tmp_path, each(line, *range(10_000))).losses
    assert found.steps.tolist() == list(range(10_000))


def test_a_new_loss_on_each_line_is_refused_at_once(tmp_path):
    with pytest.raises(CannotJudge, match="1000 names"):
        read(tmp_path, each('{"loss": 2.5, "loss_@": 1}\n', *range(10_000)))


def test_visualdl(tmp_path, monkeypatch):
    put(tmp_path / "run" / VISUALDL.name, VISUALDL.read_bytes())
    for path, chunk_bytes in ((VISUALDL, 2**20), (tmp_path, 50)):
        monkeypatch.setattr(frames, "_CHUNK_BYTES", chunk_bytes)
        found = read_loss_log(path)
        assert found.losses.steps.tolist() == [0, 1, 200, 20000]
        assert found.losses.values.tolist() == [2.3125, 1.875, 0, 0.9375]
        assert found.figures["validation loss"].values.tolist() == [7.5]
        assert found.figures["top-1"].values.tolist() == [0.5]


def test_visualdl_with_a_nan_or_damage(tmp_path):
    content = VISUALDL.read_bytes()
    for loss in (1.875, 7.5):
        spoilt = content.replace(np.float32(loss).tobytes(), np.float32("nan").tobytes())
        assert not passes(put(tmp_path / "a", spoilt), VISUALDL)
    assert "is cut off" in read(tmp_path, content[:-3]).notes[0]
    at = content.index(b"\x0a\x18\x12\x0atrain/loss") - 8
    with pytest.raises(CannotJudge, match=f"offset {at}: the record is damaged"):
        read(tmp_path, content[:at] + b"\xff\xff" + content[at + 2 :])


def test_a_pattern_reads_any_log(tmp_path):
    odd = put(tmp_path / "a", "<3> J~2.51\nnoise\n<4> J~1.25\n")
    table = put(tmp_path / "b", "step,loss\n3,2.51\n4,1.25\n")
    pattern = r"<(?P<step>\d+)> J~(?P<loss>[\d.]+)"
    status, text = run(odd, table, "--pattern", pattern, "--json")
    assert (status, json.loads(text)["steps"]) == (0, 2)
    assert run(odd, odd, "--pattern", r"J~(\S+)")[0] == 0
    assert run(table, odd, "--pattern", "", "--pattern", pattern)[0] == 0
    for last in ("<5> J~nan\n", "<5> J~-inf\n", "<5> J~None\n", "val_loss: nan\n"):
        spoilt = put(tmp_path / "c", odd.read_text() + last)
        assert not passes(spoilt, spoilt, patterns=(pattern, pattern))


@pytest.mark.parametrize(
    ("content", "pattern", "message"),
    [
        ("loss 2.5\n", "(", "not a regular expression"),
        ("loss 2.5\n", r"(\d)\.(\d)", "no group named `loss`"),
        ("loss 2.5\n", r"cost (\S+)", "matches no line"),
        ("J~2.5\n", r"cost (\S+)", "matches no line.*has no loss"),
        ("J~2.5\nJ~x\n", r"J~(\S+)", "line 2: 'x' in 'loss' is not a number"),
    ],
)
def test_a_wrong_pattern_gets_a_message(tmp_path, content, pattern, message):
    path = put(tmp_path / "a", content)
    with pytest.raises(CannotJudge, match=message):
        run(path, path, "--pattern", pattern)


@pytest.mark.parametrize("digits", [20, 400, 5000])
@pytest.mark.parametrize(
    "template",
    [
        "step 1 loss 2.5\nstep @ loss 1.5\n",
        "step 1 loss 2.5\nstep 2 loss 1.5\nstep @ val_loss 1.5\n",
        "epoch 1 [1/@] loss 2.5\nepoch 2 [1/@] loss 1.5\n",
        "epoch 1 step 1 loss 2.5\nepoch @ step 1 loss 1.5\n",
        "Epoch 1\nloss 2.5\nEpoch @\nloss 1.5\n",
        "step,loss\n1,2.5\n-@,1.5\n",
        '{"step": 1, "loss": 2.5}\n{"step": @, "loss": 1.5}\n',
        '{"step": [1, @], "loss": [2.5, 1.5]}',
        '{"1": 2.5, "@": 1.5}',
    ],
)
def test_a_huge_step_gets_a_message(tmp_path, template, digits):
    with pytest.raises(CannotJudge, match="too large"):
        read(tmp_path, each(template, "9" * digits))


@pytest.mark.parametrize("number", ["9" * 400, "9" * 5000, "1e999"], ids=len)
@pytest.mark.parametrize(
    "template",
    [
        "loss 2.5\nloss @\n",
        "2.5\n@\n",
        "[2.5, @]",
        "loss\n2.5\n@\n",
        '{"loss": 2.5}\n{"loss": @}\n',
    ],
)
def test_a_value_beyond_floats_gets_a_message(tmp_path, template, number):
    with pytest.raises(CannotJudge, match="too large for a float"):
        read(tmp_path, each(template, number))


@pytest.mark.parametrize("content", [{"loss": [2.5, 10**400]}, {"loss_" + "9" * 400: 2.5}])
def test_a_huge_integer_in_a_npy_gets_a_message(tmp_path, content):
    np.save(tmp_path / "x.npy", content)
    with pytest.raises(CannotJudge, match="too large"):
        read_loss_log(tmp_path / "x.npy")


def test_a_huge_step_in_a_runs_log_gets_a_message(tmp_path):
    rest = {"epoch": 0, "loss": 2.5, "pictures": 1, "seconds": 0.5, "memory_bytes": 1}
    records = {"kind": "start", "format": 1, "step": 0}, {"kind": "step", "step": 2**62, **rest}
    put(tmp_path / "log.jsonl", "".join(json.dumps(x) + "\n" for x in records))
    with pytest.raises(CannotJudge, match="too large"):
        run(tmp_path, tmp_path)


@pytest.mark.parametrize("flag", ["--shift-a", "--shift-b"])
@pytest.mark.parametrize("shift", [2**63 - 1, -(10**30)])
def test_a_huge_shift_gets_a_message(tmp_path, flag, shift):
    path = str(put(tmp_path / "a", "2.5\n1.5\n"))
    result = CliRunner().invoke(cli, ["compare", path, path, f"{flag}={shift}"])
    assert (result.exit_code, "too large" in result.output) == (2, True)
