"""Order, batches and augmentation on a data set, and the recipes that ask for them."""

import tracemalloc

import numpy as np
import pytest

import data_files as files
from conformance._core.errors import CannotJudge
from conformance._io.inputs import (
    golden_part,
    inputs_digest,
    make_inputs,
    open_feed,
    scheduled_rates,
)
from conformance._io.inputs.order import shuffled
from conformance._io.recipes import FOR_DATA, load_recipe
from conformance._io.recipes.length import in_steps
from data_files import PIXELS, encoded, put

PLAIN = "epochs = 2\n[data]\nbatch_size = 4\nimage_size = 32\nmean = [0, 0, 0]\nstd = [1, 1, 1]\n"
PLAIN += "[optimizer]\nlearning_rate = 0.1\n"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(files.cifar_binary(tmp_path_factory.mktemp("data")))


def plain(tmp_path, data, text=PLAIN, **flags):
    return load_recipe(str(put(tmp_path / "plain.toml", text)), {"data": str(data), **flags})


def numbers(batch, split="train"):
    """Which of the images these are."""
    known = [x.tobytes() for x in PIXELS[split]]
    pixels = np.rint(batch.images * 255).astype(np.uint8).transpose(0, 2, 3, 1)
    found = [known.index(x.tobytes()) for x in pixels]
    assert batch.labels.tolist() == [files.LABELS[split][x] for x in found]
    return found


@pytest.mark.parametrize("count", [1, 2, 16, 17, 1000])
def test_a_shuffle_is_a_permutation(count):
    assert sorted(shuffled(x, count, "key") for x in range(count)) == list(range(count))


def test_a_shuffle_is_even_and_never_changes():
    firsts = np.bincount([shuffled(0, 10, str(key)) for key in range(2000)])
    assert 150 < firsts.min() <= firsts.max() < 250
    assert [shuffled(x, 50_000, "0 train") for x in range(3)] == [2898, 48477, 36940]


def test_each_epoch_has_every_image_once_in_a_new_order(tmp_path, data):
    with open_feed(plain(tmp_path, data, eval_batch_size=2)) as feed:
        batches = [numbers(batch) for batch in feed.training(0, 6)]
        held_out = [numbers(batch, "eval") for batch in feed.validation()]
    first, second = (np.concatenate(x).tolist() for x in (batches[:3], batches[3:]))
    assert [len(x) for x in batches] == [4, 4, 2] * 2
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert [len(x) for x in held_out] == [2, 1]
    assert sorted(np.concatenate(held_out)) == [0, 1, 2]


def test_a_lone_image_of_32_px_joins_the_batch_before_it(tmp_path, data):
    for size, expected in ((32, [3, 3, 4]), (33, [3, 3, 3, 1])):
        with open_feed(plain(tmp_path, data, batch_size=3, image_size=size)) as feed:
            assert [len(x.labels) for x in feed.training(0, feed.steps_per_epoch)] == expected
            assert ("joins the batch" in feed.notes[-1]) == (size == 32)


def test_a_limit_takes_the_same_sample_in_each_epoch(tmp_path, data):
    with open_feed(plain(tmp_path, data, limit=4, eval_limit=1)) as feed:
        first, second = map(numbers, feed.training(0, 2))
        assert "4 of 10 training images, 1 of 3 for eval" in feed.notes[0]
    assert sorted(first) == sorted(second) != [0, 1, 2, 3]


def test_without_a_validation_set_it_says_what_it_evaluates(tmp_path):
    with open_feed(plain(tmp_path, files.class_folders(tmp_path / "x") / "train")) as feed:
        assert "no validation set" in feed.notes[0]
        assert sorted(x for batch in feed.validation() for x in numbers(batch)) == list(range(10))


@pytest.mark.parametrize("name", FOR_DATA)
def test_a_batch_depends_on_the_seed_and_the_step_alone(tmp_path, data, name):
    def images(path, start, **flags):
        recipe = load_recipe(name, {"data": str(path), "batch_size": 10, **flags})
        with open_feed(recipe) as feed:
            return [x.images for x in feed.training(start, 2)]

    first, second = images(data, 0)
    assert np.array_equal(images(files.ofrecord(tmp_path), 1), [second])
    assert not np.array_equal(images(data, 1, seed=1), [second])
    assert {x.tobytes() for x in first} != {x.tobytes() for x in second}, "not augmented"


