"""``conformance bisect`` on real repositories, indexes and frameworks."""

import json
import os
import subprocess
import zipfile

import pytest

from support import CLONE, conformance, contents, python_for

LOSSES = "\n".join(str(2 / (1 + x)) for x in range(8))
OTHER_LOSSES = LOSSES.replace("0.5", "0.6")
KERNEL = """
import torch
class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x
    @staticmethod
    def backward(context, dy):
        return %s * dy * context.saved_tensors[0]
"""
TRAIN = """
import torch
from tiny_kernels import Square
weight = torch.nn.Parameter(torch.randn(4))
optimizer = torch.optim.SGD([weight], 0.1)
for _ in range(2):
    optimizer.zero_grad()
    Square.apply(weight).sum().backward()
    optimizer.step()
"""
RIGHT, WRONG, BROKEN = KERNEL % 2, KERNEL % 2.02, "import a_module_that_is_not_there"
COMPARE = "compare", "new.txt", "../trusted.txt"


def git(folder, *words):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True).strip()


def commit(folder, name, text):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    git(folder, "add", name)
    git(folder, "commit", "--quiet", "--allow-empty", "--message", "a change")
    return git(folder, "rev-parse", "HEAD")


def bisect(folder, *words, **variables):
    result = conformance("bisect", "--json", *words, cwd=folder, **variables)
    return result.returncode, json.loads(result.stdout)


@pytest.fixture
def repository(tmp_path):
    git(tmp_path, "init", "--quiet", "my work")
    (tmp_path / "trusted.txt").write_text(LOSSES)
    return tmp_path / "my work"


def test_a_commit_that_does_not_build_is_passed_over_and_the_checkout_stays(repository):
    scripts = [f"print({x!r})" for x in (LOSSES, LOSSES, LOSSES, OTHER_LOSSES, OTHER_LOSSES)]
    scripts.insert(2, BROKEN)
    commits = [commit(repository, "train.py", x) for x in scripts]
    (repository / "train.py").write_text("unsaved work")
    before, build = contents(repository), "python train.py > new.txt"
    status, found = bisect(
        repository, "--commits", "HEAD~5..HEAD", "--build", build, "--", *COMPARE
    )
    assert (status, found["first"], found["or_earlier"]) == (0, commits[4], [])
    assert "step 3" in found["finding"]
    assert {x["name"]: x["verdict"] for x in found["trials"]}[commits[2]] == "skipped"
    assert contents(repository) == before


@pytest.mark.parametrize("log", ["new.txt", "logs/new.txt"])
def test_an_ignored_file_of_the_users_is_neither_overwritten_nor_taken_for_a_built_one(
    repository, log
):
    commit(repository, ".gitignore", "new.txt")
    writes = "import os; os.makedirs('logs', exist_ok=True); open(%r, 'w').write(%r)"
    scripts = "", writes % (log, LOSSES), writes % (log, OTHER_LOSSES)
    commits = [commit(repository, "train.py", x) for x in scripts]
    (repository / log).parent.mkdir(exist_ok=True)
    (repository / log).write_text(LOSSES)
    words = "--build", "python train.py", "--", "compare", log, "../trusted.txt"
    assert bisect(repository, "--commits", "HEAD~2..HEAD", *words)[1]["first"] == commits[2]
    assert (repository / log).read_text() == LOSSES


@pytest.mark.parametrize("lacking", ["blob:none", "tree:0"])
def test_a_partial_clone_is_bisected_and_stays_as_it_is(repository, tmp_path, lacking):
    texts = LOSSES, f"{LOSSES}\n", OTHER_LOSSES, f"{OTHER_LOSSES}\n"
    commits = [commit(repository, "new.txt", x) for x in texts]
    git(repository, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "--quiet", f"--filter={lacking}", repository.as_uri(), "partial")
    before = contents(clone := tmp_path / "partial")
    status, found = bisect(clone, "--commits", "HEAD~3..HEAD", "--", *COMPARE)
    assert (status, found.get("first")) == (0, commits[2]), found
    assert contents(clone) == before


def test_a_fix_is_found_and_a_broken_commit_before_it_leaves_a_doubt(repository):
    commits = [commit(repository, "new.txt", x) for x in (OTHER_LOSSES, "", LOSSES)]
    status, found = bisect(repository, "--commits", "HEAD~2..HEAD", "--", *COMPARE)
    assert (status, found["first"], found["or_earlier"]) == (2, commits[2], [commits[1]])
    assert "the first commit that conforms" in found["text"]
    assert found["finding"].startswith("before it")


