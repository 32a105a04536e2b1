"""``python -m benchmarks.audit.pairs``: scripts against trusted commands, and their ranks."""

import re
import shlex
import sys
import time
from collections import Counter
from typing import Any, NamedTuple

import click

from benchmarks.audit.trial import SCRIPTS, Audit, audits

SCRIPT = str(SCRIPTS / "paired.py")


class Pair(NamedTuple):
    """Words for `scripts/paired.py`."""

    script: str
    both: str | None = ""
    """What the trusted command gets too. None if there is no such command."""
    ranks: int = 1
    trusted: str = ""
    """What only it gets."""

    def run(self, audit: Audit, seed: int = 0, *options: str) -> dict[str, Any]:
        both = [SCRIPT, f"seed={seed}", f"data={seed}", *(self.both or "").split()]
        against = shlex.join([*both, *self.trusted.split()])
        options += () if self.both is None else ("--against", against)
        return audit(*options, *both, *self.script.split(), ranks=self.ranks)


class Fault(NamedTuple):
    pair: Pair
    step: int
    phase: str
    where: str
    cause: str

    def score(self, findings: list[dict[str, Any]]) -> list[bool]:
        """Caught, placed and explained, by the first finding."""
        placed = any((x["step"], x["phase"], x["where"]) == self[1:4] for x in findings[:1])
        return [bool(findings), placed, placed and self.cause in findings[0]["cause"]]


_GPT, _RAGGED = "decoder adamw", "decoder adamw ragged"
_SHORT = f"{_GPT} bfloat16"
RIGHT = {
    "same": Pair(""),
    "other_initial_weights": Pair("seed=99", _GPT),
    "wrapper_prefix": Pair("wrapped seed=99", _GPT),
    "trained_in_a_constructor": Pair("in_a_constructor seed=99"),
    "frozen_layer": Pair("seed=99", f"{_GPT} frozen=embed.weight"),
    "accumulation": Pair("accumulate=4 loss=means", _GPT),
    "accumulation_by_tokens": Pair("accumulate=2", f"{_RAGGED} clip=0.1"),
    "accumulation_in_bfloat16": Pair("accumulate=2", _SHORT),
    "accumulation_with_relus": Pair("accumulate=2", "convolutions"),
    "accumulation_with_rmsprop": Pair("accumulate=2", "decoder rmsprop"),
    "accumulation_with_muon": Pair("accumulate=2", "decoder muon"),
    "accumulation_with_loss_scaling": Pair("accumulate=2 scaler", f"{_GPT} clip=0.1"),
    "checkpointing": Pair("checkpoint", _GPT),
    "checkpointing_with_dropout": Pair("checkpoint=reentrant", f"{_GPT} dropout=0.1"),
    "checkpointing_with_batch_norm": Pair("checkpoint", "convolutions batch_norm"),
    "channels_last": Pair("channels_last", "convolutions batch_norm adamw"),
    "fused_kernels": Pair("sdpa fused", _GPT),
    "fused_kernels_in_bfloat16": Pair("sdpa fused", _SHORT),
    "bfloat16_against_float32": Pair("bfloat16", _GPT),
    "float32_against_bfloat16": Pair("", _GPT, trusted="bfloat16"),
    "compiled": Pair("compile=aot_eager", _GPT),
    "compiled_by_inductor": Pair("compile=inductor", "adamw"),
    "against_compiled": Pair("", _GPT, trusted="compile=aot_eager"),
    "without_an_optimizer": Pair("seed=99", "by_hand rate=0.1"),
    "by_hand_against_sgd": Pair("by_hand", "rate=0.1", trusted="momentum=0"),
    "ddp": Pair(f"ddp {_GPT} seed_by_rank", None, 2),
    "ddp_no_sync": Pair("ddp accumulate=2 no_sync view clip=0.1", None, 2),
    "ddp_sync_each_pass": Pair("ddp accumulate=2", None, 2),
    "ddp_compressed": Pair("ddp hook=float16", None, 2),
    "ddp_in_bfloat16": Pair(f"ddp {_SHORT}", None, 2),
    "all_reduce_by_hand": Pair("all_reduce=mean", None, 2),
    "fsdp": Pair(f"fsdp {_GPT} clip=0.1", None, 2),
    "fsdp_no_sync": Pair(f"fsdp {_GPT} accumulate=2 no_sync", None, 2),
    "fsdp_sync_each_pass": Pair("fsdp accumulate=2", None, 2),
    "fsdp_in_bfloat16": Pair(f"fsdp {_GPT} short_shards", None, 2),
    "ddp_against_one": Pair("ddp accumulate=2 no_sync seed=99", _RAGGED, 2),
    "fsdp_against_one": Pair("fsdp seed=99", f"{_RAGGED} clip=0.1", 2),
    "prefetched_shards_against_one": Pair("fsdp prefetch seed=99", _GPT, 2),
    "four_shards_against_one": Pair("fsdp seed=99", _GPT, 4),
}
UNDECIDABLE = {
    "accumulation_with_dropout": Pair("accumulate=2", f"{_GPT} dropout=0.1 blocks=2"),
    "accumulation_without_an_optimizer": Pair("accumulate=2", "by_hand"),
    "other_batches": Pair("other_batches"),
    "same_data_on_each_rank": Pair("ddp unsharded_data", "", 2),
    "ranks_with_dropout": Pair("ddp", f"{_GPT} dropout=0.1", 2),
    "summed_ranks_with_a_divided_loss": Pair("all_reduce=sum times=0.5", None, 2),
}
"""Nothing in the two runs shows whether they are right."""


