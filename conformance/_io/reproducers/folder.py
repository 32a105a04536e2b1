"""A reproducer's folder: ``reproduce.py``, ``case.json`` and ``tensors.npz``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from conformance._core.contract import Adapter
from conformance._core.expectation import Expectation
from conformance._io.files import encode_json
from conformance._io.ownership import OutputFolder
from conformance._io.reproducers.script import make_script
from conformance._io.runs.run import pack

FORMAT = 1
FILES = {
    "reproduce.py": rb'"""Runs the operator in case\.json',
    "case.json": rb'{\s*"format": \d+,\s*"title": ',
    "tensors.npz": rb"PK.{28}(input|value)/",
}
"""With the pattern of how each starts."""


class Reproducer(NamedTuple):
    title: str
    call: dict[str, Any]
    inputs: Mapping[str, Any]
    expected: Mapping[str, Expectation]
    code: str = ""
    """The user's own, which the script needs."""

    def write(self, adapter: Adapter, folder: Path) -> Path:
        script = make_script(adapter, self.call["operator"], self.code)
        tensors = {f"input/{name}": array for name, array in self.inputs.items()}
        for key, (value, allowed) in self.expected.items():
            tensors |= {f"value/{key}": value, f"allowed/{key}": allowed}
        names = {"inputs": list(self.inputs), "results": list(self.expected)}
        case = {"format": FORMAT, "title": self.title, "call": self.call}
        files = {
            "tensors.npz": pack(tensors),
            "case.json": encode_json(case | names),
            "reproduce.py": script.encode(),
        }
        OutputFolder("--reproducer", folder).write(files, FILES)
        return folder / "reproduce.py"
