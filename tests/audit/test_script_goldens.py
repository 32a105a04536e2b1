"""`audit --golden-dir`, and the module that a difference is traced to."""

import json
import os
import shutil

import pytest

from benchmarks.audit.pairs import SCRIPT
from benchmarks.audit.trial import SCRIPTS, audits
from support import conformance, python_for

SLOW = pytest.mark.slow
WORDS = SCRIPT, "decoder", "adamw", "dropout=0.1", "--api-key=hunter2hunter2"
ELSEWHERE = {
    "OMP_NUM_THREADS": "2",
    "ATEN_CPU_CAPABILITY": "default",
    "DNNL_MAX_CPU_ISA": "SSE41",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
}


@pytest.fixture(scope="module")
def stored(audit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    result = audit("--in-place", "--steps=2", "--golden-dir", folder, "--update-golden", *WORDS)
    assert (result["statuses"], "script.json: new" in result["stderr"]) == ([0], True), result
    return folder


@pytest.fixture
def golden(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "golden")


def header_of(golden):
    return golden / "scripts" / "paired" / "script.json"


def contents(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def test_a_script_conforms_to_its_golden_from_other_initial_weights(audit, golden):
    before, result = contents(golden), audit("--in-place", "--golden-dir", golden, *WORDS, "sdpa")
    assert (result["statuses"], result["steps"], contents(golden)) == ([0], 2, before), result


def test_the_first_module_that_parts_is_named_with_its_cause(audit, golden):
    result = audit("--in-place", "--golden-dir", golden, *WORDS, "norm_eps=1e-2")
    first = result["findings"][0]
    assert (first["where"], first["phase"]) == ("blocks.0.norm", "forward")
    assert first["cause"] == "its eps is 0.01, and the trusted one's 1e-05"
    assert "the command was" in result["notices"][0]


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("other_batches", "the script now reads other batches"),
        ("blocks=2", "Only the script has blocks.1"),
        ("bfloat16", "stored in float32, and the script now computes in bfloat16"),
    ],
)
def test_a_stale_golden_says_what_changed(audit, golden, word, said):
    result = audit("--in-place", "--golden-dir", golden, *WORDS, word)
    assert result["statuses"] == [2]
    assert "is stale" in json.dumps(result)
    assert said in json.dumps(result)


def test_a_golden_holds_no_secret(golden):
    assert not any(b"hunter2" in x for x in contents(golden).values())


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda x: next(x.parent.glob("*.safetensors")).write_text("version https://"), "Git LFS"),
        (
            lambda x: x.write_text(x.read_text().replace('"overflows": 0', '"overflows": 1')),
            "edited",
        ),
        (lambda x: x.write_text(x.read_text()[:999]), "truncated"),
        (lambda x: x.write_text(x.read_text().replace('"format": 1', '"format": 2')), "Upgrade"),
        (lambda x: x.unlink(), "has no golden of"),
    ],
)
def test_a_damaged_golden_is_refused_before_the_script_runs(golden, damage, said):
    damage(header_of(golden))
    result = conformance("audit", "--golden-dir", golden, *WORDS)
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr


def test_a_golden_as_windows_checks_it_out_reads_alike(audit, golden):
    header = header_of(golden)
    header.write_bytes(b"\xef\xbb\xbf" + header.read_bytes().replace(b"\n", b"\r\n"))
    assert audit("--in-place", "--steps=1", "--golden-dir", golden, *WORDS)["statuses"] == [0]


@pytest.mark.parametrize("text", ['{"mine": 1}', '{"format": 2, "command": []}'])
def test_an_update_replaces_no_foreign_or_newer_file(golden, text):
    header_of(golden).write_text(text)
    result = conformance("audit", "--golden-dir", golden, "--update-golden", *WORDS)
    assert (result.returncode, header_of(golden).read_text()) == (2, text)


@pytest.mark.parametrize(
    "code",
    [
        "train(custom(torch.square, lambda dy, x: 2.1 * dy * x))",
        "torch.manual_seed(int.from_bytes(__import__('os').urandom(4), 'big')); train()",
    ],
)
def test_a_wrong_or_unseeded_run_is_not_stored(audit, script, tmp_path, code):
    result = audit("--in-place", "--golden-dir", tmp_path / "new", "--update-golden", script(code))
    assert result["statuses"] != [0]
    assert ("no golden was stored" in result["stderr"], (tmp_path / "new").exists()) == (
        True,
        False,
    )


