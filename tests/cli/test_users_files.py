"""No output replaces a file that we did not write, or that was changed since."""

import json
import os
import re

import numpy as np
import pytest

from conformance._io.ownership import RECORD, NotOurs
from conformance._io.protected import owning_graphs
from conformance._io.reproducers.folder import Reproducer
from conformance._io.results.result import Result
from conformance._io.targets import find_target
from conformance._report.files import Outputs
from data_files import put
from support import CLONE, MLP, conformance, contents

RELEASED = CLONE / "tests" / "compatibility" / "released"
RUN = "run mlp.toml --target reference --out o"
COMPARE = "compare a.log a.log"
OUTPUTS = [
    ("export gpt2 --out o", "o/model.safetensors o/config.json o/batches.safetensors"),
    ("export mlp.toml --out new/../o", "o/weights.safetensors o/recipe.toml"),
    (f"{COMPARE} --out o", "o/check_report.txt o/loss.csv"),
    (f"{COMPARE} --html r.html --markdown r.md --junit r.xml", "r.html r.md r.xml"),
    (f"{RUN} --trace t", "t o/reference/run.json o/reference/log.jsonl o/reference/tensors.npz"),
]


@pytest.fixture(autouse=True)
def _inputs(tmp_path):
    put(tmp_path / "mlp.toml", MLP)
    put(tmp_path / "a.log", "2.312\n1.876\n")


def assert_refused(command, tmp_path, words, name, why):
    before = contents(tmp_path)
    status, said = command(*words.split())
    assert status == 2
    assert re.search(f"would replace .*{name}, which .*{why}", said), said
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("words", "names"), OUTPUTS)
def test_only_our_own_untouched_files_are_replaced(tmp_path, command, words, names):
    for name in names.split():
        put(tmp_path / name, "mine")
        assert_refused(command, tmp_path, words, name, "did not write")
        (tmp_path / name).unlink()
    assert command(*words.split())[0] == 0
    for name in names.split():
        ours = (tmp_path / name).read_bytes()
        put(tmp_path / name, ours + b"mine\n")
        assert_refused(command, tmp_path, words, name, "has been changed")
        put(tmp_path / name, ours)
    put(tmp_path / "a.log", "2.312\n1.5\n")
    assert command(*words.split(), *([] if "compare" in words else ["--seed=5"]))[0] == 0


def test_an_edit_inside_a_report_is_seen(tmp_path, command):
    assert command(*f"{COMPARE} --markdown r.md".split())[0] == 0
    put(tmp_path / "r.md", (tmp_path / "r.md").read_text().replace("| target", "Mine.\n| target"))
    assert_refused(command, tmp_path, f"{COMPARE} --markdown r.md", "r.md", "has been changed")


@pytest.mark.parametrize(
    "words",
    [
        "diagnose mlp.toml --target reference --reproducer d",
        "diagnose mlp.toml --target reference --html d/case.json",
        "bench mlp.toml --target reference --junit d/case.json",
        "bench mlp.toml --target reference --trace d/case.json",
        "audit --markdown d/case.json a.log",
        "report in.html --html d/case.json",
    ],
)
def test_every_command_refuses_before_its_work(tmp_path, command, words):
    put(tmp_path / "d" / "case.json", "{}")
    Outputs(html=tmp_path / "in.html").write([Result("torch_dynamic", "smoke", "replay", "")], "")
    assert_refused(command, tmp_path, words, "case.json", "did not write")


@pytest.mark.parametrize("flag", ["--report", "--markdown", "--junitxml"])
def test_the_suite_refuses_too(tmp_path, flag):
    done = conformance("test", "--collect-only", f"{flag}=a.log", cwd=tmp_path)
    assert done.returncode == 2
    assert re.search(f"{flag} would replace .*a.log", done.stderr)
    assert (tmp_path / "a.log").read_text() == "2.312\n1.876\n"


def test_an_empty_file_is_filled_and_a_pipe_is_kept(tmp_path, command):
    put(tmp_path / "empty", "")
    assert command(*f"{COMPARE} --html empty".split())[0] == 0
    os.mkfifo(tmp_path / "pipe")
    assert_refused(command, tmp_path, f"{COMPARE} --html pipe", "pipe", "not a regular file")


def test_files_without_a_seal_or_a_record_are_known_by_their_start(tmp_path, command):
    for name in ("reports/fault.html", "reports/fault.xml", "reports/suite.xml", "trace.json"):
        put(tmp_path / name, (RELEASED / name).read_bytes())
    for name in ("run.json", "log.jsonl", "tensors.npz"):
        put(tmp_path / "o/reference" / name, (RELEASED / "run/reference" / name).read_bytes())
    for words in (
        f"{COMPARE} --html reports/fault.html --junit reports/fault.xml --out c",
        f"{COMPARE} --junit reports/suite.xml",
        f"{RUN} --trace trace.json",
        "export mlp.toml --out e",
    ):
        assert command(*words.split())[0] == 0
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    put(tmp_path / "a.log", "2.312\n1.5\n")
    for folder, words in (("c", f"{COMPARE} --out c"), ("e", "export mlp.toml --out e")):
        (tmp_path / folder / RECORD).unlink()
        assert command(*words.split())[0] == 0


def test_overwrite_replaces_a_runs_files(tmp_path, command):
    put(tmp_path / "o" / "reference" / "log.jsonl", "mine")
    assert command(*RUN.split(), "--overwrite")[0] == 0


@pytest.mark.parametrize("name", ["run.json", "log.jsonl", "tensors.npz"])
def test_resuming_keeps_an_edited_file(tmp_path, command, name):
    assert command(*f"{RUN} --checkpoint-every 1 --steps 1".split())[0] == 0
    ours = (path := tmp_path / "o" / "reference" / name).read_bytes()
    put(path, ours + b"mine\n")
    assert_refused(command, tmp_path, f"{RUN} --resume", name, "has been changed")
    put(path, ours)
    assert command(*f"{RUN} --resume".split())[0] == 0


def test_an_edited_reproducer_is_kept(tmp_path):
    def write(size):
        case = Reproducer("title", {"operator": "relu"}, {"x": np.ones(size)}, {})
        return case.write(find_target("torch_dynamic").adapter, tmp_path / "case")

    write(1)
    (tmp_path / "case" / RECORD).unlink()
    script = write(2)
    put(script, script.read_text() + "print('mine')\n")
    before = contents(tmp_path)
    with pytest.raises(NotOurs, match=r"reproduce\.py, which has been changed"):
        write(3)
    assert contents(tmp_path) == before


def test_an_edited_graph_is_kept(tmp_path):
    graph = tmp_path / "paddle_static" / "smoke-float32" / "main.txt"
    for text in ("first", "second"):
        with owning_graphs(str(tmp_path)):
            put(graph, text)
    put(graph, "mine")
    with pytest.raises(NotOurs, match="has been changed"), owning_graphs(str(tmp_path)):
        put(graph, "third")
    assert graph.read_text() == "mine"
