"""The same ``config.json`` and weights give the same loss and gradients as in Transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from conformance._io import hub
from conformance._io.hub_config import known_keys
from conformance._io.inputs import make_setup, make_weights, open_feed
from conformance._io.recipes import load_recipe
from conformance._spec.reference.trainer import build
from data_files import put
from support import diagnosed, in_framework

ONE_STEP = """
import json, pathlib, torch, transformers
from safetensors.torch import load_file, save_file

asked, plain = set(), transformers.PreTrainedConfig.__getattribute__

def noting(config, key):
    asked.add(key)
    return plain(config, key)

transformers.PreTrainedConfig.__getattribute__ = noting
read = {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    asked.clear()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).train()
    loss = model(**load_file(folder / "batch.safetensors")).loss
    loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters()}
    save_file(gradients | {"loss": loss.detach()}, folder / "step.safetensors")
    kind = type(model.config)
    # Methods and the class's own constants are no settings.
    settings = {x for x in asked if not hasattr(kind, x)} | set(kind().to_dict())
    read[folder.name] = sorted(x for x in settings if not x.startswith("_"))
print(json.dumps(read))
"""

ABSENT = object()
CASES = {
    "gpt2": {},
    **{
        f"gpt2 {name}": {"activation_function": name}
        for name in ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate", "gelu_fast")
    },
    "gpt2 aliases": {"num_attention_heads": 8, "num_hidden_layers": 1, "hidden_size": 32},
    "gpt2 defaults": {"n_embd": 48, "n_head": ABSENT, "n_inner": None, "n_positions": ABSENT},
    "gpt2 untied": {"tie_word_embeddings": False, "layer_norm_epsilon": 0.1},
    "gpt2 harmless": {"pad_token_id": 1, "reorder_and_upcast_attn": True, "n_ctx": 4},
    "gpt2 unknown": {"hidden_act": "relu", "head_dim": 2, "num_key_value_heads": 1},
    "llama": {},
    "llama swish": {"hidden_act": "swish", "is_causal": True},
    "llama padding": {"pad_token_id": 0},
    "llama tied padding": {"pad_token_id": 1, "tie_word_embeddings": True},
    "llama negative padding": {"pad_token_id": -262},
    "llama defaults": dict.fromkeys(("num_attention_heads", "num_key_value_heads"), ABSENT),
    "llama head size": {"head_dim": 6, "rope_theta": ABSENT, "rms_norm_eps": 0.1},
    "llama base in the table": {"rope_parameters": {"rope_theta": 50.0}, "rope_theta": 7.0},
    "llama base beside the table": {"rope_parameters": {"type": "default"}, "rope_theta": 7.0},
    "llama both tables": {
        "rope_scaling": {"rope_type": "default", "rope_theta": 50.0},
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 7.0},
    },
    "llama base in the losing table": {
        "rope_scaling": {"rope_type": "default"},
        "rope_parameters": {"rope_type": "default", "rope_theta": 7.0},
    },
    "llama window": {"sliding_window": 4, "layer_types": ["sliding_attention"] * 2},
    "llama chunks": {"attention_chunk_size": 4, "chunk_size_feed_forward": 2},
    "llama kernels": {"attn_implementation": "eager", "gradient_checkpointing": True},
    "llama harmless": {"pretraining_tp": 2, "torch_dtype": "float16", "use_cache": False},
    "llama unknown": {"rope_interleaved": True, "attn_logit_softcapping": 0.1, "n_head": 1},
}


def saved(folder, name, changes):
    """The recipe for a model with these changes to its config, and weights of its shapes."""
    config = hub.config_of(load_recipe(name).architecture) | changes
    put(folder / hub.CONFIG, json.dumps({k: x for k, x in config.items() if x is not ABSENT}))
    recipe = load_recipe(name, {"weights": str(folder)})
    model = recipe.architecture
    weights = model.draw_weights(model.shapes(0, 0), np.random.RandomState(0), {})
    save_file(weights, folder / hub.FILES[0], {"format": "pt"})
    return recipe


def first_batch(recipe):
    with open_feed(recipe) as feed:
        return next(feed.training(0, 1))


@pytest.fixture(scope="module")
def in_transformers(tmp_path_factory):
    """The cases' folders, each with a step of Transformers, and the keys that it read for each."""
    root = tmp_path_factory.mktemp("models")
    for case, changes in CASES.items():
        recipe = saved(root / case, case.split()[0], changes)
        save_file(first_batch(recipe)._asdict(), root / case / "batch.safetensors")
    return root, json.loads(in_framework("torch", ONE_STEP, root))


@pytest.mark.parametrize("case", CASES)
def test_the_reference_has_transformers_loss_and_gradients(in_transformers, case):
    folder = in_transformers[0] / case
    recipe = load_recipe(case.split()[0], {"weights": str(folder)})
    trainer = build(make_setup(recipe, mode="", dtype="float64", device="cpu", threads=1))
    trainer.load(make_weights(recipe), {})
    expected = load_file(folder / "step.safetensors")
    # Its loss, and Llama's norms and angles, are in float32.
    assert trainer.train_step(first_batch(recipe)) == pytest.approx(expected.pop("loss"), rel=1e-6)
    assert set(expected) == set(recipe.architecture.parameters)
    for name, gradient in expected.items():
        error = np.linalg.norm(trainer.read(name, "gradient") - gradient)
        assert error < 1e-5 * np.linalg.norm(gradient), name


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_every_key_that_transformers_reads_is_accounted_for(in_transformers, name):
    read = set(in_transformers[1][name])
    assert "is_causal" in read
    assert sorted(read - known_keys(load_recipe(name).architecture)) == []


PADDED = {"pad_token_id": 1}


@pytest.mark.parametrize(
    "target",
    [
        "paddle_dynamic",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("torch_dynamic", "paddle_static", "oneflow_dynamic", "oneflow_static")
        ),
    ],
)
def test_a_target_reads_the_padding_row_but_gives_it_no_gradient(tmp_path, target):
    batch = first_batch(saved(tmp_path, "llama", PADDED))
    assert (batch.input_ids == PADDED["pad_token_id"]).any()
    status, document = diagnosed(tmp_path, target, "--weights", tmp_path, recipe="llama")
    assert (status, document["verdict"]) == (0, "conforms")


SPOILT = """
import torch.nn.functional as F
plain = F.embedding
F.embedding = lambda ids, weight, padding: {}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("embedding", "cause"),
    [
        ("plain(ids, weight)", "the padding index gets a gradient"),
        ("plain(ids, weight) * (ids != padding)[..., None]", "the padding index gives zeros"),
    ],
)
def test_a_target_that_treats_the_padding_row_another_way_differs(tmp_path, embedding, cause):
    saved(tmp_path, "llama", PADDED)
    flags, fault = ("--weights", tmp_path), SPOILT.format(embedding)
    status, document = diagnosed(tmp_path, "torch_dynamic", *flags, fault=fault, recipe="llama")
    assert status == 1
    assert cause in json.dumps(document)
