import numpy as np
import pytest

from conformance import Batch
from conformance._io.inputs import make_inputs, make_setup
from conformance._io.recipes import load_recipe
from conformance._spec.conventions import BIASED_RUNNING_VARIANCE
from conformance._spec.models.resnet50 import RESNET50
from conformance._spec.operators.accuracy import accuracy_range
from conformance._spec.operators.batch_norm import BatchNorm
from conformance._spec.optimizers.equations import SGD
from conformance._spec.reference.trainer import build
from conformance._training.measure import relevant_conventions
from operator_cases import CASES, draw
from support import SMOKE


@pytest.mark.parametrize("name", CASES)
def test_backward_matches_finite_differences(name):
    operator, *arguments = CASES[name]
    dy = draw(*np.shape(operator.forward(*arguments)), seed=7)
    for index, gradient in enumerate(operator.backward(dy, *arguments)):
        direction = draw(*arguments[index].shape, seed=8)
        ahead, behind = (
            operator.forward(*arguments[:index], arguments[index] + step, *arguments[index + 1 :])
            for step in (1e-6 * direction, -1e-6 * direction)
        )
        slope = np.sum((ahead - behind) * dy) / 2e-6
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6)


def test_the_whole_network_matches_finite_differences():
    inputs = make_inputs(SMOKE)
    trainer = build(make_setup(SMOKE, mode="", dtype="float64", device="cpu", threads=1))
    batch = Batch(inputs.batches["images"][0].astype(float), inputs.batches["labels"][0])
    direction = {name: draw(*inputs.weights[name].shape) for name in RESNET50.parameters[::8]}
    losses = []
    for step in (1e-10, -1e-10):
        trainer.load(inputs.weights, {})
        trainer.load({k: inputs.weights[k] + step * x for k, x in direction.items()}, {})
        losses.append(trainer.train_step(batch))
    slope = sum(np.sum(trainer.read(name, "gradient") * x) for name, x in direction.items())
    assert (losses[0] - losses[1]) / 2e-10 == pytest.approx(slope, rel=1e-4)


def test_the_network_is_resnet50():
    shapes = RESNET50.shapes(1000, 1)
    assert sum(np.prod(shapes[name]) for name in RESNET50.parameters) == 25_557_032
    assert (len(RESNET50.parameters), len(RESNET50.buffers)) == (161, 106)


@pytest.mark.parametrize(("biased", "variance"), [(False, 2.2), (True, 2.0916667)])
def test_running_statistics(biased, variance):
    x = np.arange(12.0).reshape(2, 1, 2, 3)
    tracked = BatchNorm(1e-5, 0.1, conventions=(BIASED_RUNNING_VARIANCE,) * biased).track(
        x, np.zeros(1), np.ones(1)
    )
    assert np.ravel(tracked) == pytest.approx([0.55, variance])


def test_sgd():
    assert SGD(0.5, 0.25, 0.125).step(0, 2.0, 3.0, 1.0) == (0.25, 3.5)


def test_tied_logits_allow_either_accuracy():
    logits = np.array([[1.0, 1.0, 0.0], [0.0, 1.0, 2.0]])
    assert accuracy_range(logits, np.array([0, 2]), 1) == (0.5, 1.0)


def test_a_float32_reciprocal_matters_only_where_it_is_inexact():
    assert relevant_conventions(load_recipe("standard")) == ("biased_running_variance",)
    assert relevant_conventions(load_recipe("classic"))[1:] == ("float32_pool_gradient",)