def _gradient(pair: Pair, cause: str, where: str = "", step: int = 0) -> Fault:
    first = "embed.weight" if "decoder" in f"{pair.script} {pair.both}" else "hidden.weight"
    return Fault(pair, step, "backward", where or first, cause)


def _forward(pair: Pair, where: str, cause: str) -> Fault:
    return Fault(pair, 0, "forward", where, cause)


def _update(pair: Pair, cause: str, step: int = 0) -> Fault:
    return _gradient(pair, cause, step=step)._replace(phase="update")


_UNDIVIDED = "accumulate=4 loss=mean"
FAULTS = {
    "undivided_accumulation": _gradient(Pair(_UNDIVIDED), "by the 4 accumulation steps"),
    "undivided_under_clipping": _gradient(Pair(_UNDIVIDED, f"{_GPT} clip=0.01"), "4 accumulation"),
    "undivided_in_bfloat16": _gradient(Pair(_UNDIVIDED, _SHORT), "4 accumulation"),
    "undivided_with_dropout": _gradient(Pair(_UNDIVIDED, f"{_GPT} dropout=0.1"), "4 accumulation"),
    "divided_twice": _gradient(Pair("accumulate=2 times=0.5"), "2 accumulation steps twice"),
    "sum_for_mean": _gradient(Pair("loss=sum", _GPT), "a sum over 64 items"),
    "mean_of_means": _gradient(Pair("accumulate=2 loss=means", _RAGGED), "mean of means"),
    "mean_of_means_in_bfloat16": _gradient(
        Pair("accumulate=4 loss=means", f"{_RAGGED} bfloat16"), "mean of means"
    ),
    "loss_off_by_a_thousandth": _gradient(Pair("times=1.001", _GPT), "1.001 times"),
    "off_behind_relus": _gradient(
        Pair("accumulate=2 times=1.01", "convolutions"), "1.01 times", "stem.0.weight"
    ),
    "never_zeroed": _gradient(Pair("no_zero"), "zero the gradients", step=1),
    "zeroed_each_pass": _gradient(Pair("accumulate=2 zero_each"), "only the last"),
    "detached_branch": _gradient(Pair("detach", _GPT), "", "blocks.0"),
    "one_row_without_gradient": _gradient(Pair("padding", _GPT), "the losses agree"),
    "frozen_by_mistake": _gradient(Pair("frozen=head.bias"), "it is frozen", "head.bias"),
    "in_no_optimizer": _gradient(Pair("left_out=head.bias"), "no optimizer", "head.bias"),
    "mask_lost": _forward(Pair("sdpa acausal", _GPT), "blocks.0", ""),
    "other_norm_eps": _forward(Pair("norm_eps=1e-2", _GPT), "blocks.0.norm", "its eps is 0.01"),
    "other_buffer": _forward(Pair("stride=0.11", _GPT), "blocks.0", "position"),
    "accumulated_batch_norm": _forward(
        Pair("accumulate=2", "convolutions batch_norm"), "stem.1", "batch norm"
    ),
    "other_clipping": _update(Pair("clip=0.1", trusted="clip=0.2"), "to a norm of 0.1"),
    "clipping_lost": _update(Pair("", _GPT, trusted="clip=0.1"), "does not clip"),
    "rate_a_hundredth_off": _update(Pair("accumulate=2 rate=0.0101", _GPT), "1.01 times"),
    "rate_off_in_rmsprop": _update(Pair("accumulate=2 rate=0.0101", "decoder rmsprop"), "1.01"),
    "rate_off_by_hand": _update(Pair("rate=0.11", "by_hand", trusted="rate=0.1"), "1.1 times"),
    "weight_decay_lost": _update(Pair("accumulate=2 decay=0", _GPT), "weight decay is 0"),
    "other_momentum": _update(Pair("momentum=0.8"), "momentum is 0.8", 1),
    "other_beta2": _update(Pair("beta2=0.95", _GPT), "beta2 is 0.95", 1),
    "schedule_too_fast": _update(Pair("schedule=0.81", trusted="schedule=0.9"), "0.9 times", 1),
    "weights_clamped": _update(Pair("clamp"), "after the optimizer's step"),
    "no_wrapper": _gradient(Pair("", None, 2), "none is averaged"),
    "wrapper_bypassed": _gradient(Pair("ddp bypass", None, 2), "bypassed the wrapper"),
    "never_synchronized": _gradient(Pair("ddp accumulate=2 never_sync", None, 2), "no_sync"),
    "summed_by_hand": _gradient(Pair("all_reduce=sum loss=mean", None, 2), "summed over"),
    "summed_by_a_hook": _gradient(Pair("ddp hook=sum loss=mean", None, 2), "summed over"),
    "maximum_by_a_hook": _gradient(Pair("ddp hook=max", None, 2), "not the mean"),
    "shards_undivided": _gradient(Pair("fsdp undivided loss=mean", None, 2), "summed over"),
    "never_broadcast": Fault(
        Pair("ddp no_broadcast seed_by_rank", None, 2), 0, "forward", "hidden.weight", "broadcast"
    ),
    "rate_by_rank": _update(Pair("ddp rate_by_rank", None, 2), "their optimizers"),
    "summed_against_one": _gradient(Pair("ddp hook=sum", "", 2), "summed over the 2 ranks"),
    "mean_of_ranks_means": _gradient(Pair("ddp loss=mean", _RAGGED, 2), "mean of means"),
    "mean_of_shards_means": _gradient(Pair("fsdp loss=mean", _RAGGED, 2), "mean of means"),
}


