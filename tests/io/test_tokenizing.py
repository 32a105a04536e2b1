"""A document gets the ids that its tokenizer gives for the whole of it."""

import json
import random
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from conformance._core.errors import CannotJudge
from conformance._io import hub
from conformance._io.data import text, windows
from data_files import put

PROSE = topics["specialnames"][:30_000]
SPECIAL = ["<unk>", "<s>", "</s>"]
KINDS = ("prepend", "metaspace", "byte_level", "digit_groups", "word_piece", "unigram", "unsplit")
RANDOM = random.Random(0)
TEXTS = {
    "prose": PROSE,
    "crlf": PROSE.replace("\n", "\r\n"),
    "one line": " ".join(PROSE.split()),
    "no spaces": "".join(PROSE.split()),
    "chinese": "".join(RANDOM.choices("的一是不了人我在有他这。🙂", k=12_000)),
    "digits": "n = " + "".join(RANDOM.choices("0123456789", k=12_001)),
    "one letter": "b" + "a" * 12_001,
    "runs": "".join(f"{x * 3001}\nthe end" for x in ("=", " ", "\n", "ab", "\t ", "e\u0301")),
    "special tokens": PROSE.replace(". ", ".</s><s>"),
}


@cache
def trained(kind):
    options = {"vocab_size": 600, "special_tokens": SPECIAL, "show_progress": False}
    if kind in ("prepend", "metaspace"):
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(**options)
    elif kind in ("byte_level", "digit_groups"):
        tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
        steps = [pre_tokenizers.ByteLevel(add_prefix_space=kind == "byte_level")]
        if kind == "digit_groups":
            steps.insert(0, pre_tokenizers.Split(Regex(r"\p{N}{1,3}|\s*[\r\n]+"), "isolated"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif kind == "word_piece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        trainer = trainers.WordPieceTrainer(**options)
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    extra = ["aaaaaaa ======== 12 123 23 的一是"] * 50
    tokenizer.train_from_iterator([*PROSE.splitlines(), *extra], trainer)
    # Llama 2's, in its two forms, takes a whole text for one word.
    if kind == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    elif kind in ("metaspace", "unsplit"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "unsplit":
        # Sums of these scores are exact, so equally likely splits tie in every window.
        pieces = json.loads(tokenizer.to_str())["model"]["vocab"]
        tokenizer.model = models.Unigram([(x, round(y * 1024) / 1024) for x, y in pieces], 0)
    template = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    trimming = processors.ByteLevel(trim_offsets=kind == "byte_level")
    tokenizer.post_processor = processors.Sequence([trimming, template])
    return tokenizer


def documents(folder, tokenizer, *records):
    path = put(folder / "a.jsonl", "".join(f"{json.dumps(x)}\n\n" for x in records))
    opened = text.open_tokenizer(str(put(folder / "t.json", tokenizer.to_str())), "", 2**20)
    return [(ids.tolist(), prompt) for ids, prompt in text.read_documents(path, opened)]


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 1000)
    monkeypatch.setattr(windows, "MARGIN", 100)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_gets_the_ids_of_the_whole(tmp_path, kind):
    found = documents(tmp_path, trained(kind), *({"text": x} for x in TEXTS.values()))
    for (name, whole), document in zip(TEXTS.items(), found, strict=True):
        assert document == (trained(kind).encode(whole).ids, 0), name


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("prompt", "completion", "before"),
    [
        ("the class", " is an object", "the class"),
        ("the class:", "\nan object", "the class:"),
        ("é的 class:", "object", "é的 class:"),
        ("the class</s>", "object", "the class</s>"),
        # The token that has both the prompt's end and the completion's start is predicted.
        ("an object ", "the class", "an object"),
        ("an object th", "e class", "an object"),
    ],
)
def test_the_labels_start_at_the_completions_first_token(
    tmp_path, kind, prompt, completion, before
):
    tokenizer = trained(kind)
    [(ids, count)] = documents(tmp_path, tokenizer, {"prompt": prompt, "completion": completion})
    assert ids == tokenizer.encode(prompt + completion).ids
    assert ids[:count] == tokenizer.encode(before).ids[:-1]


@pytest.mark.usefixtures("small_windows")
def test_a_prompt_may_be_long_or_empty_or_all_there_is(tmp_path):
    tokenizer, prompt = trained("prepend"), f"{PROSE}."
    pairs = ((prompt, f" {PROSE}"), ("", "the class"), ("the class", ""))
    records = ({"prompt": a, "completion": b} for a, b in pairs)
    long, empty, alone = documents(tmp_path, tokenizer, *records)
    assert long == (tokenizer.encode(f"{prompt} {PROSE}").ids, len(tokenizer.encode(prompt)) - 1)
    assert (empty[1], alone[1]) == (0, len(alone[0]))


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, "prose") for kind in KINDS),
        *(("prepend", name) for name in ("no spaces", "chinese", "one letter")),
        ("digit_groups", "digits"),
    ],
)
def test_the_tokenizer_is_never_given_more_than_the_largest_window(monkeypatch, kind, name):
    monkeypatch.setattr(windows, "LARGEST_WINDOW", 2000)
    parts = [ids for ids, _ in windows.encode_in_windows(trained(kind), TEXTS[name])]
    assert len(parts) > len(TEXTS[name]) / 2100
    assert np.concatenate(parts).tolist() == trained(kind).encode(TEXTS[name]).ids


@pytest.mark.usefixtures("small_windows")
def test_a_run_that_no_window_holds_is_refused(monkeypatch):
    monkeypatch.setattr(windows, "LARGEST_WINDOW", 2000)
    with pytest.raises(CannotJudge, match=r"2,000 characters in a row.*'aaaa"):
        list(windows.encode_in_windows(trained("word_piece"), TEXTS["one letter"]))


@pytest.mark.usefixtures("small_windows")
def test_only_a_word_that_the_vocabulary_lacks_is_refused(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"one": 0, "three": 1}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    assert documents(tmp_path, tokenizer, {"text": "one  three " * 999}) == [([0, 1] * 999, 0)]
    with pytest.raises(CannotJudge, match="cannot encode the text"):
        documents(tmp_path, tokenizer, {"text": "one two"})


def test_merges_are_not_dropped_at_random(tmp_path):
    tokenizer = Tokenizer.from_str(trained("prepend").to_str())
    tokenizer.model.dropout = 0.5
    [(ids, _)] = documents(tmp_path, tokenizer, {"text": PROSE})
    assert ids == trained("prepend").encode(PROSE).ids


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        *("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"),
        *("google-bert/bert-base-uncased", "FacebookAI/roberta-base"),
    ],
)
def test_published_tokenizers_give_the_ids_of_the_whole(tmp_path, model):
    tokenizer = Tokenizer.from_file(str(hub.download(model, [text.TOKENIZER])))
    tokenizer.no_truncation()
    texts = [x * (200_000 // len(x)) for x in TEXTS.values()]
    found = documents(tmp_path, tokenizer, *({"text": x} for x in texts))
    for name, whole, document in zip(TEXTS, texts, found, strict=True):
        assert document == (tokenizer.encode(whole).ids, 0), name
