"""Slips of the hand: an output that is an input, an empty argument, a huge number, an odd name."""

import os
import re
import shutil
from xml.etree import ElementTree

import click
import pytest

import data_files as files
from conformance._cli import cli
from conformance._core.errors import CannotJudge
from conformance._io.results.result import Result, overall_status
from conformance._report.collect import collect
from conformance._report.files import Outputs
from data_files import put
from support import TINY, conformance, contents

RUN = "run smoke --target reference"
DIAGNOSE = "diagnose smoke --target reference"
GRAPH = "graphs/paddle_static/smoke-float32/main.txt"


def result(status="ok", target="torch_dynamic"):
    return Result(target, "smoke", "replay", "float32", status, "text")


@pytest.fixture
def inputs(tmp_path, golden_dir):
    for name in ("l/loss.csv", "l/mine.csv", "l/training_top1.csv"):
        put(tmp_path / name, "step,loss\n0,2.5\n1,1.5\n")
    for name in ("e/weights.safetensors", "ev/reference/checkpoint.safetensors", "r/case.json"):
        put(tmp_path / name, "refused before it is read")
    for name in ("e/recipe.toml", "own.toml", GRAPH, "reproducers/torch_dynamic-relu-1/case.json"):
        put(tmp_path / name, TINY)
    for name in ("model.py", "before.json", "events/events.out.tfevents.1", "flow/w/out"):
        put(tmp_path / name, "x")
    put(tmp_path / "named.toml", f'{TINY}[init]\nweights = "e/weights.safetensors"')
    golden_dir.rename(tmp_path / "goldens")
    for name in ("model.json", "tensors-0.safetensors"):
        put(tmp_path / "goldens" / "smoke" / "port" / name, "x")
    files.lists(tmp_path / "list")
    files.cifar_binary(tmp_path / "cifar")
    shutil.make_archive(tmp_path / "cifar", "zip", tmp_path / "cifar")
    (tmp_path / "soft").symlink_to("own.toml")
    (tmp_path / "linked").symlink_to("l")
    os.link(tmp_path / "own.toml", tmp_path / "hard")
    os.link(next((tmp_path / "list").rglob("*.JPEG")), tmp_path / "image")
    Outputs(html=tmp_path / "in" / "a.html").write([result("differs")], "pytest")
    Outputs(junit=tmp_path / "in" / "b.xml").write([result(target="paddle_static")], "pytest")
    return contents(tmp_path)


@pytest.mark.parametrize(
    "words",
    [
        "compare l/loss.csv l/mine.csv --out l",
        "compare l/mine.csv l/training_top1.csv --out linked",
        "compare l/loss.csv l/mine.csv --out new/../l",
        "compare l/loss.csv l/mine.csv --junit linked/mine.csv",
        "compare events l/mine.csv --html events/events.out.tfevents.1",
        "compare l/loss.csv l/mine.csv --recipe own.toml --html hard",
        "export smoke --weights e/weights.safetensors --new-head --out e",
        "export named.toml --out e",
        "export e/recipe.toml --seed 5 --out e",
        f"{RUN} --eval-only --weights ev/reference --out ev",
        f"{RUN} --eval-only --weights ev/reference --out ev --overwrite",
        f"{RUN} --resume-from ev/reference --out x --trace ev/reference/checkpoint.safetensors",
        "run own.toml --target reference --out x --trace soft",
        "run soft --target reference --out x --trace hard",
        f"{RUN} --data list --out x --trace list/val.txt",
        f"{RUN} --data list/train.txt --out x --trace image",
        f"{RUN} --data cifar --out x --trace cifar/cifar-10-batches-bin/test_batch.bin",
        f"{DIAGNOSE} --data cifar.zip --html cifar.zip",
        f"{DIAGNOSE} --weights flow --markdown flow/w/out",
        f"{DIAGNOSE} --weights r/case.json --reproducer r",
        f"{DIAGNOSE} --golden-dir goldens --junit goldens/smoke/reference.json",
        f"{DIAGNOSE} --golden-dir goldens --html goldens/smoke/port/tensors-0.safetensors",
        f"{DIAGNOSE} --model model.py:make --html model.py",
        f"{DIAGNOSE} --option onnx.model={GRAPH} --dump-graph graphs",
        "bench --baseline before.json --html before.json",
        "bench own.toml --target reference --trace own.toml",
        "report in/a.html --html in/a.html",
        "report in --html in/a.html",
        "report in --junit in/b.xml",
    ],
)
def test_no_command_replaces_an_input(tmp_path, inputs, command, words):
    status, said = command(*words.split())
    assert status == 2
    assert re.search(r"is an input, and (--[\w-]+) would replace it.* Choose another \1", said), (
        said
    )
    assert "--overwrite" not in said
    assert contents(tmp_path) == inputs


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--recipe own.toml --junitxml hard", "is an input, and --junitxml"),
        ("--data list --golden-dir goldens --report list/train.txt", "is an input, and --report"),
        ("--golden-dir goldens --markdown goldens/smoke/reference.json", "is an input"),
        ("--weights reproducers/torch_dynamic-relu-1/case.json", "and --reproducers"),
        ("--data=", "--data is empty"),
        ("--junitxml=", "--junitxml is empty"),
        (f"--threads {10**30}", "--threads 1000.* is out of range"),
        ("--recipe \x1b[2J", r"`\\x1b\[2J` is neither"),
    ],
)
def test_the_suite_refuses_slips_too(tmp_path, inputs, words, message):
    done = conformance("test", "--collect-only", *words.split(), cwd=tmp_path)
    assert done.returncode == 2
    assert re.search(message, done.stderr), done.stderr
    assert contents(tmp_path) == inputs


