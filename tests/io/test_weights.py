"""--weights, on files that the frameworks themselves wrote."""

import os
import pickle
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from conformance._core.errors import CannotJudge
from conformance._io.inputs import make_weights
from conformance._io.recipes import load_recipe
from conformance._io.weights import load_weights
from conformance._spec.models.resnet50 import RESNET50
from data_files import put
from support import in_framework

SHAPES = RESNET50.shapes(10, 1)

# Every element is exact in 16 bits, and depends on its tensor and its place.
VALUES = """
import numpy as np
from conformance._spec.models.resnet50 import RESNET50
values = {
    name: np.resize(np.roll(np.arange(251, dtype="f4") / 128, index), shape)
    for index, (name, shape) in enumerate(RESNET50.shapes(10, 1).items())
}
"""
BUILD = """
import importlib, os
from conformance import Setup
setup = Setup(mode="dynamic", dtype="float32", device="cpu", threads=1, classes=10, image_size=32,
    bn_eps=0.5, bn_momentum=0.25, learning_rate=0.125, momentum=0.5, weight_decay=0.25)
trainer = importlib.import_module(importlib.import_module(sys.argv[1]).adapter.module).build(setup)
trainer.load(values, {})
model = trainer._model
os.chdir(sys.argv[2])
"""
SAVES = {
    "torch": """
import argparse, torch
torch.save(model.state_dict(), "plain.pth")
model.to(torch.float16, memory_format=torch.channels_last)
torch.save(model.state_dict(), "legacy.pth", _use_new_zipfile_serialization=False)
wrapped = {f"module.{k}": x for k, x in model.bfloat16().state_dict().items()}
ema = {k: torch.zeros(1) for k in wrapped}
torch.save({"args": argparse.Namespace(), "state_dict": wrapped, "ema": ema}, "wrapped.pth.tar")
torch.save(model, "whole.pt")
torch.save(model, "whole.legacy", _use_new_zipfile_serialization=False)
torch.save(torch.nn.BatchNorm2d(2), "small.zip")
torch.save(torch.nn.BatchNorm2d(2), "small.legacy", _use_new_zipfile_serialization=False)
""",
    "paddle": """
import paddle
paddle.save(model.state_dict(), "model.pdparams")
paddle.save({"epoch": 3, "net": model.state_dict()}, "wrapped.pdparams")
paddle.save(model.bn1.state_dict(), "small.pdparams")
""",
    "oneflow": """
import oneflow as flow
flow.save(model.state_dict(), "model")
flow.save({"epoch": 3, "net": trainer._tensors}, "wrapped")
flow.save(model.bn1.state_dict(), "small")
# What later releases' `save` does. 0.9 pickles a tensor as they do.
import pickle
for name, data in (("one.pth", model.state_dict()), ("small.one", model.bn1.state_dict())):
    with open(name, "wb") as file:
        pickle.dump({"protocol_version": 1, "__oneflow__": None, "data": data}, file)
""",
}


@pytest.fixture(scope="module")
def values():
    exec(VALUES, found := {})
    return found["values"]


@pytest.mark.parametrize("framework", SAVES)
def test_a_frameworks_own_files(tmp_path, values, framework):
    script = VALUES + BUILD + SAVES[framework] + "print('saved')"
    in_framework(framework, script, f"conformance_{framework}", tmp_path)
    whole = [x for x in tmp_path.iterdir() if not x.name.startswith("small")]
    assert len(whole) >= 2
    for path in whole:
        found = load_weights(str(path), RESNET50, SHAPES, False)
        assert [name for name in SHAPES if not np.array_equal(found[name], values[name])] == []
    for small in tmp_path.glob("small*"):
        assert_any_damage_gets_a_message(small)
    shutil.rmtree(tmp_path)


def assert_any_damage_gets_a_message(source):
    chance = random.Random(0)
    paths = sorted(x for x in source.rglob("*") if x.is_file()) or [source]
    for _ in range(150):
        path = chance.choice(paths)
        original = path.read_bytes()
        at, byte = chance.randrange(len(original)), bytes([chance.randrange(256)])
        path.write_bytes(original[:at] + chance.choice([b"", byte + original[at + 1 :]]))
        with pytest.raises(CannotJudge):
            load_weights(str(source), RESNET50, SHAPES, False)
        path.write_bytes(original)


def test_damaged_safetensors(tmp_path):
    save_file({"fc.bias": np.zeros(10, np.float32)}, tmp_path / "small.safetensors")
    assert_any_damage_gets_a_message(tmp_path / "small.safetensors")


def test_a_mismatch_lists_the_tensors_at_fault(tmp_path, values):
    spoilt = values | {
        "layer3.6.conv1.weight": np.zeros(1, np.float32),
        "conv1.weight": np.zeros((64, 1, 7, 7), np.float32),
        "bn1.bias": np.full(64, np.nan, np.float32),
        "bn1.weight": np.zeros(64, np.int8),
    }
    del spoilt["layer2.0.bn1.running_var"]
    save_file(spoilt, tmp_path / "x.safetensors")
    with pytest.raises(CannotJudge, match="in 5 tensors") as raised:
        load_weights(str(tmp_path / "x.safetensors"), RESNET50, SHAPES, False)
    assert str(raised.value).splitlines()[1:-1] == [
        "  conv1.weight is [64, 1, 7, 7], but should be [64, 3, 7, 7]",
        "  bn1.weight does not hold floats of 16, 32 or 64 bits",
        "  bn1.bias holds NaN or infinity",
        "  layer2.0.bn1.running_var is missing",
        "  layer3.6.conv1.weight is not part of ResNet-50",
    ]


def test_another_head_is_refused_unless_a_new_one_is_asked_for(tmp_path, values):
    save_file(values, tmp_path / "model.safetensors")
    with pytest.raises(CannotJudge, match="--classes 10, or --new-head"):
        make_weights(load_recipe("smoke", {"weights": str(tmp_path)}))
    found = make_weights(load_recipe("smoke", {"weights": str(tmp_path), "new_head": True}))
    assert found["fc.weight"].shape == (1000, 2048)
    assert np.array_equal(found["conv1.weight"], values["conv1.weight"])


def test_a_pickle_runs_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(CannotJudge, match="holds no tensors"):
        load_weights(
            str(put(tmp_path / "x.pdparams", pickle.dumps({"w": Payload()}))),
            RESNET50,
            SHAPES,
            False,
        )
    tensor = {"protocol_version": 1, "__oneflow__": None, "data": {"w": Payload()}}
    with pytest.raises(CannotJudge, match="holds no tensors"):
        load_weights(str(put(tmp_path / "oneflow", pickle.dumps(tensor))), RESNET50, SHAPES, False)
    assert not (tmp_path / "ran").exists()


def test_what_is_no_checkpoint_is_refused(tmp_path):
    put(tmp_path / "pointer.pth", "version https://git-lfs.github.com/spec/v1\n")
    put(tmp_path / "page.pth", "<html>Not found</html>")
    put(tmp_path / "later", pickle.dumps({"protocol_version": 2, "__oneflow__": None, "data": {}}))
    with (tmp_path / "huge.pth").open("wb") as file:
        file.truncate(2**31 + 1)
    for name, message in (
        ("absent.pth", "there is no .*absent.pth"),
        ("pointer.pth", "git lfs pull"),
        ("page.pth", "holds no weights"),
        ("later", "other than version 1"),
        ("huge.pth", "over the limit of 2 GiB"),
        (".", "no OneFlow checkpoint"),
    ):
        with pytest.raises(CannotJudge, match=message):
            load_weights(str(tmp_path / name), RESNET50, SHAPES, False)
