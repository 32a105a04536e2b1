"""Every loss log reads as what was written, or gets a message."""

import contextlib
import json
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import log_files
from conformance._core.errors import CannotJudge
from conformance._io.logs import read_loss_log, text
from data_files import put
from log_files import KINDS, TEXTS

LOSSES = [2.3125, 1.875, 1.5625, 0.9375]
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=25)


def read(tmp_path, content, **options):
    return read_loss_log(put(tmp_path / "x.log", content), **options)


@pytest.mark.parametrize("kind", KINDS)
@SEEDED
@given(st.lists(st.floats(width=32), min_size=1, max_size=150))
def test_any_losses_come_back(kind, losses):
    with tempfile.TemporaryDirectory() as folder:
        found = read_loss_log(log_files.write(Path(folder), kind, losses)).losses
    assert found.steps.tolist() == list(range(len(losses)))
    assert np.array_equal(found.values, losses, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_any_damage_gives_losses_or_a_message(tmp_path, kind):
    chance, path = random.Random(6), log_files.write(tmp_path, kind, LOSSES)
    original, messages = path.read_bytes(), 0
    for _ in range(200):
        at, byte = chance.randrange(len(original)), bytes([chance.choice(b'\0\xff\n",[{ e-.9')])
        path.write_bytes(original[:at] + chance.choice([b"", byte + original[at + 1 :]]))
        try:
            found = read_loss_log(path).losses
        except CannotJudge:
            messages += 1
        else:
            assert (np.diff(found.steps) > 0).all()
            assert kind != "events" or found.values.tolist() == LOSSES[: len(found)]
    assert messages


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize(
    "save",
    [
        lambda x: x.encode("utf-8-sig"),
        lambda x: x.replace("\n", "\r\n").encode("utf-16"),
        lambda x: x.encode("utf-16-be"),
        lambda x: x.replace("\n", "\r\n").encode("utf-16-le"),
        lambda x: bytes(101) + x.encode(),
        lambda x: x.replace("\n", "\r"),
        lambda x: "\n" + x.replace("\n", " \n\n").rstrip(),
        lambda x: x.replace("1.875", "\x1b[1;32m1.875\x1b[0m"),
    ],
)
def test_a_text_as_people_save_it(tmp_path, kind, save, monkeypatch):
    assert read(tmp_path, save(TEXTS[kind](LOSSES))).losses.values.tolist() == LOSSES
    monkeypatch.setattr(text, "_CHUNK_BYTES", 301)
    assert read(tmp_path, save(TEXTS[kind](LOSSES * 50))).losses.values.tolist() == LOSSES * 50


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_name_outside_ascii_is_read_in_each_encoding(tmp_path, encoding):
    content = "".join(f"step {step} 损失: {loss}\n" for step, loss in enumerate(LOSSES))
    assert read(tmp_path, content.encode(encoding)).losses.values.tolist() == LOSSES


@pytest.mark.parametrize(
    ("content", "steps"),
    [
        ("My run\n\nloss\n2.5\n1.25\n0.5\n", None),
        ("2,5\n1,25\n0,5\n", None),
        ("2.5, 1.25, 0.5\n", None),
        ("losses = [\n  2.5,  # first\n  1.25,\n  0.5,\n]\n", None),
        ("[np.float32(2.5), np.float32(1.25), np.float32(0.5)]", None),
        ("[array([2.5], dtype=float32), array([1.25], dtype=float32), array([0.5])]", None),
        ("[2.5  1.25\n 0.5 ]", None),
        ("tensor(2.5, grad_fn=<NllLoss>)\ntensor(1.25, grad_fn=<NllLoss>)\ntensor(0.5)\n", None),
        ("[2.5]\n[1.25]\n[0.5]\n", None),
        ("1 2.5\n2 1.25\n3 0.5\n", [1, 2, 3]),
        ("Loss report;\n\nStep;Loss\n1;2,5\n2;1,25\n3;0,5\n", [1, 2, 3]),
        ('step,loss\n999,"2,5"\n"1,000","1,25"\n"1,001","0,5"\n', [999, 1000, 1001]),
        (",loss\n0,2.5\n1,1.25\n2,0.5\n", None),
        ("Wall time,Step,Value\n1.7e9,10,2.5\n1.7e9,20,1.25\n1.7e9,30,0.5\n", [10, 20, 30]),
        ("| step | loss |\n|---|---|\n| 1 | 2.5 |\n| 2 | 1.25 |\n| 3 | 0.5 |\n", [1, 2, 3]),
        ("step   loss\n   1   2.5\n   2  1.25\n   3   0.5\n", [1, 2, 3]),
        ("step,tag,value\n0,loss,2.5\n0,lr,1\n1,loss,1.25\n2,loss,0.5\n", [0, 1, 2]),
        ("step,loss\n0,2.5\n1,9\nstep,loss\n1,1.25\n2,0.5\n3", [0, 1, 2]),
        ("step,loss\n2,0.5\n1,1.25\n0,2.5\n", [0, 1, 2]),
        ("[[1.7e9, 1, 2.5], [1.7e9, 2, 1.25], [1.7e9, 3, 0.5]]", [1, 2, 3]),
        ('{"5": 2.5, "6": 1.25, "7": 0.5}', [5, 6, 7]),
        ('{"step": [5, 6, 7], "train": {"x": 1}, "loss": [2.5, 1.25, 0.5]}', [5, 6, 7]),
        ('{"m": {"loss": 2.5}}\n{"m": {"loss": 1.25}}\n{"m": {"loss": 0.5}}\n{"m": {"lo', None),
        ("{'loss': 2.5, 'epoch': 0.1}\n{'loss': 1.25, 'epoch': 0.2}\n{'loss': 0.5}\n", None),
        ("loss=2.5\nloss scale: 1024\nloss_scale=8\nloss 1.25\nLoss : 0.5.\nloss: info\n", None),
        ('{"lr": 0.1,\n "a": [1]}\nloss 2.5\nloss 1.25\nloss 0.5\n', None),
        ("| key | value |\n| lr | 0.1 |\n| n | 3 |\nloss 2.5\nloss 1.25\nloss 0.5\n", None),
        ('```json\n{"step": [5, 6, 7],\n"loss": [2.5, 1.25, 0.5]}\n```\n', [5, 6, 7]),
        ("loss: [2.5]\nloss: [1.25]\nloss: [0.5]\n", None),
        ("iter 1 loss: 2,5\niter 2 loss：1,25\niter 3 loss: 0,5\n", [1, 2, 3]),  # noqa: RUF001
        ("epoch 1 loss 2.5\nepoch 2 loss 1.25\nepoch 3 loss 0.5\n", [1, 2, 3]),
        (
            "Epoch: [0][0/2]\tLoss 2.5 (2.5)\nEpoch: [0][1/2]\tLoss 1.25 (1.9)\n"
            "Test: [0/9]\tLoss 7.0 (7.0)\nEpoch: [1][0/2]\tLoss 0.5 (0.5)\n",
            [0, 1, 2],
        ),
        (
            "Epoch 1/2\n1/2 [==>..] - loss: 2.5\r2/2 [=====] - loss: 1.25 - val_loss: 7\n"
            "Epoch 2/2\n1/2 [==>..] - loss: 0.5\n",
            [1, 2, 3],
        ),
        (
            "\r  0%| | 0/3 [00:00<?]\r  0%| | 0/3 [00:01, loss=2.5]"
            "\r 33%|# | 1/3 [00:01, loss=2.5]"
            "\r 33%|# | 1/3 [00:02, loss=1.25]\r 67%|##| 2/3 [00:02, loss=1.25]"
            "\r 67%|##| 2/3 [00:03, loss=0.5]\r100%|###| 3/3 [00:03, loss=0.5]\n",
            [0, 1, 2],
        ),
        (
            "step 0 loss 9\rstep 0 loss 2.5\nstep 1 loss 1.25\nstep 2 loss 0.5\nmean loss 1\n",
            [0, 1, 2],
        ),
        (
            "2026/12/25 test_a.py:3] step 0 loss 2.5\nstep 1 loss 1.3\nstep 2 loss 0.7\n"
            "step 3 loss 0.1\nresuming\nstep 1 loss 1.25\nstep 2 loss 0.5\n",
            [0, 1, 2],
        ),
        (
            "it 0 loss 2.5\nit 1 loss 1.25\nit 0 loss 2.5\nit 1 loss 1.25\nit 2 loss 0.5\n",
            [0, 1, 2],
        ),
    ],
)
def test_logs_as_trainers_write_them(tmp_path, content, steps):
    found = read(tmp_path, content).losses
    assert found.values.tolist() == [2.5, 1.25, 0.5]
    assert (found.steps.tolist() if found.numbered else None) == steps


@pytest.mark.parametrize(
    "content",
    [
        "step 0 loss 2.5\nstep 1 loss 1.25\n[Eval] loss 7.5 acc@1 50.0 acc@5 90.0\n",
        "step 0 train loss 2.5\nstep 1 train loss 1.25 val loss 7.5 top1 50 top5 90\n",
        "step=0 loss=2.5\nstep=1 loss=1.25\nstep=1 loss=7.5 top1=50 top5=90 split=val\n",
        "step,loss,val_loss,val_acc\n0,2.5,,\n1,1.25,,\n1,,7.5,50\n",
        "step,phase,loss,acc\n0,train,2.5,1\n1,train,1.25,2\n1,valid,7.5,50\n",
        '{"loss": 2.5}\n{"loss": 1.25}\n{"eval_loss": 7.5, "eval_accuracy": 50}\n',
        '{"train": {"loss": [2.5, 1.25]}, "test": {"loss": [7.5], "top1": [50]}}',
    ],
)
def test_validation_is_kept_apart(tmp_path, content):
    found = read(tmp_path, content)
    assert found.losses.values.tolist() == [2.5, 1.25]
    assert found.figures["validation loss"].values.tolist() == [7.5]
    assert found.figures["top-1"].values.tolist() == [50]


def test_lines_that_all_look_different(tmp_path):
    chance = random.Random(0)
    losses = [chance.random() for _ in range(2000)]
    lines = (
        f"{chance.getrandbits(64):x} step {s} lr={x / 1e5} loss: {x} ratio {x * 7} val_acc {s}.5\n"
        for s, x in enumerate(losses)
    )
    found = read(tmp_path, content := "".join(lines))
    assert found.losses.values.tolist() == losses
    assert found.figures["top-1"].values[-1] == 1999.5
    assert read(tmp_path, content, loss="ratio").losses.values[-1] == losses[-1] * 7


def test_tensorboard_folders_keep_validation_apart(tmp_path):
    log_files.events(tmp_path / "train", LOSSES, "loss")
    log_files.events(tmp_path / "validation", [7.5], "loss")
    found = read_loss_log(tmp_path)
    assert found.losses.values.tolist() == LOSSES
    assert found.figures["validation loss"].values.tolist() == [7.5]


def test_tensorboard_scalars_as_tensors(tmp_path):
    from tensorboardX import FileWriter
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.proto.tensor_pb2 import TensorProto

    writer = FileWriter(str(tmp_path))
    for step, tensor in enumerate(
        [
            TensorProto(dtype=1, float_val=[2.5]),
            TensorProto(dtype=1, tensor_content=np.float32(1.25).tobytes()),
            TensorProto(dtype=2, double_val=[0.5]),
        ]
    ):
        writer.add_summary(Summary(value=[Summary.Value(tag="loss", tensor=tensor)]), 1000 * step)
    writer.close()
    found = read_loss_log(tmp_path).losses
    assert (found.steps.tolist(), found.values.tolist()) == ([0, 1000, 2000], [2.5, 1.25, 0.5])


@pytest.mark.parametrize(
    "content",
    [
        "step,loss\n0,2.5\n1,\n2,0.5\n",
        "2.5\n-nan(ind)\n0.5\n",
        "[2.5, float('nan'), 0.5]",
        '{"loss": [2.5, null, 0.5]}',
        '{"loss": 2.5}\n{"loss": null}\n{"loss": 0.5}\n',
        "loss: 2.5\nloss: -NaN\nloss: 0.5\n",
        "step 0 loss 2.5\nstep 1 loss nan\nstep 2 loss 1\nstep 1 loss 1.25\nstep 2 loss 0.5\n",
    ],
)
def test_a_nan_stays(tmp_path, content):
    assert np.isnan(read(tmp_path, content).losses.values).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("hello\nworld\n", "has no loss"),
        ("step,cost\n1,2.5\n", "It has .*`cost`.*--loss"),
        ("val loss 2.5\n", "only validation losses"),
        ("step,box_loss,cls_loss\n0,1,2\n", "several losses: `box_loss`, `cls_loss`"),
        ("step 1 generator loss 2.5 critic loss 1.5\n", "several losses"),
        ("step,loss\n0,2.5\n1,n/a\n", "line 3: 'n/a' in 'loss' is not a number"),
        ("step,loss\n0,2.5\n1,2,5\n2,1\n", "line 3: it has 3 cells"),
        ("2.5\n1.25\noops\n0.5\n", "line 3: 'oops'"),
        ("[2.5, 1.25, ..., 0.5]", "printed in part"),
        ("a = [2.5, 1.25]\nb = [1.0, 2.0]\n", "several lists"),
        ("[(0, 2.5), (1, 1.25)]", "holds pairs"),
        ('{"loss": [2.5, 1.2', "cut off or is not valid JSON"),
        ('{"loss": 2.5}\n{"loss": \n{"loss": 0.5}\n', "line 2: it is not a whole JSON"),
        ('{"loss": 2.5}\n{"loss": 1.25}\n{"loss": 0.5,}\n', "line 3: it is not a whole JSON"),
        ("step 0 loss 2.5\nstep 1 loss 2\nstep 0 loss 1\n", "line 3: the steps start again"),
        ("".join(f"step {x // 2} loss {x}.5\n" for x in range(8)), "a second, different loss"),
        (b"\x1f\x8b\x08", "is gzipped"),
    ],
)
def test_what_would_be_a_guess_gets_a_message(tmp_path, content, message):
    with pytest.raises(CannotJudge, match=message):
        read(tmp_path, content)


