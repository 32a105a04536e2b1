"""``python -m benchmarks.detection``."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import click
import msgspec

from benchmarks.detection.controls import CONTROLS, FUSED, PLAIN, RECIPES
from benchmarks.detection.faults import FAULTS
from benchmarks.detection.trial import Outcome, Trial, run_trial
from conformance._core.errors import CannotJudge
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.recipes import Recipe, load_recipe
from conformance._io.targets import KnownTarget, find_target
from conformance._runtime.progress import Progress
from conformance._runtime.settings import make_settings
from conformance._training.goldens import GoldenStore
from conformance._training.pool import Pool

TARGETS = ("torch_dynamic", "torch_static", "paddle_static", "oneflow_static")
OTHER_SEEDS = {"resnet50": 8, "gpt2": 2, "llama": 2}
_FIRST_SEED, _ALL_CONTROLS_UP_TO = 101, 103
"""Later seeds get only the unmodified run, and the control of the compiled graph."""


@click.command()
@click.option("--target", "names", multiple=True, default=TARGETS, show_default=True)
@click.option("--only", multiple=True, help="`faults`, `controls`, or the name of one of them")
@click.option("--model", "models", multiple=True, type=click.Choice(list(OTHER_SEEDS)))
@click.option("--seeds", type=click.IntRange(min=0), help="of controls, besides the recipe's own")
@click.option("--python", multiple=True, metavar="FRAMEWORK=PATH")
def main(
    names: tuple[str, ...],
    only: tuple[str, ...],
    models: tuple[str, ...],
    seeds: int | None,
    python: tuple[str, ...],
) -> None:
    """Print detection, localisation and false-alarm rates. Exit 1 on a miss or a false alarm."""
    outcomes, errors = [], 0
    with Pool(make_settings(python, threads=1), Progress(None)) as pool:
        chosen = {x: OTHER_SEEDS[x] if seeds is None else seeds for x in models or OTHER_SEEDS}
        trials = [x for name in names for x in _trials(find_target(name), only, chosen, pool)]
        if not trials:
            raise click.UsageError("--only matches no fault or control of these targets.")
        threads = ThreadPoolExecutor(pool.settings.workers)
        try:
            futures = [threads.submit(run_trial, trial, pool) for trial in trials]
            for trial, future in zip(trials, futures, strict=True):
                try:
                    outcomes.append(future.result())
                    text = _describe(outcomes[-1])
                except CannotJudge as error:
                    errors, text = errors + 1, f"ERROR {error}"
                click.echo(
                    f"{trial.target.name} {trial.recipe.name} {trial.name}: {text}", err=True
                )
        finally:
            threads.shutdown(cancel_futures=True)
    click.echo(_table(outcomes))
    sys.exit(errors > 0 or any(bool(x.finding) != (x.trial.name in FAULTS) for x in outcomes))


def _trials(
    target: KnownTarget, only: tuple[str, ...], models: dict[str, int], pool: Pool
) -> Iterator[Trial]:
    """A compiler that takes minutes gets the trials that are about it, and those that are named."""

    def wanted(kind: str, name: str, about_graph: bool) -> bool:
        return name in only or (
            (not only or kind in only) and (about_graph or not target.spec.slow)
        )

    for name, fault in FAULTS.items():
        recipe = load_recipe(fault.recipe)
        exists = not target.name.startswith(fault.not_on) and (
            target.spec.static or not fault.compiled
        )
        if exists and recipe.model.name in models and wanted("faults", name, fault.compiled):
            yield Trial(target, recipe, name, SHIPPED_GOLDENS)
    for recipe in (x for x in map(load_recipe, RECIPES) if x.model.name in models):
        controls = [
            name
            for name, control in CONTROLS.items()
            if wanted("controls", name, name in (PLAIN, FUSED))
            and target.adapter.name in control.frameworks
            and recipe.name in control.recipes
        ]
        yield from (Trial(target, recipe, name, SHIPPED_GOLDENS) for name in controls)
        if not only or "controls" in only:
            yield from _with_other_seeds(target, recipe, models[recipe.model.name], controls, pool)


def _with_other_seeds(
    target: KnownTarget, recipe: Recipe, seeds: int, controls: list[str], pool: Pool
) -> Iterator[Trial]:
    store = GoldenStore(pool.scratch / "golden", pool)
    for seed in range(_FIRST_SEED, _FIRST_SEED + seeds):
        seeded = msgspec.structs.replace(recipe, name=f"{recipe.name}{seed}", seed=seed)
        store.update_golden(seeded, reference_selected=False)
        own = (x for x in controls if seed <= _ALL_CONTROLS_UP_TO or x in (PLAIN, FUSED))
        yield from (Trial(target, seeded, name, store.root) for name in own)


def _describe(outcome: Outcome) -> str:
    found, faulty = outcome.finding, outcome.trial.name in FAULTS
    if found is None:
        used = (f"{check} uses {x:.0%} ({where})" for check, (x, where) in outcome.used.items())
        return "MISSED" if faulty else f"passes; {'; '.join(used)}"
    text = f"step {found.step}, {found.phase}, {found.where}: {found.cause}"
    if not faulty:
        return f"FALSE ALARM {text}"
    return (
        "WRONG PLACE " * (not outcome.placed) + "CAUSE NOT NAMED " * (not outcome.explained) + text
    )


def _table(outcomes: list[Outcome]) -> str:
    lines = [
        "| target | judge | faults caught | exact place | cause | false alarms |",
        "|---|---|---|---|---|---|",
    ]
    for target in dict.fromkeys(x.trial.target.name for x in outcomes):
        own = [x for x in outcomes if x.trial.target.name == target]
        faults = [x for x in own if x.trial.name in FAULTS]
        controls = [x for x in own if x.trial.name not in FAULTS]
        caught, alarms = ([bool(x.finding) for x in group] for group in (faults, controls))
        named = ([x.placed for x in faults], [x.explained for x in faults])
        rows = [["this suite", *map(_rate, (caught, *named, alarms))]]
        for index, label in enumerate(("losses at rtol 1e-5", "losses at 5%")):
            caught, alarms = ([x.baselines[index] for x in group] for group in (faults, controls))
            rows.append([label, _rate(caught), "", "", _rate(alarms)])
        lines += (f"| `{target}` | {' | '.join(row)} |" for row in rows)
    return "\n".join(lines)


def _rate(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}" if flags else ""


main()