def test_a_fix_on_the_older_branch_blames_no_commit_of_the_newer(repository):
    fork = commit(repository, "new.txt", OTHER_LOSSES)
    fixed = commit(repository, "new.txt", LOSSES)
    git(repository, "checkout", "--quiet", fork)
    commit(repository, "notes.txt", "")
    status, found = bisect(repository, "--commits", f"{fixed}..HEAD", "--", *COMPARE)
    assert (status, found["first"]) == (2, None)
    assert "where the two branches part" in found["text"]


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("--commits HEAD -- compare a b", "not a range"),
        ("--commits HEAD..HEAD -- compare a b", "Put the older first"),
        ("--commits nothing..HEAD -- compare a b", "no commit nothing"),
        ("--commits a..b -- doctor", "a command that judges"),
        ("--commits a..b -- test -m torch --update-golden", "replace the golden"),
        ("--commits a..b -- test", "name a target"),
        ("--releases torch 2..1 -- test", "Put the older first"),
        ("-- test", "one of --releases"),
    ],
)
def test_a_slip_is_refused(repository, words, text):
    commit(repository, "new.txt", LOSSES)
    status, found = bisect(repository, *words.split())
    assert (status, text in found["error"]) == (2, True), found


@pytest.mark.slow
def test_an_audit_imports_each_commit_and_not_the_checkout(repository):
    texts = RIGHT, BROKEN, RIGHT, WRONG
    commits = [commit(repository, "src/tiny_kernels.py", x) for x in texts]
    (repository / "train.py").write_text(TRAIN)
    path = os.pathsep.join(filter(None, (str(repository / "src"), os.environ.get("PYTHONPATH"))))
    audit = "audit", "--python", python_for("torch"), "--steps", 1, "train.py"
    status, found = bisect(repository, "--commits", "HEAD~3..HEAD", "--", *audit, PYTHONPATH=path)
    assert (status, found["first"]) == (0, commits[3]), found
    assert "scaled by 1.01" in found["finding"]
    assert "skipped" in [x["verdict"] for x in found["trials"]]


def wheel(folder, version, text):
    about = f"tiny_kernels-{version}.dist-info"
    with zipfile.ZipFile(folder / f"tiny_kernels-{version}-py3-none-any.whl", "w") as file:
        file.writestr("tiny_kernels.py", text)
        file.writestr(
            f"{about}/METADATA", f"Metadata-Version: 2.1\nName: tiny-kernels\nVersion: {version}\n"
        )
        file.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        file.writestr(f"{about}/RECORD", "")


@pytest.mark.slow
def test_releases_come_from_the_users_index_and_are_kept(tmp_path):
    for version, text in {"1.8": RIGHT, "1.9": BROKEN, "1.10": RIGHT, "1.11": WRONG}.items():
        wheel(tmp_path, version, text)
    (tmp_path / "train.py").write_text(TRAIN)
    own = {
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": tmp_path,
        "CONFORMANCE_CACHE_DIR": tmp_path / "cache",
    }

    def between(ends):
        audit = "audit", "--python", python_for("torch"), "--steps", 1, "train.py"
        return bisect(tmp_path, "--releases", "tiny-kernels", ends, "--", *audit, **own)

    status, found = between("1.8..1.11")
    assert (status, found["first"]) == (0, "1.11"), found
    assert "skipped" in [x["verdict"] for x in found["trials"]]
    assert subprocess.run([python_for("torch"), "-c", "import tiny_kernels"]).returncode == 1
    for version in ("1.10", "1.11"):
        (tmp_path / f"tiny_kernels-{version}-py3-none-any.whl").write_text("not to be read again")
    assert between("1.10..1.11")[1]["first"] == "1.11"
    assert "It has 1.11, 1.10, 1.9, 1.8" in between("1.7..1.11")[1]["error"]


@pytest.mark.slow
def test_the_release_at_which_paddle_prims_pin_moved_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CONFORMANCE_CACHE_DIR", str(tmp_path / "cache"))
    check = "test", "-m", "paddle_prim", "-k", "smoke and pin", "--golden-dir", "pins"
    options = "--with", "numpy<2", "--releases", "paddlepaddle"
    python_for("paddle")
    status, found = bisect(tmp_path, *options, "2.6.2..3.3.1", "--", *check)
    assert (status, "2.6.2 cannot be judged" in found["error"]) == (2, True)
    [oldest] = tmp_path.glob("cache/releases/*/2.6.2/bin/python")
    pinned = conformance(*check, "--update-golden", f"--python=paddle={oldest}", cwd=tmp_path)
    assert pinned.returncode == 0, pinned.stdout
    status, found = bisect(tmp_path, *options, "2.6.2..3.3.1", "--", *check)
    assert (status, found["first"]) == (0, "3.0.0"), found
    assert "moves the pin" in found["text"]
    assert "first the " in found["finding"]


@pytest.mark.slow
def test_the_lowering_of_a_real_fault_of_inductor_is_named():
    script = CLONE / "tests" / "scripts" / "pooled_transpose.py"
    audit = "audit", "--python", python_for("torch"), "--steps", 1, script
    status, found = bisect(CLONE, "--compiler", "--", *audit)
    assert status == 0, found
    assert "max_pool" in found["first"]
