"""Judging dropout by its layers' attributes, where an adapter cannot choose random numbers."""

from conformance._port.checks.declared_drops import judge_declared_drops
from conformance._port.checks.matching import pair
from conformance._port.files.survey import LayerCall, ModuleInfo, Survey


def model(kind="Dropout", rate=0.1):
    modules = {"": ModuleInfo("Net", {}), "drop": ModuleInfo(kind, {"p": rate})}
    return Survey([LayerCall("drop", [[4, 8]], [[4, 8]])], [[4, 8]], modules, {}, ["drop"], [])


def judged(mine, theirs, cut=True):
    points = list(theirs.points) if cut else []
    result = judge_declared_drops(pair(mine, theirs, {}), None, points, "not measured")
    return [x.cause for x in result.findings], result.doubts


def test_plain_layers_are_judged_by_their_rates():
    assert judged(model(), model()) == ([], [])
    assert judged(model(rate=0.2), model()) == (["its p is 0.2; its pair's is 0.1"], [])


def test_an_equal_attribute_passes_no_other_layer():
    assert judged(model("Dropout2d"), model()) == (
        [],
        ["the rate of your drop is unknown: not measured"],
    )
    assert (
        "the trusted drop drops is unknown" in judged(model("DropPath"), model("DropPath"))[1][-1]
    )


def test_a_layer_whose_place_was_not_replayed_is_not_passed():
    assert "the trusted drop drops is unknown" in judged(model(), model(), cut=False)[1][-1]
