"""Writers of one training's log in every format. Steps count from 0."""

import json

import numpy as np


def _text(lines):
    return "".join(f"{line}\n" for line in lines)


def _rows(losses):
    return [(step, float(loss)) for step, loss in enumerate(losses)]


def _json_rows(losses):
    return [{"step": step, "lr": 0.1, "loss": loss} for step, loss in _rows(losses)]


TEXTS = {
    "lines": lambda losses: _text(loss for _, loss in _rows(losses)),
    "list": lambda losses: f"{[loss for _, loss in _rows(losses)]}\n",
    "csv": lambda losses: "step,lr,loss\n" + _text(f"{s},0.1,{x}" for s, x in _rows(losses)),
    "tsv": lambda losses: "Train Loss\tIter\n" + _text(f"{x}\t{s}" for s, x in _rows(losses)),
    "json": lambda losses: json.dumps({"name": "x", "log_history": _json_rows(losses)}) + "\n",
    "columns.json": lambda losses: json.dumps({"loss": [x for _, x in _rows(losses)]}, indent=1),
    "jsonl": lambda losses: _text(map(json.dumps, _json_rows(losses))),
    "console": lambda losses: (
        "starting\n"
        + _text(
            f"12:00:{s % 60:02} step {s} lr: 0.1, loss: {x}, 30 img/s" for s, x in _rows(losses)
        )
    ),
}


def events(folder, losses, tag="train/loss"):
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder)) as writer:
        writer.add_text("notes", "hello")
        writer.add_histogram("loss weights", np.arange(9.0), 0)
        for step, loss in _rows(losses):
            writer.add_scalar(tag, loss, step)
            writer.add_scalar("train/rate", 0.1, step)
    return next(folder.iterdir())


def write(folder, kind, losses):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"log.{kind}"
    if kind == "events":
        return events(path, losses)
    if kind == "npy":
        np.save(path, np.array(losses))
    elif kind == "reprod.npy":
        np.save(path, {f"loss_{step}": np.array(loss) for step, loss in _rows(losses)})
    else:
        path.write_text(TEXTS[kind](losses))
    return path


KINDS = (*TEXTS, "npy", "reprod.npy", "events")
