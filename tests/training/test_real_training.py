"""Real data and real weights on the real frameworks. All of it is slow."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from conformance._core.locations import PACKAGE
from conformance._io.goldens.golden import load_golden
from conformance._io.inputs import golden_part, make_inputs
from conformance._io.inputs.photographs import PHOTOS
from conformance._io.recipes import load_recipe
from conformance._io.runs.run import load_run
from data_files import encoded, put
from support import CLONE, COMMAND, conformance, python_for

pytestmark = pytest.mark.slow

FASHION = Path("/usr/share/datasets/fashion-mnist")
CPU_TARGETS = (
    *("torch_dynamic", "torch_static", "torch_aot", "oneflow_dynamic", "oneflow_static"),
    *("paddle_dynamic", "paddle_static", "paddle_program", "paddle_prim"),
)
CATS, ESPRESSO = range(281, 286), 967


@pytest.mark.parametrize("target", ["torch_dynamic", "paddle_static", "oneflow_static"])
def test_fashion_mnist_is_learnt_from_scratch(tmp_path, target):
    python_for(target.partition("_")[0])
    if not FASHION.exists():
        pytest.skip("Install Debian's dataset-fashion-mnist.")
    flags = ("--data", FASHION, "--limit=2000", "--eval-limit=500", "--epochs=1", "--batch-size=32")
    recipe = CLONE / "examples" / "fashion-mnist.toml"
    result = conformance("run", recipe, *flags, "--target", target, "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    assert load_run(tmp_path / target).info.evaluations[-1].top1 > 0.4


def evaluate(folder, weights, *targets):
    """The logits of the shipped photographs, by name, and the flags that gave them."""
    lines = (f"{PACKAGE}/_io/inputs/photos/{name}.png {x}\n" for x, name in enumerate(PHOTOS))
    flags = {"data": str(put(folder / "photos.txt", "".join(lines))), "weights": weights}
    flags |= {"steps": 1, "batch_size": 2, "eval_batch_size": 6}
    words = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
    named = [f"--target={target}" for target in targets]
    more = ("--eval-only", "--replay-every=1", "--out", folder)
    result = conformance("run", "imagenet", *words, *named, *more)
    assert result.returncode == 0, result.stdout + result.stderr
    return [load_run(folder / x).tensors["logits"][0] for x in targets], flags, words


@pytest.mark.parametrize("weights", ["timm/resnet50.a1_in1k", "microsoft/resnet-50"])
def test_published_weights_know_a_cat_and_an_espresso(tmp_path, weights):
    [logits], _, _ = evaluate(tmp_path, weights, "reference")
    best = logits.argmax(axis=1)
    assert ESPRESSO in best
    assert set(best) & set(CATS)


def test_published_weights_give_the_same_top_5_everywhere(tmp_path):
    [expected], flags, words = evaluate(tmp_path, "timm/resnet50.a1_in1k", "reference")
    goldens = ("--recipe=imagenet", *words, "--golden-dir", tmp_path / "goldens")
    result = conformance("test", *goldens, "-m", "reference", "--update-golden")
    assert result.returncode == 0, result.stdout
    recipe = golden_part(load_recipe("imagenet", flags))[0]
    golden = load_golden(tmp_path / "goldens" / "imagenet", recipe, make_inputs(recipe).digest())
    bound = golden.envelopes["float32"].bounds["eval_logits"][0]
    for target in CPU_TARGETS:
        python_for(target.partition("_")[0])
        [logits], _, _ = evaluate(tmp_path, flags["weights"], target)
        error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        print(f"{target}: logits off by {error:.1e}, allowed {bound:.1e}")
        assert np.array_equal(np.argsort(-logits)[:, :5], np.argsort(-expected)[:, :5])
        assert error < bound


def test_an_unknown_model_name_gets_a_message(tmp_path):
    flags = ("--weights=timm/resnet50.a1_in1k", "--out", tmp_path)
    result = conformance("export", "smoke", *flags, HF_HUB_OFFLINE=1, HF_HOME=tmp_path)
    assert (result.returncode, "Hugging Face gave no" in result.stderr) == (2, True)


def peak_memory(*arguments):
    """Of the command's own process, and of its worker."""
    peaks = {}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        parent = psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, TypeError):
                for each in (parent, *parent.children()):
                    status = Path(f"/proc/{each.pid}/status").read_text()
                    peaks[each.pid] = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
            time.sleep(0.02)
    assert process.returncode == 0
    return np.array([peaks.pop(process.pid), max(peaks.values())])


@pytest.mark.parametrize("target", ["torch_dynamic", "paddle_static", "oneflow_static"])
def test_ten_times_the_steps_and_images_take_no_more_memory(tmp_path, target):
    python_for(target.partition("_")[0])
    image = put(
        tmp_path / "a.png", encoded(np.random.RandomState(0).randint(0, 256, (40, 40, 3), "u1"))
    )
    peaks = []
    for steps in (15, 150):
        lines = (f"{image} {x % 10}\n" for x in range(1000 * steps))
        flags = ("--data", put(tmp_path / "train.txt", "".join(lines)), f"--steps={steps}")
        flags += ("--batch-size=8", "--eval-limit=16", "--lr=1e-4", "--overwrite")
        peaks.append(peak_memory("run", "cifar10", *flags, "--target", target, "--out", tmp_path))
    print(f"{target}: {peaks[0] // 1024} MiB, then {peaks[1] // 1024} MiB")
    assert (peaks[1] < 1.1 * peaks[0]).all()