def test_the_mean_image_is_channels_first(tmp_path):
    random = np.random.RandomState(0)
    pixels, mean = random.randint(0, 256, (256, 256, 3), np.uint8), random.rand(3, 256, 256) * 255
    put(tmp_path / "x" / "a.png", encoded(pixels))
    put(tmp_path / "x" / "mean.bin", mean.astype("<f4").tobytes())
    recipe = load_recipe("imagenet", {"data": str(put(tmp_path / "x" / "train.txt", "a.png 5"))})
    with open_feed(recipe) as feed:
        [batch] = feed.training(0, 1)
    expected = (pixels.transpose(2, 0, 1) - mean)[:, 16:240, 16:240] / 255
    assert np.abs(batch.images[0] - expected).max() < 1e-6


def test_memory_does_not_grow_with_the_images(tmp_path):
    def peak(count):
        put(tmp_path / "train-images-idx3-ubyte", files.idx_bytes(np.zeros((count, 28, 28))))
        put(tmp_path / "train-labels-idx1-ubyte", files.idx_bytes(np.zeros(count)))
        recipe = plain(tmp_path, tmp_path)
        tracemalloc.start()
        with open_feed(recipe) as feed:
            feed.held_out()
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(1000) * 1.1 > peak(10_000)


def test_stored_inputs_keep_a_short_batch(tmp_path, data):
    recipe = golden_part(plain(tmp_path, data))[0]
    inputs = make_inputs(recipe)
    assert inputs.batches["sizes"].tolist() == [4, 4, 2] * 2
    with open_feed(recipe) as feed:
        assert inputs_digest(inputs.weights, feed, 6) == inputs.digest()


def test_a_golden_covers_the_first_steps_at_the_whole_runs_rates(tmp_path, data):
    recipe = plain(tmp_path, data, PLAIN + '[schedule]\nname = "cosine"\n', epochs=5)
    part, notes = golden_part(recipe)
    assert scheduled_rates(part) == scheduled_rates(in_steps(recipe, 3))[:10]
    assert "the first 10 of 15 steps" in notes[-1]
    assert golden_part(plain(tmp_path, data, steps=12))[0].steps == 12
    assert load_recipe(str(put(tmp_path / "again.toml", part.to_toml()))) == part


def test_paths_are_relative_to_the_recipe_and_no_part_of_its_digest(tmp_path, data):
    path = put(tmp_path / "in" / "plain.toml", PLAIN.replace("[data]", '[data]\npath = "../set"'))
    recipe = load_recipe(str(path))
    assert recipe.data.path == str(tmp_path / "set")
    assert recipe.digest == plain(tmp_path, data).digest


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        *((name, {}, "trains on your own data: .*--data") for name in FOR_DATA),
        ("smoke", {"epochs": 1}, "trains on your own data"),
        ("smoke", {"limit": 5}, "`data.limit` has no effect here"),
        ("smoke", {"new_head": True}, "--weights"),
        ("smoke", {"classes": 3}, "photographs need"),
        ("smoke", {"steps": 1001}, "over the limit of 1000"),
        ("cifar10", {"data": "x", "lr": -1.0}, "--lr -1.0: .*optimizer.learning_rate"),
        ("cifar10", {"data": "x", "batch_size": 1}, "a single value"),
    ],
)
def test_flags_that_cannot_work_are_refused(name, flags, message):
    with pytest.raises(CannotJudge, match=message):
        load_recipe(name, flags)


def test_an_epoch_ends_in_a_batch_that_splits_evenly(tmp_path, data):
    with open_feed(plain(tmp_path, data, ranks=2, limit=7, image_size=33)) as feed:
        assert [feed.size(step) for step in range(feed.steps_per_epoch)] == [4, 2]
        assert "each epoch leaves out 1" in feed.notes[-1]
    with open_feed(plain(tmp_path, data, ranks=2)) as feed:
        assert [feed.size(step) for step in range(feed.steps_per_epoch)] == [4, 6]
    with pytest.raises(CannotJudge, match="fewer images than the 2 parts"):
        golden_part(plain(tmp_path, data, ranks=2, limit=1))
