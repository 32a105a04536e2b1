"""Hugging Face's models: what their configs say, and their shards."""

import json

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from conformance._core.errors import CannotJudge
from conformance._io import hub, weights
from conformance._io.hub_config import config_notes
from conformance._io.inputs import golden_part, make_weights
from conformance._io.recipes import load_recipe
from data_files import put
from support import conformance, in_framework

INDEX = "model.safetensors.index.json"
COMMIT = "c0" * 20


def configured(folder, name, without=(), **changes):
    config = hub.config_of(load_recipe(name).architecture) | changes
    put(folder / hub.CONFIG, json.dumps({k: x for k, x in config.items() if k not in without}))
    return load_recipe(name, {"weights": str(folder)})


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_causal", False),
        ("is_causal", None),
        ("quantization_config", {"quant_method": "bitnet"}),
        ("quantization", {"bits": 4}),
        ("auto_map", {"AutoModelForCausalLM": "modeling.Mine"}),
        ("per_layer_config", {"1": {"skip": ["mlp"]}}),
        ("transformers_weights", "other.safetensors"),
        ("configuration_files", ["config.4.0.0.json"]),
        ("pruned_heads", {"0": [1]}),
        ("torchscript", True),
        ("tie_word_embeddings", None),
        ("tie_word_embeddings", "false"),
    ],
)
def test_a_setting_that_either_model_lacks_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(CannotJudge, match=f"config.json has `{key}` = "):
        configured(tmp_path, name, **{key: value})


PLAIN, LINEAR = {"rope_type": "default"}, {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"activation_function": "gelu"}, "`activation_function` = 'gelu'"),
        ("gpt2", {"activation_function": "swish"}, "`activation_function` = 'swish'"),
        ("gpt2", {"scale_attn_weights": None}, "`scale_attn_weights` = None"),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}, "`hidden_act`"),
        ("llama", {"rope_scaling": LINEAR, "rope_parameters": PLAIN}, "`rope_scaling` .*'linear'"),
        ("llama", {"rope_scaling": {}, "rope_parameters": LINEAR}, "`rope_parameters` .*'linear'"),
        ("llama", {"rope_scaling": PLAIN | {"type": "linear"}}, "'linear'"),
        ("llama", {"rope_scaling": "linear"}, "`rope_scaling` = 'linear'"),
        ("llama", {"rope_parameters": {"full_attention": LINEAR}}, "`rope_parameters` = "),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "`partial_rotary_factor`"),
        ("llama", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ("llama", {"rope_theta": None}, "`rope_theta` = None"),
        ("llama", {"pad_token_id": 263}, "`pad_token_id` = 263, but only 263 tokens"),
        ("llama", {"pad_token_id": -264}, "`pad_token_id` = -264"),
        ("llama", {"pad_token_id": [1, 2]}, r"`pad_token_id` = \[1, 2\]"),
        ("llama", {"pad_token_id": 1.5}, r"model\.padding_index"),
    ],
)
def test_a_setting_that_one_model_lacks_is_refused(tmp_path, name, changes, message):
    with pytest.raises(CannotJudge, match=message):
        configured(tmp_path, name, **changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"activation_function": "gelu_pytorch_tanh", "pad_token_id": 3}),
        ("gpt2", {"is_causal": True, "pruned_heads": {}, "torchscript": False, "n_ctx": 64}),
        ("llama", {"hidden_act": "swish", "pad_token_id": None, "quantization_config": None}),
        ("llama", {"rope_scaling": None, "pretraining_tp": 2, "torch_dtype": "bfloat16"}),
        ("llama", {"auto_map": {"AutoTokenizer": ["tokenization.Mine", None]}}),
    ],
)
def test_another_spelling_of_the_same_model_changes_nothing(tmp_path, name, changes):
    recipe = configured(tmp_path, name, **changes)
    assert recipe.config == load_recipe(name).config
    assert config_notes(str(tmp_path), recipe.architecture) == []


def test_a_size_that_is_left_out_is_transformers_default_not_the_recipes(tmp_path):
    assert configured(tmp_path, "gpt2", ["n_head"], n_embd=48).config["heads"] == 12
    sizes = configured(tmp_path, "llama", ["num_attention_heads", "num_key_value_heads"]).config
    assert (sizes["heads"], sizes["key_value_heads"]) == (32, 32)


@pytest.mark.parametrize(("token", "row"), [(0, 0), (2, 2), (-1, 262)])
def test_the_padding_token_survives_a_recipe_file_and_an_export(tmp_path, token, row):
    unpadded = configured(tmp_path, "llama")
    recipe = configured(tmp_path, "llama", pad_token_id=token)
    assert recipe.config["padding_index"] == row
    assert hub.config_of(recipe.architecture)["pad_token_id"] == row
    path = put(tmp_path / "recipe.toml", recipe.to_toml())
    assert load_recipe(str(path)).digest == recipe.digest != unpadded.digest
    put(path, recipe.to_toml().replace(b"padding_index = %d" % row, b"padding_index = -1"))
    assert load_recipe(str(path)).digest == unpadded.digest
    put(path, recipe.to_toml().replace(b"padding_index = %d" % row, b"padding_index = 263"))
    with pytest.raises(CannotJudge, match=r"Lower `model\.padding_index`"):
        load_recipe(str(path))


