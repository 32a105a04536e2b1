"""Writes a script and its tensors that show a finding with only the framework and NumPy."""

import ast
import importlib.util
from pathlib import Path

from conformance._diagnosis.case import case_key
from conformance._errors import CannotJudge
from conformance._files import write_atomically, write_json
from conformance._judge.verdict import Finding
from conformance._runs.run import Run, pack
from conformance._targets import KnownTarget

_HEADER = '"""Runs the operator in case.json on tensors.npz. Exits 1 if the result is wrong."""'
_FOOTER = 'if __name__ == "__main__":\n    raise SystemExit(main(compute))'


def write_reproducer(target: KnownTarget, run: Run, finding: Finding, folder: Path) -> Path:
    info, key = run.info, case_key(finding.phase, finding.where)
    if not target.adapter.reproducer:
        raise CannotJudge(f"the {target.adapter.name} adapter has no reproducer module.")
    if info.replay is None or key not in info.replay.cases:
        raise CannotJudge(f"the difference at {finding.where} is not one operator's result.")
    title = (
        f"{target.name} {info.versions[target.adapter.name]}, {info.dtype}: {finding.where}, "
        f"{finding.phase}, at step {finding.step} of {info.recipe}"
    )
    case = {"format": 1, "title": title, "mode": target.spec.mode, "device": info.device}
    prefix = f"{key}/"
    tensors = {k.removeprefix(prefix): x for k, x in run.tensors.items() if k.startswith(prefix)}
    parts = (_HEADER, _body(target.adapter.reproducer), _body("conformance._diagnosis.harness"))
    write_atomically(folder / "tensors.npz", pack(tensors))
    write_json(folder / "case.json", case | info.replay.cases[key])
    write_atomically(folder / "reproduce.py", ("\n\n\n".join((*parts, _FOOTER)) + "\n").encode())
    return folder / "reproduce.py"


def _body(module: str) -> str:
    """The source after the docstring. The module is not imported: it needs its framework."""
    spec = importlib.util.find_spec(module)
    assert spec is not None
    source = Path(str(spec.origin)).read_text(encoding="utf-8")
    first = ast.parse(source).body[0]
    skipped = first.end_lineno if isinstance(first, ast.Expr) else 0
    return "\n".join(source.splitlines()[skipped:]).strip()
