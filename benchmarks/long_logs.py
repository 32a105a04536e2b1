"""Time, memory and report size of `conformance compare` on two long logs of each format.

Run as ``python -m benchmarks.long_logs [STEPS]``. Beside each, a bare script only reads and
splits both files' lines, which is the least that any tool must do.
"""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Losses = list[float]


def _run_log(losses: Losses) -> Iterator[str]:
    yield json.dumps({"kind": "start", "format": 1, "step": 0}) + "\n"
    rest = {"pictures": 32, "seconds": 0.5123456789, "memory_bytes": 10**9, "replayed": False}
    for step, loss in enumerate(losses):
        yield json.dumps({"kind": "step", "step": step, "epoch": 0, "loss": loss, **rest}) + "\n"


TEXTS: dict[str, Callable[[Losses], Iterator[str]]] = {
    "lines.txt": lambda losses: (f"{x}\n" for x in losses),
    "list.py": lambda losses: iter([repr(losses)]),
    "table.csv": lambda losses: (
        "step,lr,loss,acc\n" * (not s) + f"{s},0.1,{x},0.5\n" for s, x in enumerate(losses)
    ),
    "semicolons.csv": lambda losses: (
        "step;loss\n" * (not s) + f"{s};{x:.6f}\n".replace(".", ",") for s, x in enumerate(losses)
    ),
    "array.json": lambda losses: (
        ("," if s else "[") + json.dumps({"step": s, "loss": x}) + "]" * (s == len(losses) - 1)
        for s, x in enumerate(losses)
    ),
    "rows.jsonl": lambda losses: (
        json.dumps({"step": s, "loss": x, "lr": 0.1}) + "\n" for s, x in enumerate(losses)
    ),
    "console.log": lambda losses: (
        f"12:{s % 60:02} INFO epoch {s // 5000} step {s} lr: 0.1 loss: {x} acc: {x / 9:.3f}\n"
        for s, x in enumerate(losses)
    ),
    "cluttered.log": lambda losses: (
        f"{hash(x):016x} step {s} loss={x} "
        + " ".join(f"{k}={x / ord(k)}" for k in "uvwxyz")
        + "\n"
        for s, x in enumerate(losses)
    ),
    "new-keys.jsonl": lambda losses: (
        json.dumps({"step": s, "loss": x, f"key_{s}": 1}) + "\n" for s, x in enumerate(losses)
    ),
    "log.jsonl": _run_log,
}


def _events(losses: Losses) -> Iterator[bytes]:
    from conformance._io.logs.events import checksums

    def framed(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return np.hstack([rows, checksums(rows).astype("<u4")[:, None].view(np.uint8)])

    # Each step is padded to a varint of four bytes, so that all records have one size.
    steps = np.arange(len(losses))[:, None] >> [0, 7, 14, 21] & 127 | [128, 128, 128, 0]
    values = np.array(losses, "<f4")[:, None].view(np.uint8)
    parts = [b"\x09" + bytes(8) + b"\x10", steps, b"\x2a\x0d\x0a\x0b\x0a\x04loss\x15", values]
    columns = [np.tile(list(x), (len(losses), 1)) if isinstance(x, bytes) else x for x in parts]
    records = np.hstack(columns).astype(np.uint8)
    length = np.tile(np.frombuffer(struct.pack("<Q", records.shape[1]), np.uint8), (len(losses), 1))
    yield np.hstack([framed(length), framed(records)]).tobytes()


def _visualdl(losses: Losses) -> Iterator[bytes]:
    for step, loss in enumerate(losses):
        padded = bytes(step >> shift & 127 | 128 * (shift < 21) for shift in (0, 7, 14, 21))
        value = b"\x08" + padded + b"\x12\x04loss\x25" + struct.pack("<f", loss)
        yield struct.pack("<QBB", len(value) + 2, 0x0A, len(value)) + value


def _write(path: Path, steps: int, noise: float) -> None:
    losses = 7 / (1 + np.arange(steps) / 1e4) + np.random.RandomState(0).rand(steps)
    losses *= 1 + noise * np.random.RandomState(1).rand(steps)
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, losses)
        elif path.name in TEXTS:
            file.writelines(x.encode() for x in TEXTS[path.name](losses.tolist()))
        elif path.name.startswith("vdlrecords"):
            file.writelines(_visualdl(losses.tolist()))
        else:
            file.writelines(_events(losses.tolist()))


def _measure(*arguments: str | Path) -> tuple[float, float]:
    """Seconds, and the peak in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} ended with status {os.waitstatus_to_exitcode(status)}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main(steps: int) -> None:
    print(
        "| format | each file | time | times a bare read | memory | report |\n" + "|---" * 6 + "|"
    )
    bare = "import sys\nfor x in sys.argv[1:]:\n    for line in open(x, 'rb'): line.split()"
    for name in (*TEXTS, "array.npy", "events.tfevents", "vdlrecords.log"):
        with tempfile.TemporaryDirectory() as folder:
            a, b, page = Path(folder, "a", name), Path(folder, "b", name), Path(folder, "x.html")
            # In a process of their own, since a child starts with its parent's peak memory.
            for path, noise in ((a, "0"), (b, "1e-6")):
                _measure("-m", __spec__.name, str(steps), path, noise)
            least = _measure("-c", bare, a, b)[0]
            seconds, memory = _measure("-m", "conformance", "compare", a, b, "--html", page)
            sizes = a.stat().st_size / 1e6, page.stat().st_size / 1e6
            print(
                f"| `{name}` | {sizes[0]:.0f} MB | {seconds:.1f} s | {seconds / least:.0f} | "
                f"{memory:.0f} MB | {sizes[1]:.2f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 10**6
    if len(sys.argv) > 2:
        _write(Path(sys.argv[2]), count, float(sys.argv[3]))
    else:
        main(count)