def test_options_settle_it(tmp_path):
    for content, name in (
        ("a,b\n1,2.5\n", "B"),
        ("x=1 cost=2.5", "cost"),
        ("1 7 2.5\n2 7 2.5\n", "3"),
    ):
        assert read(tmp_path, content, loss=name).losses.values[0] == 2.5
    again = "step 0 loss 2.5\nstep 1 loss 2\nstep 0 loss 1\n"
    assert read(tmp_path, again, by_order=True).losses.values.tolist() == [2.5, 2, 1]


@pytest.mark.parametrize("form", [".2f", ".4f", ".3g", ".5e", ""])
@SEEDED
@given(st.lists(st.floats(1e-7, 1e4), min_size=2, max_size=20))
def test_the_rounding_covers_what_printing_did_and_little_more(form, losses):
    for template in ("{}\n", "loss={}\n"):
        with tempfile.TemporaryDirectory() as folder:
            found = read(
                Path(folder), "".join(template.format(f"{x:{form}}") for x in losses)
            ).losses
        assert (np.abs(found.values - losses) <= found.rounding * (1 + 1e-6)).all()
        assert form != ".4f" or np.allclose(found.rounding, 5e-5)


def test_a_short_number_among_long_ones_is_exact(tmp_path):
    assert read(tmp_path, json.dumps([2.5, 1.234567891])).losses.rounding.max() < 1e-9


def test_a_pickle_in_a_npy_runs_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "x.npy", {"loss": Payload()})
    with contextlib.suppress(CannotJudge):
        read_loss_log(tmp_path / "x.npy")
    assert not (tmp_path / "ran").exists()


def test_too_large_a_file_is_refused_at_once(tmp_path):
    with (tmp_path / "x.log").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(CannotJudge, match="over the limit of 2 GiB"):
        read_loss_log(tmp_path / "x.log")
