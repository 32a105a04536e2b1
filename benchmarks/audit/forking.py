"""Many audits for the price of one import: ``python -m benchmarks.audit.forking``, beside torch.

It reads a JSON list of arguments to ``conformance audit`` from each line, and prints its result.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from conformance._engine.audit import DEFAULT_STEPS, conclude
from conformance._engine.audit.process import audit_modules
from conformance._io.runs.run import jsonable
from conformance._judge.audit import Summary
from conformance._worker.audit.auditor import Plan
from conformance._worker.audit.script import SUMMARY, ScriptService
from conformance._worker.channel import load_message


def audited(steps: int, command: list[str]) -> dict[str, object]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        if not (child := os.fork()):
            os.dup2(os.open(folder / "output", os.O_WRONLY | os.O_CREAT), 1)
            job = {"plan": {"steps": steps}, "audits": audit_modules(), "command": command}
            try:
                ScriptService(job, folder).serve()
            finally:
                sys.stdout.flush()
                os._exit(0)
        os.waitpid(child, 0)
        saved = load_message(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
        output = (folder / "output").read_text(encoding="utf-8")
    outcome = conclude(msgspec.convert(saved, Summary), command[0], Plan(steps), "")
    found = {"verdict": outcome.verdict.word, "error": outcome.error, "output": output}
    return dict(jsonable(vars(outcome.verdict) | found | {"evidence": outcome.summary.evidence}))


def main() -> None:
    for module in sys.argv[1:]:
        importlib.import_module(module)
    for line in sys.stdin:
        words = json.loads(line)
        steps = int(words.pop(0).partition("=")[2]) if words[0].startswith("--") else DEFAULT_STEPS
        print(json.dumps(audited(steps, words)), flush=True)


if __name__ == "__main__":
    main()
