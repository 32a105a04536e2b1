"""Which of a log's series is the loss."""

from collections.abc import Callable

from conformance._core.errors import CannotJudge
from conformance._io.logs import names
from conformance._io.logs.names import is_bound, is_training_loss, loss_rank, role
from conformance._io.logs.parsed import Column, LineKind, ParsedLog

_MAX_NAMED = 12
_OR_PATTERN = "or give a regular expression with --pattern."


def training_loss(log: ParsedLog) -> Column:
    # A name that only ever has `None` is a setting, unless it comes step after step.
    columns = [
        x
        for x in log.columns.values()
        if not x.rows().blank.all() or (x.kind is LineKind.NUMBERED and x.count > 1)
    ]
    training = [x for x in columns if is_training_loss(x.name)]
    named = _named(log, columns) if log.chosen else []
    found = listed(log, columns, *log.others)
    if log.chosen and not named and [_bare(x.name) for x in training] != [["loss"]]:
        raise CannotJudge(
            f"{log.path} has no `{log.chosen}`. It has {found}. To name each side's loss, "
            "pass --loss twice."
        )
    if not named and not training:
        held_out = any(role(x.name) == "loss" for x in columns)
        fix = f"It has {found}: choose one with --loss NAME" if found else "Print `loss: 1.23`"
        raise CannotJudge(
            f"{log.path}, read as {log.format}, has "
            f"{'only validation losses' if held_out else 'no loss'}. {fix}, {_OR_PATTERN}"
        )
    first, *more = tied = best(named or training)
    if more:
        raise CannotJudge(
            f"{log.path} has several losses: {listed(log, tied)}. Choose one with --loss NAME."
        )
    return first


def best(columns: list[Column]) -> list[Column]:
    """The longest series, or one nearly as long with a simpler name. Several if they tie."""
    counts = {x: x.count for x in columns}
    folder = columns[0].name.rpartition("/")[0]
    folder *= all(x.name.startswith(f"{folder}/") for x in columns)
    ranks = {x: loss_rank(x.name.removeprefix(folder)) for x in columns}

    def prefer(test: Callable[[Column, int], bool]) -> None:
        nonlocal columns
        longest = max(counts[x] for x in columns)
        columns = [x for x in columns if test(x, longest)] or columns

    prefer(lambda x, _: x.kind is not LineKind.EXTRA and not is_bound(x.name))
    # A progress bar is redrawn on a timer, so two runs show different steps.
    prefer(lambda x, _: x.kind is not LineKind.BAR and counts[x] > 1)
    stepped = {x: x.kind is LineKind.NUMBERED for x in columns}
    prefer(
        lambda x, n: (
            ranks[x] < names.PART and (counts[x] * 2 >= n or (stepped[x] and counts[x] > 1))
        )
    )
    prefer(lambda x, n: stepped[x] and counts[x] * 2 >= n)
    prefer(lambda x, n: counts[x] == n or (counts[x] - 1) * 2 > n - 1)
    plainest = min(ranks[x] for x in columns)
    prefer(lambda x, _: ranks[x] == plainest)
    prefer(lambda x, _: not x.rows().blank.all())
    if len({x.name.casefold() for x in columns}) > 1:
        return columns
    return [min(columns, key=lambda x: (-counts[x], x.rows().lines[0]))]


def note_others(log: ParsedLog, loss: Column) -> None:
    others = [x for x in log.columns.values() if x is not loss and is_training_loss(x.name)]
    if others:
        some = ", ".join(f"{x.count:,} of `{label(log, x)}`" for x in others[:_MAX_NAMED])
        more = ", ..." * (len(others) > _MAX_NAMED)
        log.notes.append(f"passed over {some}{more}; --loss NAME chooses one")


def label(log: ParsedLog, column: Column) -> str:
    """The name by which --loss selects the column."""
    alike = sum(x.name.casefold() == column.name.casefold() for x in log.columns.values())
    return column.full_name if alike > 1 else column.name


def listed(log: ParsedLog, columns: list[Column], *others: str) -> str:
    shown = list(dict.fromkeys([*(label(log, x) for x in columns[: _MAX_NAMED + 1]), *others]))
    return ", ".join(f"`{x}`" for x in shown[:_MAX_NAMED]) + ", ..." * (len(shown) > _MAX_NAMED)


def _named(log: ParsedLog, columns: list[Column]) -> list[Column]:
    """`--loss box_loss` finds `train/box_loss` too."""
    chosen = log.chosen.casefold()
    exact = [x for x in columns if chosen in (x.name.casefold(), x.full_name.casefold())]
    loose = [x for x in columns if _bare(x.name) == _bare(log.chosen)]
    # On a console, "train loss" is `loss` too, whatever a summary is called.
    spaced = [x for x in loose if chosen == "loss" and x.per and " " in x.name]
    return exact + spaced or loose


def _bare(name: str) -> list[str]:
    return [word for word in names.words(name) if word not in names.TRAINING]
