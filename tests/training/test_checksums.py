"""Checksums pass right products, and none that the elementwise tolerance would clearly fail."""

import numpy as np
import pytest

from conformance._judge.rounding import resolution_of
from conformance._spec.call import TensorCheck
from conformance._spec.operators.conv2d import Conv
from conformance._spec.operators.linear import AddMM, Linear
from conformance._spec.precision import PRECISIONS
from conformance._training.worker.replay.checksums import Checksums

FLOAT32, PLACE = PRECISIONS["float32"], ("backward", "layer", "result")
LAYERS = {
    "3 by 3": (Conv(1, 1), (2, 70, 9, 9), (52, 70, 3, 3)),
    "strided": (Conv(2, 0), (4, 128, 15, 15), (144, 128, 1, 1)),
    "linear": (Linear(), (3, 50, 200), (150, 200)),
    "transposed": (AddMM(), (3, 50, 200), (200, 150)),
}
RESULTS = "y", "dx", "dweight"


class Product:
    def __init__(self, layer, result):
        operator, *shapes = LAYERS[layer]
        self.random, self.result = np.random.default_rng(0), result
        x, weight = (self.random.standard_normal(x, np.float32) for x in shapes)
        bias = self.random.standard_normal(weight.shape[operator.weight_axes[0]], np.float32)
        own = np.maximum(x, 0), weight, bias
        dy = self.random.standard_normal(operator.forward(*own).shape, np.float32)
        wide, index = [x.astype(np.float64) for x in (dy, *own)], RESULTS.index(result)
        self.found = (operator.forward(*own), *operator.backward(dy, *own))[index]
        self.expected = (operator.forward(*wide[1:]), *operator.backward(*wide))[index]
        bounds = operator.forward_bound(FLOAT32, *own), *operator.backward_bound(FLOAT32, dy, *own)
        self.allowed, self.axis = bounds[index], 0 if index == 2 else operator.output_axis
        tensors = dict(zip(("dy", "x", "weight", "bias"), (dy, *own), strict=True))
        self.sums, self.dbias = Checksums(operator, FLOAT32, tensors), operator.backward(*wide)[2]

    def passing(self, found):
        with np.errstate(all="ignore"):
            return self.sums.passing(self.result, found, PLACE)


@pytest.fixture(params=[(x, y) for x in LAYERS for y in RESULTS], ids="-".join, scope="module")
def product(request):
    return Product(*request.param)


def test_a_right_result_passes_and_claims_no_finer_resolution_than_it_has(product):
    resolution = resolution_of(product.passing(product.found), "float32")
    scaled = product.found * (1 + 1.1 * resolution)
    assert TensorCheck(*PLACE, scaled, product.expected, product.allowed).excess() > 1
    assert not product.passing(scaled)


def test_one_element_beyond_its_own_tolerance_is_not_passed(product):
    for index in (0, -1, *product.random.integers(product.found.size, size=12)):
        wrong = product.found.copy()
        wrong.flat[index] += 1.5 * product.allowed.flat[index]
        assert not product.passing(wrong), index


def test_errors_that_a_plain_sum_would_hide_are_not_passed(product):
    count = product.found.shape[product.axis]
    for distance in (1, count // 16, 2 * (count // 16)):
        order = np.arange(count)
        order[[40, 40 + distance]] = 40 + distance, 40
        assert not product.passing(product.found.take(order, product.axis))
    for value in (np.nan, np.inf):
        wrong = product.found.copy()
        wrong.flat[-1] = value
        assert not product.passing(wrong)
    assert not product.passing(product.found[:-1])


def test_a_wrong_gradient_of_the_bias_is_not_passed():
    product = Product("linear", "dweight")
    right = product.dbias.astype(np.float32)
    assert product.sums.of_bias(right, PLACE)
    assert not product.sums.of_bias(right * 1.001, PLACE)


def test_they_do_not_apply_to_groups():
    tensors = {"x": np.ones((1, 64, 4, 4)), "weight": np.ones((64, 32, 3, 3))}
    assert not Checksums(Conv(groups=2), FLOAT32, tensors).apply


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_model_whose_last_layer_is_large_is_replayed(tmp_path, command, model):
    recipe = f"""
        steps = 1
        model = {{name = "{model}", blocks = 1, width = 128, vocabulary = 1024}}
        data = {{batch_size = 4, sequence_length = 24}}
        optimizer = {{learning_rate = 0.01}}
        """
    (tmp_path / "wide.toml").write_text(recipe)
    status, said = command("diagnose", "wide.toml", "--target=reference", "--dtype=float32")
    assert (status, "conforms" in said) == (0, True), said
