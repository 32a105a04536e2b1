"""GPT-2 and Llama on the real frameworks, and against Hugging Face's own classes."""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest

from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.goldens.golden import load_golden
from conformance._io.inputs import make_setup
from conformance._io.recipes import load_recipe
from conformance._io.runs.run import load_run
from support import conformance, diagnosed, in_framework, python_for

TRAIN_EXPORTED = """
import json, torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

folder, settings = sys.argv[1], json.loads(sys.argv[2])
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).train()
batches, parameters = load_file(f"{folder}/batches.safetensors"), list(model.parameters())
groups = [
    {"params": [x for x in parameters if x.ndim > 1]},
    {"params": [x for x in parameters if x.ndim == 1], "weight_decay": 0},
]
optimizer = torch.optim.AdamW(groups, **settings["adamw"])
losses = []
for step, rate in enumerate(settings["rates"]):
    ids, mask, labels = (batches[x][step] for x in ("input_ids", "attention_mask", "labels"))
    # Its own loss is in float32.
    result = model(input_ids=ids, attention_mask=mask, labels=labels)
    logits = result.logits[:, :-1].flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten())
    assert abs(loss - result.loss) < 1e-5
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(parameters, settings["clip_norm"])
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()
    losses.append(loss.item())
print(json.dumps(losses))
"""

LOGITS = """
import numpy as np, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float64).eval()
batch = AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt")
np.save(sys.argv[3], model(**batch).logits.detach())
print(batch.input_ids.shape[1])
"""
MAIN_TARGETS = ("torch_dynamic", "paddle_static", "oneflow_static")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), [("gpt2", "float64"), ("llama", "float32")])
def test_hugging_faces_class_repeats_the_golden(tmp_path, pool, name, precision):
    """Its Llama has norms and rotary angles in float32, whatever the weights' dtype."""
    assert conformance("export", name, "--out", tmp_path).returncode == 0
    recipe = load_recipe(name)
    setup = make_setup(recipe, mode="", dtype="float64", device="cpu", threads=1)
    adamw = {"betas": (setup.beta1, setup.beta2), "eps": setup.eps}
    settings = {"adamw": adamw | {"weight_decay": setup.weight_decay}}
    settings |= {"rates": setup.schedule, "clip_norm": setup.clip_norm}
    losses = json.loads(in_framework("torch", TRAIN_EXPORTED, tmp_path, json.dumps(settings)))
    golden = load_golden(SHIPPED_GOLDENS / name, recipe, pool.inputs_digest(recipe))
    errors = np.abs(np.array(losses) / golden.trajectories[()].losses - 1)
    print(f"{name}: the losses are off by at most {errors.max():.1e}")
    assert (errors < golden.envelopes[precision].bounds["loss"]).all()


@pytest.mark.parametrize(
    ("target", "flag"),
    [
        ("torch_dynamic", "--accumulate=4"),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in (
                *((f"{name}_dynamic", "--ranks=2") for name in ("torch", "paddle", "oneflow")),
                *((name, "--accumulate=2") for name in ("paddle_static", "oneflow_dynamic")),
            )
        ),
    ],
)
def test_the_loss_is_the_mean_over_all_tokens_however_the_batch_is_split(tmp_path, target, flag):
    python_for(target.partition("_")[0])
    for folder, flags in (("whole", ["--target=reference"]), ("split", ["--target", target, flag])):
        result = conformance("run", "llama", *flags, "--replay-every=5", "--out", tmp_path / folder)
        assert result.returncode == 0, result.stdout + result.stderr
    whole, split = load_run(tmp_path / "whole/reference"), load_run(tmp_path / "split" / target)
    assert split.info.losses == pytest.approx(whole.info.losses, rel=4e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_bfloat16_conforms(tmp_path, name):
    status, document = diagnosed(tmp_path, "torch_dynamic", "--precision=bfloat16", recipe=name)
    assert (status, document["verdict"]) == (0, "conforms")


def test_run_reports_perplexity_on_a_text_without_a_tokenizer(tmp_path):
    (path := tmp_path / "text.txt").write_text(topics["assignment"], encoding="utf-8")
    result = conformance("run", "gpt2", "--data", path, "--target=reference", "--out", tmp_path)
    after = (run := load_run(tmp_path / "reference").info).evaluations[-1]
    assert after.loss < run.losses[0]
    assert f"loss {after.loss:.6f}, perplexity {np.exp(after.loss):.5g}" in result.stdout
    assert "bytes, as there is no tokenizer" in result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "model"),
    [("gpt2", "distilbert/distilgpt2"), ("llama", "HuggingFaceTB/SmolLM2-135M-Instruct")],
)
def test_published_weights_give_that_librarys_logits(tmp_path, recipe, model):
    (path := tmp_path / "text.txt").write_text(text := "A difference is either a bug or rounding.")
    length = in_framework("torch", LOGITS, model, text, tmp_path / "logits.npy")
    expected = np.load(tmp_path / "logits.npy")
    flags = ("--weights", model, "--data", path, "--sequence-length", length, "--batch-size=1")
    for target in MAIN_TARGETS:
        python_for(target.partition("_")[0])
        more = ("--eval-only", "--target", target, "--out", tmp_path)
        result = conformance("run", recipe, *flags, *more)
        assert result.returncode == 0, result.stdout + result.stderr
        logits = load_run(tmp_path / target).tensors["logits"][0].reshape(expected.shape)
        error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        print(f"{model} on {target}: the logits are off by {error:.1e}")
        assert error < 1e-5


def fine_tuning(folder, steps):
    (path := folder / "text.txt").write_text(topics["specialnames"], encoding="utf-8")
    flags = ("--weights=distilbert/distilgpt2", "--data", path, f"--steps={steps}", "--lr=5e-5")
    return (*flags, "--batch-size=2", "--eval-limit=8", "--replay-every=10", "--json")


@pytest.mark.slow
def test_oneflows_graph_clips_distilgpt2_by_a_wrong_norm(tmp_path):
    python_for("oneflow")
    flags = (*fine_tuning(tmp_path, 4), "--target=oneflow_static", "--out", tmp_path)
    assert conformance("run", "gpt2", *flags).returncode == 1
    [first, *_] = load_run(tmp_path / "oneflow_static").info.verdicts[0].findings
    assert first.phase == "update"
    assert "one running sum over all gradients" in first.cause


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch_dynamic", "paddle_static", "oneflow_dynamic"])
def test_fine_tuning_distilgpt2_conforms(tmp_path, target):
    python_for(target.partition("_")[0])
    flags = fine_tuning(tmp_path, 20)
    result = conformance("run", "gpt2", *flags, "--target", target, "--out", tmp_path)
    assert (result.returncode, json.loads(result.stdout)["verdict"]) == (0, "conforms"), (
        result.stderr
    )
    more = ("--eval-only", "--target=reference", "--out", tmp_path)
    assert conformance("run", "gpt2", *flags[:-2], *more).returncode == 0
    before, after = (load_run(tmp_path / x).info.evaluations[-1] for x in ("reference", target))
    print(f"{target}: perplexity {np.exp(before.loss):.2f}, then {np.exp(after.loss):.2f}")
    assert after.loss < before.loss
