"""Pairing layers, and telling rounding from a kink, without any framework."""

import numpy as np
import pytest

from conformance._core.errors import CannotJudge
from conformance._port.checks.cuts import facing_points
from conformance._port.checks.declared import declared_findings, unmatched_weights
from conformance._port.checks.matching import pair
from conformance._port.files.survey import LayerCall, ModuleInfo, Survey, TensorInfo
from conformance._port.measure import split_moves


def model(*layers, shape=(2, 4, 5, 5), **settings):
    """Each is "name:Kind", or "name:width" for one with a weight."""
    calls, modules, tensors = [], {"": ModuleInfo("Net", {})}, {}
    for name, _, kind in (x.partition(":") for x in layers):
        calls.append(LayerCall(name, [list(shape)], [list(shape)]))
        modules[name.partition(".")[0]] = ModuleInfo("Block", {})
        modules[name] = ModuleInfo("Conv" if kind.isdecimal() else kind, settings)
        if kind.isdecimal():
            tensors[f"{name}.weight"] = TensorInfo([int(kind), 4], "trained", True)
    return Survey(calls, [[2, 3]], modules, tensors, [], [])


def pairs(mine, theirs, **names):
    found = pair(model(*mine.split()), model(*theirs.split()), names)
    return " ".join(f"{x.mine.layer}={x.theirs.layer}" for x in found.calls)


@pytest.mark.parametrize(
    ("mine", "theirs", "names", "wanted"),
    [
        ("q:4 k:4", "k:4 q:4", {}, "q=q k=k"),
        ("a:4 b:8", "x:4 y:8", {}, "a=x b=y"),
        ("a:4 b:8", "y:8 x:4", {}, "a=x b=y"),
        ("0:4 1:4 2:4", "0:Flatten 1:4 2:4 3:4", {}, "0=1 1=2 2=3"),
        ("a:4 b:4", "x:4 y:4", {"a": "y"}, "a=y b=x"),
        ("m.a:4 m.b:4", "n.b:4 n.a:4", {"m": "n"}, "m.a=n.a m.b=n.b"),
        ("a:4 r:ReLU b:4 r:ReLU", "a:4 s:ReLU b:4 t:ReLU", {}, "a=a r=s b=b r=t"),
        ("a:4 r:ReLU b:4 r:ReLU", "a:4 b:4 r:ReLU", {}, "a=a b=b r=r"),
        ("a:4 r:ReLU b:4", "a:4 s:GELU b:4", {}, "a=a r=s b=b"),
        ("a:4 r:ReLU", "a:4 r:ReLU", {"r": ""}, "a=a"),
    ],
)
def test_layers_are_paired(mine, theirs, names, wanted):
    assert pairs(mine, theirs, **names) == wanted


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"firts": "x"}, "your model has no `firts`. Did you mean `first`"),
        ({"first": "z"}, "the trusted model has no `z`"),
        ({"first": "x", "b": "x"}, "several layers with `x`"),
    ],
)
def test_a_mistake_in_the_map_is_named(names, message):
    with pytest.raises(CannotJudge, match=message):
        pairs("first:4 b:4", "x:4 y:4", **names)


def test_a_weight_without_a_pair_is_listed():
    assert unmatched_weights(pair(model("a:4"), model("a:4", "b:8"), {})) == [
        "the trusted b.weight [8, 4]"
    ]


@pytest.mark.parametrize(("eps", "causes"), [(float(np.float32(1e-5)), 0), (1e-6, 1)])
def test_a_setting_counts_unless_it_is_only_rounded(eps, causes):
    pairing = pair(model("a:4", eps=eps), model("a:4", eps=1e-5), {})
    assert len(list(declared_findings(pairing))) == causes


def test_channels_last_crosses_both_ways():
    cut = facing_points(
        pair(model("a:4", shape=(2, 5, 6, 4)), model("a:4", shape=(2, 4, 5, 6)), {})
    )[0]
    x = np.arange(240).reshape(2, 4, 5, 6)
    assert cut.to_mine(x)[1, 2, 3, 0] == x[1, 0, 2, 3]
    assert np.array_equal(cut.to_theirs(cut.to_mine(x)), x)


def test_a_kink_widens_only_its_own_element():
    slope, jumps = split_moves(np.array([1e-5, -2e-5, 0.5]), np.array([-1e-5, 2e-5, -1e-5]))
    assert (slope, jumps.tolist()) == (2e-5, [0, 0, 0.5])
