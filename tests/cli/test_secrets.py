from conformance._io.results.result import Result, encode_one
from support import conformance, python_for

SECRET = "hf_s3cr3tV4lue"
REPORTS = ("--html", "r.html", "--junit", "r.xml", "--markdown", "r.md")


def everything(result, folder):
    return result.stdout + result.stderr + "".join(x.read_text() for x in folder.glob("r.*"))


def test_a_scripts_token_is_in_no_report(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(2, 2)\n"
        "model(torch.ones(1, 2)).sum().backward()\n"
        "torch.optim.SGD(model.parameters(), 0.1).step()\n"
    )
    flags = ("--python", python_for("torch"), "--steps", 1, *REPORTS)
    result = conformance("audit", *flags, "train.py", "--hf-token", SECRET, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all("--hf-token" in (tmp_path / name).read_text() for name in ("r.html", "r.xml"))
    assert SECRET not in everything(result, tmp_path)


def test_an_error_does_not_repeat_a_secret(tmp_path):
    result = conformance("doctor", "--option", f"torch.api_key={SECRET}", "--json")
    assert result.returncode == 2
    assert "torch.api_key=***" in result.stdout
    assert "torch.api_key=***" in result.stderr
    assert SECRET not in everything(result, tmp_path)


def test_a_merged_report_loses_the_secrets_of_its_sources(tmp_path):
    old = Result("torch", "train.py", "audit", "float32", "error", f"{SECRET} was refused")
    old.command = f"conformance audit train.py --hf-token {SECRET}"
    (tmp_path / "old.xml").write_text(
        f"<testsuite><property name='conformance' value='{encode_one(old)}'/></testsuite>"
    )
    result = conformance("report", "old.xml", "--json", *REPORTS, cwd=tmp_path)
    assert "*** was refused" in result.stdout
    assert SECRET not in everything(result, tmp_path)
