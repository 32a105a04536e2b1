"""A language model's inputs: text files, tokenizers, and Hugging Face's ``config.json``."""

import json

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

from conformance._core.contract import IGNORED
from conformance._core.errors import CannotJudge
from conformance._io import hub
from conformance._io.data import text
from conformance._io.inputs import make_inputs, make_setup, make_weights, open_feed
from conformance._io.recipes import load_recipe
from data_files import put
from support import conformance

WORDS = ["[UNK]", "[BOS]", "one", "two", "three"]


def rows(path, **flags):
    """Each row's real tokens and its labels, in any order."""
    recipe = load_recipe("gpt2", {"data": str(path), "sequence_length": 4, "batch_size": 9} | flags)
    with open_feed(recipe) as feed:
        [batch] = feed.training(0, 1)
    assert (batch.labels[batch.attention_mask == 0] == IGNORED).all()
    return sorted((i[m > 0].tolist(), x[m > 0].tolist()) for i, m, x in zip(*batch, strict=True))


def lines(*records):
    return "".join(f"{json.dumps(x)}\n" for x in records)


@pytest.fixture
def tokenizer(tmp_path):
    model = tokenizers.models.WordLevel({x: i for i, x in enumerate(WORDS)}, "[UNK]")
    own = tokenizers.Tokenizer(model)
    own.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    own.post_processor = tokenizers.processors.TemplateProcessing("[BOS] $A", None, [("[BOS]", 1)])
    own.enable_truncation(2)
    own.save(str(path := tmp_path / "tokenizer.json"))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_is_cut_into_rows_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "a.txt").write_bytes(f"abc{newline}é".encode(encoding))
    assert rows(path) == [([97, 98, 99, 10],) * 2, ([195, 169],) * 2]


def test_a_prompt_is_read_but_not_predicted(tmp_path):
    records = lines({"prompt": "abcdef", "completion": "gh"}, {"text": "xy", "id": 7})
    assert rows(put(tmp_path / "a.jsonl", f"{records}\n")) == [
        ([101, 102, 103, 104], [IGNORED, IGNORED, 103, 104]),
        ([120, 121], [120, 121]),
    ]


def test_a_tokenizer_starts_each_document_once_and_does_not_truncate(tmp_path, tokenizer):
    path = put(tmp_path / "a.jsonl", lines({"prompt": "one", "completion": " two three"}))
    for source in (tokenizer, tmp_path):
        assert rows(path, tokenizer=str(source)) == [([1, 2, 3, 4], [IGNORED, IGNORED, 3, 4])]


def test_a_long_text_gives_the_tokens_that_it_would_whole(tmp_path, tokenizer):
    path = put(tmp_path / "a.txt", "one two three " * 20_000)
    [(ids, _)] = text.read_documents(path, text.open_tokenizer(str(tokenizer), "", 5))
    assert ids.tolist() == [1, *[2, 3, 4] * 20_000]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a", "no two tokens in a row"),
        ("a.txt", "ab\0cd", "is not text"),
        ("a.jsonl", '{"text": "ab"}\n{"text": "ab', "line 2, is not a JSON object"),
        ("a.jsonl", '{"text": 5}', "line 1, is not a JSON object"),
        ("a.jsonl", '{"messages": []}', 'with a "prompt" and a "completion"'),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1"),
    ],
)
def test_a_bad_text_is_refused(tmp_path, name, content, message):
    with pytest.raises(CannotJudge, match=message):
        rows(put(tmp_path / name, content))


def test_a_folder_and_a_huge_file_are_refused(tmp_path):
    with pytest.raises(CannotJudge, match="is a folder"):
        rows(tmp_path)
    with (path := tmp_path / "a.txt").open("wb") as file:
        file.truncate(text.MOST_BYTES + 1)
    with pytest.raises(CannotJudge, match="32 MiB"):
        rows(path)


def test_a_tokenizer_that_is_missing_damaged_or_too_large_is_refused(tmp_path, tokenizer):
    with pytest.raises(CannotJudge, match=r"there is no tokenizer\.json.*--tokenizer"):
        text.open_tokenizer("", "", 50_257)
    with pytest.raises(CannotJudge, match="gives the token 4, but the model has only 4"):
        text.open_tokenizer(str(tokenizer), "", 4).encode("three", 0)
    with pytest.raises(CannotJudge, match="is no tokenizer"):
        text.open_tokenizer(str(put(tmp_path / "other.json", "{}")), "", 5)