@SLOW
def test_an_update_leaves_one_file_of_tensors(audit, golden):
    result = audit("--steps=1", "--golden-dir", golden, "--update-golden", SCRIPT)
    assert "replaced" in result["stderr"]
    assert len(list(golden.rglob("*.safetensors"))) == 1


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--update-golden"], "needs --golden-dir"),
        (["--golden-dir", "x", "--against", SCRIPT], "Give one of them"),
        (["--golden-dir", "x", "--update-golden", "--resume", SCRIPT], "Give one of them"),
        (["--golden-dir", "x", "--every", "2"], "use only --steps"),
        (["--resume", SCRIPT, "--in-place"], "several dry runs"),
        (["--resume", "absent.py"], "there is no script absent.py"),
    ],
)
def test_wrong_options_are_refused(options, said):
    result = conformance("audit", *options, SCRIPT)
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr


def test_more_steps_than_are_stored_are_refused(golden):
    result = conformance("audit", "--golden-dir", golden, "--steps", "3", *WORDS)
    assert "has 2 steps" in result.stderr


@SLOW
@pytest.mark.parametrize(
    ("framework", "words", "module"),
    [
        ("torch", ["trainer", "dropout"], "model.layers.1.mlp.up_proj"),
        ("paddle", ["paddle"], "fc.1"),
    ],
)
def test_a_golden_holds_on_other_kernels(tmp_path, monkeypatch, framework, words, module):
    words = [SCRIPTS / "resumable.py", *words]
    with audits(framework) as audit:
        assert audit("--golden-dir", tmp_path, "--update-golden", *words)["statuses"] == [0]
    monkeypatch.setattr(os, "environ", os.environ | ELSEWHERE)
    start = "audit", "--json", "--python", python_for(framework), "--golden-dir", tmp_path, *words
    right, wrong = (json.loads(conformance(*start, *x).stdout) for x in ([], [f"spoil={module}"]))
    assert right["verdict"] == "conforms", right
    assert (wrong["findings"][0]["where"], "1.001 times" in wrong["findings"][0]["cause"]) == (
        module,
        True,
    )


@SLOW
def test_each_rank_is_held_to_its_own_stored_run(audit, tmp_path):
    words = "--steps=2", "--golden-dir", tmp_path, SCRIPT, "decoder", "adamw", "fsdp"
    assert audit("--update-golden", *words, ranks=2)["statuses"] == [0, 0]
    assert audit(*words, "seed=1", ranks=2)["statuses"] == [0, 0]
    assert audit(*words, "norm_eps=1e-2", ranks=2)["findings"][0]["where"] == "blocks.0.norm"
    assert "has 2 ranks" in audit(*words[:-1])["error"]


PORT = """
import sys, numpy as np, {0} as fw
nn, is_paddle = fw.nn, "{0}" == "paddle"
conv, norm = (nn.Conv2D, nn.BatchNorm2D) if is_paddle else (nn.Conv2d, nn.BatchNorm2d)
layers = conv(2, 4, 3), norm(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 16)
model = nn.Sequential(*layers, nn.LayerNorm(16, float(sys.argv[1])), nn.Linear(16, 16))
if is_paddle:
    clipping = nn.ClipGradByGlobalNorm(0.1)
    optimizer = fw.optimizer.AdamW(0.01, parameters=model.parameters(), grad_clip=clipping)
else:
    optimizer = fw.optim.AdamW(model.parameters(), 0.01, weight_decay=0.01)
for step in range(4):
    x = np.random.default_rng(step).standard_normal((8, 2, 6, 6), np.float32)
    (model(fw.to_tensor(x) if is_paddle else fw.tensor(x)) ** 2).mean().backward()
    is_paddle or nn.utils.clip_grad_norm_(list(model.parameters()), 0.1)
    optimizer.step()
    optimizer.clear_grad() if is_paddle else optimizer.zero_grad()
"""


@SLOW
@pytest.mark.parametrize("framework", ["paddle", "oneflow"])
def test_a_port_is_held_to_its_original_in_another_framework(tmp_path, framework):
    for name, file in ((framework, "port.py"), ("torch", "original.py")):
        (tmp_path / file).write_text(PORT.format(name))
    pythons = [f"--python={x}={python_for(x)}" for x in (framework, "torch")]
    start = "audit", "--json", "--in-place", *pythons, "--against", f"{tmp_path}/original.py 1e-5"
    right, wrong = (
        json.loads(conformance(*start, tmp_path / "port.py", x).stdout) for x in ("1e-5", "1e-3")
    )
    assert (right["verdict"], right["notices"]) == ("conforms", []), right
    assert (wrong["findings"][0]["where"], "eps is 0.001" in wrong["findings"][0]["cause"]) == (
        "5",
        True,
    )
