"""``python -m benchmarks.audit.reported``: silent training bugs, rebuilt from public reports."""

from typing import Any

import click

from benchmarks.audit.trial import SCRIPTS, audits

REPORTS: dict[str, str] = {
    "tasks_inside_epochs": "numenta/nupic.research 330",
    "penalty_scaled_by_error": "dandxy89/BellkorAlgorithm 3",
    "second_loss_copies_first": "lucy66666/OKT 1",
    "constraint_replaces_loss": "dair-iitd/openie6 25",
    "metric_of_last_batch": "mingkaid/rl-prompt 42",
    "mask_in_other_head_order": "sooftware/attentions 4",
    "padding_mask_not_passed": "cosmoquester/transformers-bart-pretrain 11",
    "rate_adjuster_discarded": "bayesflow-org/bayesflow 35",
    "rate_unused_in_update": "aimacode/aima-python 285",
    "schedule_restarted_on_freezing": "nianticlabs/manydepth 46",
    "train_mode_set_once": "optuna/optuna 1725",
    "step_outside_batch_loop": "pdebench/PDEBench 90",
    "leftover_break": "caoyu-noob/D3 3",
    "asymmetric_loss_reversed": "IDKiro/CBDNet-pytorch 27",
    "ema_decay_overwritten": "huggingface/diffusers 1864",
    "ema_sign_flipped": "ostris/ai-toolkit 1034",
    "ema_never_used": "dmlc/gluon-nlp 1569",
    "stale_ema_overwrites_model": "MultimediaTechLab/YOLO 97",
    "value_optimizer_on_wrong_weights": "juliusfrost/dreamer-pytorch 79",
    "getitem_alters_dataset": "PaddlePaddle/PaddleX 720",
    "splits_swapped": "akashgokul/VP4LaneDet 1",
    "blocks_run_twice": "mbanani/probe3d 9",
    "one_chance_for_both_flips": "fizyr/keras-retinanet 240",
    "split_loses_augmentation": "microsoft/computervision-recipes 336",
    "transform_mode_shared": "DBD-research-group/BirdSet 215",
    "first_augmentation_for_all": "vlfeat/matconvnet 370",
    "validation_in_train_mode": "pliang279/MultiBench 26",
    "validation_updates_weights": "NifTK/NiftyNet 28",
    "validation_skips_model": "ImFusionGmbH/DualTrack 4",
    "accumulation_without_backward": "thunlp/OpenBackdoor 3",
}
"""The GitHub issue or pull request that each case in `scripts/reported` rebuilds."""


def _remarks(result: dict[str, Any]) -> list[str]:
    return [*(x["cause"] for x in result["findings"]), *result["notices"]]


@click.command()
@click.option("--steps", default=8, show_default=True)
def main(steps: int) -> None:
    """Audit each by itself, and against its right twin. Then audit that twin."""
    script, totals = (
        SCRIPTS / "reported",
        dict.fromkeys(("alone", "differs", "inconclusive", "conforms", "twin"), 0),
    )
    with audits() as audit:
        for name in REPORTS:
            options = "--in-place", f"--steps={steps}"
            wrong, right = (audit(*options, script, name, *x) for x in ([], ["clean"]))
            compared = audit(*options, "--against", f"{script} {name} clean", script, name)
            new = [x for x in _remarks(wrong) if x not in _remarks(right)]
            totals["alone"] += bool(new)
            totals[compared["verdict"]] += 1
            totals["twin"] += right["verdict"] == "conforms" and not _remarks(right)
            click.echo(f"{name}: {wrong['verdict']}; against its twin, {compared['verdict']}")
            for text in (
                *new[:1],
                *(f"twin: {x}" for x in (*_remarks(right), right["doubt"]) if x),
            ):
                click.echo(f"    {text}")
    text = (
        "{alone} flagged alone; against their twins, {differs} differ and {inconclusive} are "
        "inconclusive; {twin} twins are quiet"
    )
    click.echo(f"of {len(REPORTS)}: {text.format(**totals)}")


if __name__ == "__main__":
    main()