def saved(folder, recipe, **changes):
    put(folder / hub.CONFIG, json.dumps(hub.config_of(recipe.architecture) | changes))
    save_file(make_weights(recipe), folder / hub.FILES[0])
    return {"weights": str(folder)}


def edited(folder, name, sizes):
    head = f'steps = 2\n[model]\nname = "{name}"\n{sizes}\n'
    tail = "[data]\nbatch_size = 2\nsequence_length = 8\n[optimizer]\nlearning_rate = 0.1\n"
    return load_recipe(str(put(folder / "mine.toml", head + tail)))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gpt2", "width = 24\nblocks = 1\ntied_head = false"),
        ("llama", "head_size = 6\nkey_value_heads = 1\nrotary_base = 5e5\ntied_head = true"),
    ],
)
def test_a_folder_brings_its_sizes_and_weights(tmp_path, name, sizes):
    original = edited(tmp_path, name, sizes)
    recipe = load_recipe(name, saved(tmp_path, original))
    assert recipe.config == original.config != load_recipe(name).config
    np.testing.assert_equal(make_weights(recipe), make_weights(original))


def test_shards_are_joined(tmp_path):
    flags = saved(tmp_path, recipe := load_recipe("llama"))
    (tmp_path / hub.FILES[0]).unlink()
    weights = make_weights(recipe)
    places = {name: f"{i % 2}.safetensors" for i, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({k: x for k, x in weights.items() if places[k] == file}, tmp_path / file)
    put(tmp_path / "model.safetensors.index.json", json.dumps({"weight_map": places}))
    np.testing.assert_equal(make_weights(load_recipe("llama", flags)), weights)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "Use the recipe `gpt2`"),
        ({"model_type": "bert"}, "Known are gpt2 and llama"),
        ({"hidden_act": "gelu"}, "`hidden_act` = 'gelu'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "`rope_type` = 'llama3'"),
        ({"rope_scaling": {"type": "linear"}}, "`rope_type` = 'linear'"),
        ({"hidden_size": "wide"}, r"model\.width"),
        ({"hidden_size": 8192, "num_hidden_layers": 80}, "over the limit of 536,870,912"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(tmp_path, changes, message):
    flags = saved(tmp_path, load_recipe("llama"), **changes)
    with pytest.raises(CannotJudge, match=message):
        load_recipe("llama", flags)


def test_the_rotary_base_is_found_where_newer_releases_keep_it(tmp_path):
    table = {"rope_type": "default", "rope_theta": 1e5}
    flags = saved(tmp_path, load_recipe("llama"), rope_theta=None, rope_parameters=table)
    assert load_recipe("llama", flags).config["rotary_base"] == 1e5


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("gpt2", "heads = 5", "5 heads do not divide a width of 64"),
        ("gpt2", "positions = 4", "the model has 4 positions"),
        ("gpt2", "rotary_base = 10.0", "`model.rotary_base` has no effect"),
        ("llama", "key_value_heads = 3", "cannot be grouped evenly"),
        ("llama", "head_size = 5", "an even head size"),
        ("llama", "classes = 10", "`model.classes` has no effect"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(tmp_path, name, sizes, message):
    with pytest.raises(CannotJudge, match=message):
        edited(tmp_path, name, sizes)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_recipes_pad_ignore_labels_and_spare_norms_and_biases(name):
    batches = make_inputs(recipe := load_recipe(name)).batches
    mask, labels = batches["attention_mask"], batches["labels"]
    assert (labels[mask == 0] == IGNORED).all()
    assert 0 < (mask == 0).sum() < (labels == IGNORED).sum()
    spared = make_setup(recipe, mode="", dtype="float32", device="cpu", threads=1).no_decay
    marks = ("ln_", "norm", "bias")
    assert set(spared) == {x for x in make_weights(recipe) if any(mark in x for mark in marks)}


def test_a_batch_of_too_many_rows_gets_no_advice_about_images():
    with pytest.raises(CannotJudge, match=r"256 rows\. Lower `data\.batch_size`\.$"):
        load_recipe("gpt2", {"batch_size": 512})


def test_a_run_resumes_after_its_tokenizer_has_moved(tmp_path, tokenizer):
    text = put(tmp_path / "text.txt", "one two three " * 40)
    words = ("run", "gpt2", "--target=reference", "--data", text, "--sequence-length=4", "--resume")
    words += ("--out", tmp_path / "out", "--tokenizer")
    assert conformance(*words, tokenizer).returncode == 0
    result = conformance(*words, tokenizer.rename(tmp_path / "moved.json"))
    assert result.returncode == 0, result.stderr
