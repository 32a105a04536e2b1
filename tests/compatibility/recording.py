"""What `record.py` and the tests do alike. It knows the documented formats, and no internals."""

import dataclasses
import gzip
import hashlib
import inspect
import json
import re
import shlex
import typing
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

RELEASED = Path(__file__).resolve().parent / "released"
MODELS = RELEASED.parents[1] / "models"
MODEL_GOLDENS = MODELS / "released"

FAULT = """\
import runpy, sys
import torch.nn.functional as F
right = F.batch_norm
def wrong(x, mean, variance, weight, bias, training, momentum, eps):
    eps = 1e-2 if x.shape[1:] == (512, 2, 2) else eps
    return right(x, mean, variance, weight, bias, training, momentum, eps)
F.batch_norm = wrong
sys.argv = [x for x in sys.argv[1:] if x != "-B"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def write_faulty_python(folder, python):
    """`faulty-python`: a torch whose last stage's narrow batch norms have the wrong eps."""
    (fault := folder / "fault.py").write_text(FAULT)
    path = folder / "faulty-python"
    path.write_text(f'#!/bin/sh\nexec {shlex.join([str(python), str(fault)])} "$@"\n')
    path.chmod(0o755)
    return path


def shrink_checkpoint(path):
    """Keep the header byte for byte, and the tensors that are neither model nor optimizer."""
    with path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    path.with_name("checkpoint-header.json.gz").write_bytes(gzip.compress(header, mtime=0))
    rest = {k: x for k, x in load_file(path).items() if not k.startswith(("model.", "optimizer."))}
    np.savez_compressed(path.with_name("checkpoint-rest.npz"), **rest)
    path.unlink()


def rebuild_checkpoint(folder, weights):
    """The recorded header, with `weights` as the model and a multiple of them as the velocities."""
    header = json.loads(gzip.decompress((folder / "checkpoint-header.json.gz").read_bytes()))
    metadata, weights = header.pop("__metadata__"), load_file(weights)
    known = dict(np.load(folder / "checkpoint-rest.npz"))
    for name, x in weights.items():
        known |= {f"model.{name}": x, f"optimizer.velocity.{name}": np.float32(-32) * x}
    arrays, checksum = {name: known[name] for name in header}, 0
    for name in sorted(arrays):
        assert list(arrays[name].shape) == header[name]["shape"], name
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    text, count = re.subn(r'"checksum": \d+', f'"checksum": {checksum}', metadata["conformance"])
    assert count == 1
    save_file(arrays, folder / "checkpoint.safetensors", metadata | {"conformance": text})


def digest_arrays(arrays):
    digest = hashlib.sha256()
    for name in sorted(arrays):
        x = np.ascontiguousarray(arrays[name])
        digest.update(f"{name} {x.dtype.str} {x.shape}".encode())
        digest.update(x.data)
    return digest.hexdigest()[:16]


def digest_exports(folder):
    return {x.name: digest_arrays(load_file(x)) for x in sorted(folder.glob("*.safetensors"))}


def digest_goldens(root):
    """Of each golden's numbers. Variants and envelopes are apart, so that more can be added."""
    digests = {}
    for path in sorted(root.rglob("reference.json")):
        golden = json.loads(path.read_text())
        keys = ("recipe_digest", "inputs_digest", "losses", "eval_losses")
        parts = {key: golden[key] for key in keys}
        parts |= {f"bounds {k}": x["bounds"] for k, x in golden["envelopes"].items()}
        parts |= {f"variant {'+'.join(x['conventions'])}": x for x in golden["variants"]}
        own = {
            key: hashlib.sha256(json.dumps(x, sort_keys=True).encode()).hexdigest()[:16]
            for key, x in parts.items()
        }
        with np.load(path.with_name(golden["sketches"])) as sketches:
            own["sketches"] = digest_arrays(sketches)
        digests[path.parent.relative_to(root).as_posix()] = own
    return digests


def describe_api(package):
    return {name: _describe(getattr(package, name)) for name in package.__all__}


def _describe(thing):
    if typing.get_origin(thing) is typing.Literal:
        return {"values": list(typing.get_args(thing))}
    if not inspect.isclass(thing):
        return {"parameters": _parameters(thing)}
    members = {k: x for k, x in inspect.getmembers(thing) if not k.startswith("_")}
    found = {
        "bases": [x.__name__ for x in thing.__mro__[1:] if not x.__name__.startswith("_")],
        "methods": {k: _parameters(x) for k, x in members.items() if inspect.isfunction(x)},
        "properties": [k for k, x in members.items() if isinstance(x, property)],
    }
    if dataclasses.is_dataclass(thing) or issubclass(thing, tuple):
        found["fields"] = _parameters(thing)
    return found


def _parameters(function):
    return [
        {"name": x.name, "kind": x.kind.name}
        | ({} if x.default is x.empty else {"default": repr(x.default)})
        for x in inspect.signature(function).parameters.values()
    ]


def parse_flags(text):
    """From click's or pytest's help: each flag's choices, True for any value, False for none."""
    flags = {}
    for line in re.findall(r"^  (-\S.*?)(?: {2}|$)", text, re.M):
        choices = re.search(r"[\[{](\w+(?:[|,]\w+)+)[\]}]", line)
        valued = bool(re.search(r"[ =][A-Z\[{]", line))
        for flag in re.findall(r"(?:^|, )(--?[a-z][\w-]*)", line):
            flags[flag] = re.split("[|,]", choices[1]) if choices else valued
    return flags


def parse_suite_flags(text):
    return parse_flags(re.search(r"^training conformance:\n(.*?)\n\n", text, re.M | re.S)[1])


def parse_markers(text):
    return re.findall(r"^@pytest\.mark\.(\w+)", text, re.M)


def as_documented(surface, manual):
    """Only the names, members, flags and markers that the manual shows as code."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.S))
    shown = set(re.findall(r"\w+", code)) | set(re.findall(r"(?<![\w-])--?\w[\w-]*", code))

    def kept(table):
        return {name: x for name, x in table.items() if name in shown}

    api = kept(surface["api"])
    for thing in (x for x in api.values() if "methods" in x):
        if "fields" in thing:
            fields = thing["fields"]
            thing["fields"] = [
                x
                for x in fields
                if x["name"] in shown or "default" not in x or x["kind"] != "KEYWORD_ONLY"
            ]
        thing["methods"] = kept(thing["methods"])
        thing["properties"] = [x for x in thing["properties"] if x in shown]
    return surface | {
        "api": api,
        "commands": {name: kept(x) for name, x in kept(surface["commands"]).items()},
        "suite_flags": kept(surface["suite_flags"]),
        "markers": [x for x in surface["markers"] if x in shown],
    }