@click.command()
@click.argument("only", default="")
@click.option("--seed", "seeds", multiple=True, default=[0], help="may be repeated (default: 0)")
def main(only: str, seeds: tuple[int, ...]) -> None:
    """Audit right and wrong pairs. ONLY is a pattern of their names."""
    pairs = RIGHT | UNDECIDABLE | {k: x.pair for k, x in FAULTS.items()}
    passed, tried = Counter[str](), Counter[str]()
    with audits() as audit:
        for seed, name in ((i, x) for i in seeds for x in pairs if re.search(only, x)):
            start, result = time.perf_counter(), pairs[name].run(audit, seed)
            scores = _scores(name, result)
            passed.update(k for k, x in scores.items() if x)
            tried.update(list(scores))
            verdict, seconds = result.get("verdict", "crashed"), time.perf_counter() - start
            click.echo(f"{name} {seed}: {verdict}, {seconds:.1f} s")
            if not all(scores.values()):
                remarks = (*result.get("findings", ())[:2], result.get("doubt") or result["stderr"])
                click.echo("\n".join(f"    {x}" for x in remarks))
    click.echo("\n".join(f"{passed[k]} of {n} {k}" for k, n in tried.items()))
    sys.exit(passed != tried)


def _scores(name: str, result: dict[str, Any]) -> dict[str, bool]:
    if name in FAULTS:
        labels = ("faults caught", "faults placed", "faults explained")
        return dict(zip(labels, FAULTS[name].score(result.get("findings", [])), strict=True))
    if name in RIGHT:
        return {"right pairs conform": set(result["statuses"]) == {0}}
    is_open = result.get("verdict") == "inconclusive" and "error" not in result
    return {"undecidable pairs are inconclusive": is_open}


if __name__ == "__main__":
    main()
