"""The search for the cause of a port's fault must not stumble over odd numbers."""

from types import SimpleNamespace

import numpy as np

from conformance._port.checks.explain import Explainer
from conformance._port.checks.losses import loss_cause
from conformance._port.checks.updates import _of_schedule
from conformance._spec.call import TensorCheck


def test_warm_ups_that_start_from_two_tiny_rates_agree():
    own, right = (SimpleNamespace(rates=np.linspace(x, 0.1, 9)[:, None]) for x in (2e-8, 1e-8))
    verdict = SimpleNamespace(notices=[])
    assert (list(_of_schedule(verdict, own, right, 3)), verdict.notices) == ([], [])


def test_a_loss_of_exactly_zero_gets_no_false_cause():
    logits, labels = np.zeros((5, 4)), np.array([1, 3, 2, 1, 2])
    check = TensorCheck("forward", "the loss", "value", np.zeros(()), np.log([4.0]), 1e-6)
    assert loss_cause(check, [logits], {"labels": labels}) == ""


def test_a_long_table_of_class_weights_is_no_rotary_base():
    tables = {"classes": np.r_[1, np.full(999, 0.4)], "frequencies": 1e4 ** -np.arange(0, 1, 0.25)}
    tensors = dict.fromkeys(tables, SimpleNamespace(treatment="buffer"))
    pairing = SimpleNamespace(theirs=SimpleNamespace(tensors=tensors))
    assert list(Explainer._bases(SimpleNamespace(_weights=tables, _pairing=pairing))) == [1e4]