def test_two_outputs_cannot_be_one_file(command):
    for words in (f"{DIAGNOSE} --html x --junit x", f"{RUN} --out x --trace x/reference/log.jsonl"):
        status, said = command(*words.split())
        assert (status, "would both write" in said) == (2, True)


def test_outputs_may_lie_beside_inputs_and_be_written_again(tmp_path, inputs, command):
    put(tmp_path / "m" / "a.csv", inputs[tmp_path / "l" / "loss.csv"])
    for words, status in (
        ("compare m/a.csv l/mine.csv --out m --html m/x.html", 0),
        ("report in --html in/all.html --junit in/all.xml --markdown in/all.md", 1),
    ):
        assert [command(*words.split())[0] for _ in range(2)] == [status] * 2
    (tmp_path / "in" / "a.html").unlink()
    assert command("report", "in", "--html", "in/all.html", "--junit", "in/all.xml")[0] == 0


def parameters(kinds=click.ParamType):
    """Each command's options that take a value of these types."""
    for name, own in cli.commands.items():
        options = (x for x in own.params if isinstance(x, click.Option) and not x.is_flag)
        yield from ((name, x.opts[0]) for x in options if isinstance(x.type, kinds))


def test_every_empty_argument_is_refused(command):
    for name, flag in parameters():
        second = ["1..2"] if flag == "--releases" else []
        for words in ([flag, ""], [f"{flag}= "]):
            status, said = command(name, *words, *second)
            assert (status, f"{flag} is empty" in said) == (2, True), said
    for words in (["report", ""], ["compare", "smoke", ""], ["export", "", "--out", "x"]):
        status, said = command(*words)
        assert (status, "is empty" in said) == (2, True), said


def test_one_sides_loss_may_be_left_unnamed(tmp_path, command):
    put(tmp_path / "a.csv", "step,loss\n0,2.5\n1,1.5\n")
    put(tmp_path / "b.csv", "step,loss,mine\n0,9,2.5\n1,8,1.5\n")
    assert command("compare", "a.csv", "b.csv", "--loss", "", "--loss", "mine")[0] == 0


@pytest.mark.parametrize("number", [2**63, -(10**30), "9" * 400, "9" * 5000], ids=list("abcd"))
def test_every_huge_number_is_refused(command, number):
    numeric = list(parameters((click.types.IntParamType, click.types.FloatParamType)))
    assert ("run", "--print-every") in numeric
    for name, flag in (x for x in numeric if x[0] != "compare"):
        status, said = command(name, f"{flag}={number}")
        assert (status, "is out of range" in said, flag in said) == (2, True, True), said
        assert len(said) < 200


def test_control_characters_in_names_reach_no_report(tmp_path, command):
    name = "a\x1b[31m\x1b]0;title\x07\r\x9b\u202e\udcff\nverdict: forged.csv"
    put(tmp_path / name, "step,loss\n0,2.5\n1,1.5\n")
    put(tmp_path / "b.csv", "step,loss\n0,2.5\n1,1.25\n")
    reports = ("--html", "o/x.html", "--markdown", "o/x.md", "--junit", "o/x.xml")
    printed = [
        command("compare", name, "b.csv", "--out", "o", *reports),
        command("report", "o", "--markdown", "o/all.md"),
        command("compare", f"gone {name}", "b.csv"),
        command("report", "o", f"--{name}"),
    ]
    assert [status for status, _ in printed] == [1, 1, 2, 2]
    written = {path.name: x.decode() for path, x in contents(tmp_path / "o").items()}
    for text in (*(said for _, said in printed), *written.values()):
        assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]|^verdict: forged", text, re.M)
    assert r"a\x1b[31m" in written["x.md"]
    assert ElementTree.fromstring(written["x.xml"]).find(".//failure") is not None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.html", b"", "b.html is empty"),
        ("deep/b.xml", b"\0" * 4096, "b.xml is empty"),
        ("b.html", b"<!DOCTYPE html>\n<html", "b.html is cut off"),
        ("b.xml", b'<?xml version="1.0" encoding="utf-8"?><tests', "b.xml is cut off"),
        ("torch_dynamic/run.json", b"", "run.json is empty"),
        ("torch_dynamic/log.jsonl", b'{"ki', "log.jsonl is cut off"),
    ],
)
def test_a_lost_report_is_not_passed_over(tmp_path, command, name, content, message):
    Outputs(html=tmp_path / "a.html").write([result()], "")
    put(tmp_path / name, content)
    status, said = command("report", ".")
    assert (status, message in said) == (2, True), said


def test_no_beginning_of_a_report_merges(tmp_path):
    Outputs(html=tmp_path / "a.html", junit=tmp_path / "a.xml").write([result()], "")
    for suffix in ("html", "xml"):
        for length in range(200):
            cut = put(tmp_path / f"b.{suffix}", (tmp_path / f"a.{suffix}").read_bytes()[:length])
            with pytest.raises(CannotJudge, match=f"b.{suffix} is (empty|cut off)"):
                collect([tmp_path], [])
        cut.unlink()


def test_a_report_without_its_results_is_no_pass(tmp_path):
    for folder in "abc":
        Outputs(html=tmp_path / folder / "good.html").write([result()], "")
    Outputs(html=tmp_path / "a" / "none.html").write([], "")
    case = '<testcase classname="suite.test_training" name="test_pin"><error/></testcase>'
    put(tmp_path / "b" / "broke.xml", f"<testsuite>{case}</testsuite>")
    (tmp_path / "c" / "linked").symlink_to(tmp_path)
    assert [overall_status(collect([tmp_path / x], [])) for x in "abc"] == [2, 2, 2]