def test_dropout_and_unknown_keys_are_named(tmp_path):
    save_file(make_weights(load_recipe("gpt2")), tmp_path / hub.FILES[0])
    recipe = configured(tmp_path, "gpt2", ["attn_pdrop"], softcap=30, unused=False, _commit="a")
    notes = [
        "training without the dropout of config.json (`attn_pdrop` = 0.1)",
        "ignoring `softcap` in config.json, as GPT2LMHeadModel does",
    ]
    assert golden_part(recipe)[1] == [f"gpt2: {note}" for note in notes]
    flags = ("--weights", tmp_path, "--data", put(tmp_path / "a.txt", "some text " * 40))
    result = conformance("run", "gpt2", *flags, "--target=reference", "--out", tmp_path / "out")
    assert all(note in result.stdout + result.stderr for note in notes)


def test_a_tied_weight_is_found_under_either_name_but_must_be_one(tmp_path):
    recipe, drawn = configured(tmp_path, "gpt2"), make_weights(load_recipe("gpt2"))
    others = dict(drawn)
    embedding = others.pop("transformer.wte.weight")
    for tensors in (drawn, others):
        save_file(tensors | {"lm_head.weight": embedding}, tmp_path / hub.FILES[0])
        np.testing.assert_equal(make_weights(recipe), drawn)
    save_file(drawn | {"lm_head.weight": -embedding}, tmp_path / hub.FILES[0])
    with pytest.raises(CannotJudge, match=r"Set `model\.tied_head` to false"):
        make_weights(recipe)


TIMM = {"architecture": "resnet50", "pretrained_cfg": {}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "`downsample_in_bottleneck`"),
        ({"model_type": "resnet", "hidden_act": "gelu"}, "`hidden_act`"),
        (TIMM | {"architecture": "resnetblur50"}, "`architecture`"),
        (TIMM | {"model_args": {"output_stride": 8}}, "`model_args`"),
        # These get as far as the tensors.
        ({"model_type": "resnet", "hidden_act": "relu"}, "does not fit the model"),
        (TIMM | {"model_args": {"num_classes": 10}}, "does not fit the model"),
        ({"architecture": "a user's own settings"}, "does not fit the model"),
    ],
)
def test_a_resnet_with_the_same_tensors_but_other_layers_is_refused(tmp_path, config, message):
    put(tmp_path / hub.CONFIG, json.dumps(config))
    save_file({"conv1.weight": np.zeros(1, np.float32)}, tmp_path / hub.FILES[0])
    model = load_recipe("smoke").architecture
    with pytest.raises(CannotJudge, match=message):
        weights.load_weights(str(tmp_path), model, model.shapes(10, 32), False)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of `owner/model` in the hub's cache, offline, with Llama in two shards."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for branch in ("main", "v2"):
        put(tmp_path / "models--owner--model/refs" / branch, COMMIT)
    configured(folder := tmp_path / "models--owner--model/snapshots" / COMMIT, "llama")
    drawn = make_weights(load_recipe("llama"))
    places = {name: f"{i % 2}.safetensors" for i, name in enumerate(drawn)}
    for file in set(places.values()):
        # Each shard also has a stale copy of the other's tensors.
        save_file({k: x if places[k] == file else -x for k, x in drawn.items()}, folder / file)
    put(folder / INDEX, json.dumps({"weight_map": places}))
    return folder


def loaded(source):
    return make_weights(load_recipe("llama", {"weights": str(source)}))


def test_shards_are_found_by_name_folder_or_index(snapshot):
    for source in ("owner/model", "owner/model@v2", snapshot, snapshot / INDEX):
        np.testing.assert_equal(loaded(source), make_weights(load_recipe("llama")))
    for source in (snapshot, snapshot / INDEX):
        names = [x.name for x in weights.weight_files(source)]
        assert names == [INDEX, "0.safetensors", "1.safetensors"]


TO_TORCH = """
import pathlib, torch
from safetensors.torch import load_file

for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    torch.save(load_file(path), path.with_suffix(".bin"))
    path.unlink()
print("saved")
"""


def test_shards_of_torch_save_are_found_too(snapshot):
    in_framework("torch", TO_TORCH, snapshot)
    index = (snapshot / INDEX).rename(snapshot / "pytorch_model.bin.index.json")
    put(index, index.read_text().replace(".safetensors", ".bin"))
    for source in ("owner/model", snapshot):
        np.testing.assert_equal(loaded(source), make_weights(load_recipe("llama")))


@pytest.mark.parametrize("name", ["../0.safetensors", "a/../../0.safetensors", "{}", "", "\0", 7])
def test_an_index_may_name_only_files_in_its_folder(snapshot, name):
    outside = (snapshot / "0.safetensors").rename(snapshot.parent / "0.safetensors")
    place = str(outside) if name == "{}" else name
    put(snapshot / INDEX, json.dumps({"weight_map": {"lm_head.weight": place}}))
    for source in ("owner/model", snapshot):
        with pytest.raises(CannotJudge, match="which is no file in its folder"):
            loaded(source)


def test_a_shard_that_is_damaged_or_missing_is_named(snapshot):
    put(shard := snapshot / "1.safetensors", shard.read_bytes()[:-1])
    with pytest.raises(CannotJudge, match=r"damaged.*1\.safetensors"):
        loaded("owner/model")
    shard.unlink()
    for source in ("owner/model", snapshot):
        with pytest.raises(CannotJudge, match=r"no \S*1\.safetensors"):
            loaded(source)


def test_no_more_shards_are_fetched_once_they_are_over_the_limit(snapshot, monkeypatch):
    monkeypatch.setattr(weights, "MOST_BYTES", 1000)
    (snapshot / "1.safetensors").unlink()
    with pytest.raises(CannotJudge, match="owner/model is over the limit"):
        loaded("owner/model")
