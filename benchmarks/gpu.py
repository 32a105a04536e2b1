"""``python -m benchmarks.gpu``: every check that needs a GPU, in ten minutes, with no network."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from benchmarks.audit.trial import HAS_GPU

_FOR_THE_COST = 0.35
"""The share of the time that the cost gets, which has the device to itself."""
_CORES_A_PART = 2


def parts(device: str, folder: Path) -> dict[str, list[str]]:
    """Each one's arguments to ``python -m``. A CPU gets the same checks on fewer, smaller cases."""
    is_gpu = device != "cpu"
    suite = ["pytest", "conformance", "--device", device, "--reproducers", str(folder / "cases")]
    operators = ["-n", "3"] if is_gpu else ["-k", "gelu"]
    recipes = "(smoke or llama)" if is_gpu else "llama"
    audit, cost = ["benchmarks.audit", "--jobs=1"], ["benchmarks.audit.cost", "--steps=3"]
    name, rows, tokens = ("1B", 4, 2048) if is_gpu else ("small", 1, 128)
    model = [f"--model={name}", f"--rows={rows}", f"--tokens={tokens}"]
    found = {
        "suite": [*suite, "-m", "torch_dynamic or torch_aot", "-k", f"{recipes} and not pin"],
        "search": [*suite, "-m", "ops and torch_dynamic", *operators],
        "kernels": [*audit, "kernel-faults", "" if is_gpu else "tail"],
        "right-kernels": [*audit, "kernel-controls", "" if is_gpu else "norm"],
        "assert-kernel": ["benchmarks.audit.kernels", *(() if is_gpu else ["gate tail"])],
        "inductor": [*audit, "controls", "inductor" if is_gpu else "inductor$"],
        "scripts": [*audit, "varied", "recurrent|transformer|warping|segmentation|attention"],
        "cost": [*cost, *model, "--bfloat16"],
        "compiled-cost": [*cost, *model, "--bfloat16", "--compiled"],
    }
    for precision in ("bfloat16", "float16"):
        replay = ["-m", "torch_dynamic", "-k", f"{recipes} and replay", "--precision", precision]
        found[f"replay-{precision}"] = [*suite, *replay]
    return found


def run(name: str, words: list[str], device: str, folder: Path, deadline: float) -> bool:
    start, variables = time.monotonic(), {"AUDITED_DEVICE": device, "HF_HUB_OFFLINE": "1"}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"} if device == "cpu" else {}
    with (folder / f"{name}.log").open("w", encoding="utf-8") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *words],
            stdout=log,
            stderr=log,
            env=os.environ | variables,
            start_new_session=True,
        )
        try:
            outcome = "FAILED" if process.wait(max(deadline - start, 0)) else "ok"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            outcome = "OUT OF TIME"
    click.echo(f"{name:<16} {outcome:<12} {time.monotonic() - start:4.0f} s  {log.name}")
    return outcome == "ok"


@click.command()
@click.argument("only", nargs=-1, type=click.Choice(list(parts("cuda", Path()))))
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda" if HAS_GPU else "cpu")
@click.option("--out", type=click.Path(path_type=Path), required=True, help="a folder for the logs")
@click.option("--seconds", default=570, show_default=True, help="in all")
def main(only: tuple[str, ...], device: str, out: Path, seconds: int) -> None:
    """Run it in a clone, with the interpreter that has PyTorch. ONLY names some of the parts."""
    out.mkdir(parents=True, exist_ok=True)
    chosen = {k: x for k, x in parts(device, out).items() if k in only or not only}
    costs, start = [k for k in chosen if k.endswith("cost")], time.monotonic()
    deadline = start + seconds * (1 - _FOR_THE_COST if costs else 1)
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // _CORES_A_PART, 2)) as threads:
        others = [k for k in chosen if k not in costs]
        passed = list(threads.map(lambda k: run(k, chosen[k], device, out, deadline), others))
    passed += [run(k, chosen[k], device, out, start + seconds) for k in costs]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
