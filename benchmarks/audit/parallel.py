"""``python -m benchmarks.audit.parallel``: a model split among ranks, against one process."""

import math
import re
import shlex
import time
from collections import Counter
from typing import Any, NamedTuple

import click

from benchmarks.audit.trial import SCRIPTS, Audit, audits

SCRIPT = str(SCRIPTS / "parallel.py")


class Split(NamedTuple):
    """Words for `scripts/parallel.py`."""

    script: str
    both: str = ""

    def run(self, audit: Audit, seed: int = 0, alone: bool = False, steps: int = 2) -> Any:
        """If it is `alone`, there is no trusted command."""
        both = [SCRIPT, f"seed={seed}", f"data={seed}", *self.both.split()]
        ranks = math.prod(map(int, re.findall(r"\b[tpd]p=(\d)", self.script)))
        options = [] if alone else ["--against", shlex.join(both)]
        return audit(f"--steps={steps}", *options, *both, *self.script.split(), ranks=ranks)


class Fault(NamedTuple):
    script: str
    both: str
    place: str
    """A pattern of the first finding's phase and module or parameter."""
    report: str = ""
    """The public report from whose account it was rebuilt."""

    def run(self, audit: Audit, name: str, alone: bool = False) -> Any:
        return Split(f"{self.script} fault={name}", self.both).run(audit, alone=alone)

    def is_placed(self, findings: list[dict[str, Any]]) -> bool:
        return any(re.fullmatch(self.place, f"{x['phase']} {x['where']}") for x in findings[:1])


_TP, _EP = "tp=2 by_hand", "dp=2 ep"
RIGHT = {
    "tp": Split("tp=2", "biases"),
    "tp_other_weights": Split("tp=2 seed=99", "sgd"),
    "tp_sp": Split("tp=2 sp"),
    "tp_in_bfloat16": Split("tp=2", "bfloat16"),
    "tp_fsdp": Split("tp=2 dp=2 fsdp"),
    "tp_sp_fsdp": Split("tp=2 sp dp=2 fsdp", "clip"),
    "pp": Split("pp=2", "clip"),
    "pp_tied": Split("pp=2 1f1b", "tied"),
    "pp_tp": Split("pp=2 tp=2"),
    "pp_fsdp": Split("pp=2 dp=2 fsdp"),
    "by_hand": Split(_TP, "biases query_norm smoothing clip"),
    "by_hand_other_weights": Split(f"{_TP} gathers seed=99", "biases"),
    "by_hand_sp": Split(f"{_TP} sp", "biases"),
    "by_hand_in_bfloat16": Split(f"{_TP} sp", "bfloat16"),
    "by_hand_ddp": Split(f"{_TP} dp=2"),
    "by_hand_pp": Split(f"{_TP} pp=2", "clip"),
    "ep": Split(_EP, "experts"),
}
_MLP, _ALL = r"blocks\.1\.mlp", r"backward embed\.weight"
FAULTS = {
    "query_norm_unreduced": Fault(
        _TP, "query_norm", r"backward .*query_norm\.weight", "NVIDIA-NeMo/RL 3716"
    ),
    "first_norm_unreduced": Fault(
        f"{_TP} sp", "", r"backward .*first_norm\.weight", "NVIDIA-NeMo/RL 3716"
    ),
    "clipped_by_own_norm": Fault("pp=2", "clip", "update .*", "pytorch/torchtitan 596"),
    "copies_in_the_norm": Fault(_TP, "clip", "update .*", "NVIDIA-NeMo/RL 3788"),
    "bias_on_each_rank": Fault(_TP, "biases", rf"forward {_MLP}\.down", "awslabs/slapo 10"),
    "loss_undivided": Fault("pp=2", "", _ALL, "pytorch/torchtitan 2972"),
    "divided_at_each_pass": Fault("pp=2 accumulate=2", "", _ALL, "pytorch/torchtitan 1733"),
    "gathered_gradient_summed": Fault(
        f"{_TP} gathers", "", "backward the loss", "THUDM/slime 1748"
    ),
    "gathered_into_split_loss": Fault(
        f"{_TP} gathers", "", "forward the loss", "NVIDIA/Megatron-LM 7452"
    ),
    "smoothed_over_own_words": Fault(
        _TP, "smoothing", "forward the loss", "NVIDIA/Megatron-LM 7464"
    ),
    "padding_on_each_rank": Fault(_TP, "", _ALL, "pytorch/torchtitan 4637"),
    "experts_undivided": Fault(
        _EP, "experts", r"backward .*experts\.0\..*", "deepspeedai/DeepSpeed 5259"
    ),
    "router_unreduced": Fault(_EP, "experts", r"backward .*router\.weight"),
    "tied_unreduced": Fault("pp=2", "tied", _ALL),
    "not_awaited": Fault("pp=2", "tied", "update allreduce"),
    "input_gradient_unreduced": Fault(_TP, "", f"backward {_MLP}"),
    "output_gradient_reduced": Fault(_TP, "", rf"backward {_MLP}\.down"),
    "output_unreduced": Fault(_TP, "", rf"forward {_MLP}\.down"),
    "output_averaged": Fault(_TP, "", rf"forward {_MLP}\.down"),
    "other_heads": Fault(_TP, "", r"forward blocks\.1\.attention"),
    "words_unmasked": Fault(_TP, "", "forward embed"),
    "copy_reduced": Fault("tp=2", "", r"backward norm\.weight"),
}


@click.command()
@click.argument("only", default="")
@click.option("--seed", "seeds", multiple=True, default=[0], help="of the right runs; repeatable")
@click.option("--alone", is_flag=True, help="without a trusted command")
@click.option("--verbose", is_flag=True, help="print each first finding")
def main(only: str, seeds: tuple[int, ...], alone: bool, verbose: bool) -> None:
    """Audit right and wrong ways to split a small Llama. ONLY is a pattern of their names."""
    cases = [*((x, seed) for seed in seeds for x in RIGHT), *((x, 0) for x in FAULTS)]
    passed, tried = Counter[str](), Counter[str]()
    preloaded = (f"torch.distributed.{x}" for x in ("fsdp", "pipelining", "tensor.parallel"))
    with audits("torch", *preloaded) as audit:
        for name, seed in (x for x in cases if re.search(only, x[0])):
            start = time.perf_counter()
            if fault := FAULTS.get(name):
                result = fault.run(audit, name, alone)
                scores = {"faults caught": result.get("verdict") == "differs"}
                scores |= {} if alone else {"placed": fault.is_placed(result.get("findings", []))}
            else:
                result = RIGHT[name].run(audit, seed, alone)
                scores = {"right runs conform": set(result["statuses"]) == {0}}
            passed.update(k for k, x in scores.items() if x)
            tried.update(list(scores))
            verdict, seconds = result.get("verdict", "crashed"), time.perf_counter() - start
            click.echo(
                f"{name} {seed} {list(map(int, scores.values()))}: {verdict}, {seconds:.0f} s"
            )
            if verbose or not all(scores.values()):
                click.echo(f"    {_remark(result)}")
    click.echo("\n".join(f"{passed[k]} of {n} {k}" for k, n in tried.items()))


def _remark(result: dict[str, Any]) -> str:
    for x in result.get("findings", ())[:1]:
        return f"step {x['step']}, {x['phase']}, {x['where']} ({x['context']}): {x['cause']}"
    return str(result.get("doubt") or result.get("summary") or result["stderr"][-2000:])


if __name__ == "__main__":
    main()
