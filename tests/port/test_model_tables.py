"""Ports whose verdict hangs on a table, a gradient of zero, or which side is trusted."""

import numpy as np
import pytest

from conformance._port.checks.tables import Table
from ports import assert_sharp, diagnose, place
from support import TINY

SLOW = pytest.mark.slow
PORT = {"trusted": "tables_torch:Tables", "target": "paddle_dynamic"}
FAULTS = {
    "base": ("rates", "its base is 500000; its pair's is 10000"),
    "spread": ("spread", "it is in reverse order"),
    "mask": ("mask", "it is transposed"),
    "order": ("order", "16 of 16 elements"),
    "eps": ("norm", "its small_eps is 0.01; its pair's is 1e-6"),
    "renamed_eps": ("norm", "eps is 0.01; its pair's is 1e-6"),
    "tanh": ("act", "GELU is tanh's approximation, not exact"),
    "temperature": ("between norm and act", "the model's temperature is 0.25; its pair's is 0.5"),
}


@pytest.mark.parametrize(
    "name", [x if x == "base" else pytest.param(x, marks=SLOW) for x in FAULTS]
)
def test_a_fault_is_placed_and_explained(name):
    status, document = diagnose(f"tables_paddle:{name}", **PORT)
    assert (status, *place(document)) == (1, FAULTS[name][0], "forward")
    assert FAULTS[name][1] in (cause := document["findings"][0]["cause"])
    assert "PortedNorm" not in cause


@SLOW
def test_tables_that_are_saved_random_or_in_another_form_are_no_fault():
    status, document = diagnose("tables_paddle:right", **PORT)
    assert_sharp(status, document)
    for notice in ("checkpoint would: centre", "carries them: features", "results here: spread"):
        assert notice in str(document)


@SLOW
def test_a_golden_holds_the_tables(tmp_path):
    flags = ("--golden-dir", tmp_path)
    diagnose(
        "tables_paddle:order", PORT["trusted"], *flags, "--update-golden", target=PORT["target"]
    )
    status, document = diagnose("tables_paddle:order", None, *flags, target=PORT["target"])
    assert (status, *place(document)) == (1, "order", "forward")


def test_a_long_table_of_sines_may_round_but_not_have_another_base():
    def table(base, dtype):
        rates = dtype(base) ** -(np.arange(32, dtype=dtype) / 32)
        return np.sin(np.arange(8192, dtype=dtype)[:, None] * rates)

    trusted = table(1e4, np.float64)
    assert not Table("a", "a", table(1e4, np.float32), trusted).differs
    assert Table("a", "a", table(1.001e4, np.float32), trusted).differs


@pytest.mark.parametrize("name", ["key_bias", pytest.param("bias_before_norm", marks=SLOW)])
def test_a_gradient_that_is_truly_zero_conforms_even_under_adam(tmp_path, name):
    (recipe := tmp_path / "adam.toml").write_text(TINY.replace("momentum = 0.9", 'name = "adam"'))
    sides = (f"tables_torch:{name}",) * 2
    assert_sharp(*diagnose(*sides, "--image-size=40", recipe=recipe))


@SLOW
def test_a_gradient_that_should_be_zero_and_is_not_differs():
    status, document = diagnose("tables_torch:key_bias_with_gradient", "tables_torch:key_bias")
    assert (status, *place(document)) == (1, "1.bias", "backward")


@SLOW
def test_a_loss_beyond_paddles_floor_is_the_same_on_both_sides():
    assert_sharp(*diagnose("tables_torch:quiet", "tables_paddle:loud", against="paddle_dynamic"))
