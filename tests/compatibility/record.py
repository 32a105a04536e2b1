"""Records what a release writes and prints: `python record.py CHECKOUT [--out FOLDER]`.

Run it with the tests' interpreter. It needs torch and Paddle in this clone's `.tox`.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import recording

HERE = Path(__file__).resolve().parent
TOX = HERE.parents[1] / ".tox"
TORCH = "--target torch_dynamic"
RUN = "run smoke --target reference --dtype float32 --out run"


class Recorder:
    def __init__(self, checkout, work, out):
        self.checkout, self.work, self.out = checkout, work, out
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (checkout, checkout / "adapters", HERE))),
            "PYTHONDONTWRITEBYTECODE": "1",
            "OMP_NUM_THREADS": "1",
        }

    def python(self, *arguments, status=0):
        print("python", shlex.join(arguments), file=sys.stderr)
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=self.work, env=self.environment, capture_output=True, text=True
        )
        if done.returncode != status:
            sys.exit(f"exit status {done.returncode}, not {status}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def conformance(self, line, status=0):
        return self.python("-m", "conformance", *shlex.split(line), status=status)

    def command(self, name, line, status=0):
        output = json.loads(self.conformance(f"{line} --json", status))
        self.write(f"commands/{name}.json", {"line": line, "status": status, "output": output})
        return output

    def write(self, name, document):
        self._store(name, self._neutral(json.dumps(document, indent=1) + "\n").encode())

    def keep(self, *patterns):
        for pattern in patterns:
            for path in (x for x in self.work.glob(pattern) if x.is_file()):
                data = path.read_bytes()
                if path.suffix not in (".npz", ".gz"):
                    data = self._neutral(data.decode()).encode()
                self._store(path.relative_to(self.work), data)

    def archive(self, name, folder, paths):
        with zipfile.ZipFile(self.out / name, "w") as file:
            for path in sorted(paths):
                entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
                file.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)

    def _store(self, name, data):
        (path := self.out / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def _neutral(self, text):
        for path in (self.work, self.checkout, TOX.resolve().parent, TOX.parent):
            text = text.replace(str(path), "/clone")
        text = text.replace(sys.prefix, "/python").replace(sys.base_prefix, "/python")
        return re.sub(r' hostname="[^"]*"', ' hostname="host"', text)


def record_surface(r):
    script = "import conformance as c, json, recording; print(json.dumps([c.__file__, {}]))"
    file, api = json.loads(r.python("-c", script.format("recording.describe_api(c)")))
    if not Path(file).is_relative_to(r.checkout):
        sys.exit(f"`conformance` comes from {file}, not from {r.checkout}.")
    names = re.findall(r"^  (\w+)", r.conformance("--help").partition("Commands:")[2], re.M)
    flags = {x: recording.parse_flags(r.conformance(f"{x} --help")) for x in names if x != "test"}
    foreign = recording.parse_markers(r.python("-m", "pytest", "--markers"))
    markers = recording.parse_markers(r.conformance("test --markers"))
    git = ["git", "-C", r.checkout]
    surface = {
        "commit": subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip(),
        "api": api,
        "commands": flags,
        "suite_flags": recording.parse_suite_flags(r.conformance("test --help")),
        "markers": [x for x in markers if x not in foreign],
    }
    pages = r.checkout / "README.md", *(r.checkout / "docs").glob("*.md")
    r.write(
        "surface.json", recording.as_documented(surface, "\n".join(x.read_text() for x in pages))
    )
    example = r.checkout / "examples" / "adapter"
    files = subprocess.check_output([*git, "ls-files", example], text=True).splitlines()
    r.archive("adapter.zip", example, [r.checkout / x for x in files])


def record_inputs(r):
    shipped, golden = r.checkout / "golden", r.work / "golden"
    shutil.copytree(shipped / "smoke", golden / "smoke", ignore=shutil.ignore_patterns("ranks-*"))
    shutil.copy(shipped / "divergences.toml", golden)
    shutil.copy(next((r.checkout / "conformance").rglob("smoke.toml")), r.work)
    r.command("export", "export smoke --out export")
    digests = {"export": recording.digest_exports(r.work / "export")}
    r.write("digests.json", digests | {"goldens": recording.digest_goldens(shipped)})
    r.keep("smoke.toml", "export/recipe.toml")


def record_training(r):
    r.command("run", f"{RUN} --checkpoint-every 3 --trace trace.json")
    folder = r.work / "run" / "reference"
    recording.shrink_checkpoint(folder / "checkpoint.safetensors")
    r.keep("run/reference/*", "trace.json")
    shutil.copy(folder / "log.jsonl", r.work)
    r.command("compare", "compare run/reference smoke")
    r.command("compare-log", "compare log.jsonl smoke")
    r.command("error", "compare missing.csv smoke", 2)


def record_resuming(r):
    r.conformance("export smoke --seed 2 --out other")
    recording.rebuild_checkpoint(r.work / "run/reference", r.work / "other/weights.safetensors")
    r.command("resume", f"{RUN} --resume --steps 5")


def record_judging(r):
    reports = "--report reports/suite.html --junitxml reports/suite.xml"
    chosen = "-m torch_dynamic -k 'smoke and (precision or pin)'"
    r.conformance(f"test {chosen} --golden-dir golden --update-golden {reports}")
    r.command("diagnose", f"diagnose smoke {TORCH} --dtype float32")
    recording.write_faulty_python(r.work, r.work / ".tox" / "torch" / "bin" / "python")
    outputs = "--reproducer case --html reports/fault.html --junit reports/fault.xml"
    r.command(
        "diagnose-fault", f"diagnose smoke {TORCH} --python torch=./faulty-python {outputs}", 1
    )
    r.archive("reproducer.zip", r.work / "case", (r.work / "case").iterdir())
    r.keep("golden/**/*", "reports/*")
    r.command("report-html", "report reports/suite.html reports/fault.html run", 1)
    r.command("report-junit", "report reports/suite.xml reports/fault.xml", 1)


def record_models(r):
    for name in ("small_torch.py", "small_paddle.py"):
        shutil.copy(recording.MODELS / name, r.work)
    shutil.copytree(recording.MODEL_GOLDENS, r.work / "model-goldens")
    trusted = "--against torch_dynamic --against-model small_torch:build"
    r.command("diagnose-model", f"diagnose smoke {TORCH} --model small_torch:build {trusted}")
    port = "--target paddle_dynamic --model small_paddle:build --golden-dir model-goldens"
    r.command("diagnose-model-golden", f"diagnose smoke {port}")


def record_bench(r):
    line = f"bench smoke {TORCH} --only eval --warm-up 1 --repeats 3"
    r.write("baseline.json", json.loads(r.conformance(f"{line} --json")))
    shutil.copy(r.out / "baseline.json", r.work)
    r.command("bench", f"{line} --baseline baseline.json")


def record_doctor(r):
    r.command("doctor-quick", "doctor --quick")
    r.command("doctor", "doctor")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone at the release's commit")
    parser.add_argument("--out", type=Path, default=recording.RELEASED, help="a new folder")
    given = parser.parse_args()
    if given.out.exists():
        parser.error(f"{given.out} exists. Remove it, or choose another --out.")
    given.out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        recorder = Recorder(given.checkout.resolve(), Path(folder).resolve(), given.out)
        (recorder.work / ".tox").symlink_to(TOX)
        record_surface(recorder)
        record_inputs(recorder)
        record_training(recorder)
        record_judging(recorder)
        # After `report` has read the run, since this trains it on.
        record_resuming(recorder)
        record_models(recorder)
        record_bench(recorder)
        record_doctor(recorder)


if __name__ == "__main__":
    main()
