"""Every name, flag and marker that the release's manual shows is still there."""

import os
import subprocess
import sys
import zipfile
from xml.etree import ElementTree

import pytest
from holding import assert_kept, departures, read
from recording import RELEASED, describe_api, parse_flags, parse_markers, parse_suite_flags

import conformance as package
from support import conformance

SURFACE = read(RELEASED / "surface.json")


def assert_callable_as_before(old, new):
    def positional(parameters):
        return [x for x in parameters if x["kind"] != "KEYWORD_ONLY"]

    names = [x["name"] for x in old]
    assert [x for x in new if x["name"] in names] == old
    assert positional(new)[: len(positional(old))] == positional(old)
    assert [x for x in new if x["name"] not in names and "default" not in x] == []


def assert_flags_kept(old, new):
    assert sorted(old.keys() - new.keys()) == []
    for flag, takes in old.items():
        assert bool(new[flag]) == bool(takes), flag
        if isinstance(takes, list) and isinstance(new[flag], list):
            assert set(takes) <= set(new[flag]), flag


@pytest.mark.parametrize("name", SURFACE["api"])
def test_a_public_name_takes_what_it_took(name):
    old, new = SURFACE["api"][name], describe_api(package)[name]
    assert new.keys() >= old.keys()
    for key in old.keys() & {"values", "bases", "properties"}:
        assert set(old[key]) <= set(new[key])
    for key in old.keys() & {"parameters", "fields"}:
        assert_callable_as_before(old[key], new[key])
    for method, parameters in old.get("methods", {}).items():
        assert_callable_as_before(parameters, new["methods"][method])
    if "tuple" in old.get("bases", ()):
        assert new["fields"] == old["fields"], "adapters unpack it"
    # Adapters only call an `Auditor`.
    if "Protocol" in old.get("bases", ()) and name != "Auditor":
        assert new["methods"] == old["methods"], "adapters implement it"


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_keeps_its_flags(command):
    today = parse_flags(conformance(command, "--help").stdout)
    assert_flags_kept(SURFACE["commands"][command], today)


def test_the_suite_keeps_its_options():
    today = parse_suite_flags(conformance("test", "--help").stdout)
    assert_flags_kept(SURFACE["suite_flags"], today)


def test_the_suite_keeps_its_markers():
    assert set(SURFACE["markers"]) <= set(parse_markers(conformance("test", "--markers").stdout))


@pytest.mark.slow
def test_the_released_example_adapter_conforms_unmodified(tmp_path):
    with zipfile.ZipFile(RELEASED / "adapter.zip") as file:
        file.extractall(tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path / "source"], check=True)
    path = os.pathsep.join(filter(None, (str(tmp_path / "site"), os.environ.get("PYTHONPATH"))))
    flags = ("-m", "autograd", "-k", "smoke", "--junitxml", "suite.xml")
    result = conformance("test", *flags, cwd=tmp_path, PYTHONPATH=path)
    assert result.returncode == 0, result.stdout
    cases = ElementTree.parse(tmp_path / "suite.xml").iter("testcase")
    passed = {x.get("name") for x in cases if x.find("skipped") is None}
    checks = ("meaning", "precision", "replay")
    assert passed >= {f"test_{x}[autograd_dynamic-smoke]" for x in checks}


def test_additions_pass_and_every_other_change_is_a_departure():
    old = {"steps": 3, "loss": 1.5, "verdicts": [{"check": "replay"}], "findings": []}
    more = {"loss": 2.5, "coverage": {}, "verdicts": [{"check": "replay", "doubt": ""}, {}]}
    assert_kept(old, old | more, {"loss"})
    changes = {"steps": 4}, {"steps": 3.0}, {"loss": "1.5"}, {"findings": [{}]}
    for change in (*changes, {"verdicts": []}, {"verdicts": [{}]}):
        assert len(list(departures(old, old | change, {"loss"}))) == 1, change
