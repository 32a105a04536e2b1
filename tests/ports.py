"""Checking one of the models in `models/` against another."""

import json

from support import CLONE, conformance, python_for

MODELS = CLONE / "tests" / "models"
TORCH = "torch_dynamic"


def factory(name):
    return f"{MODELS}/{name.replace(':', '.py:')}"


def diagnose(model, trusted, *flags, target=TORCH, against=TORCH, recipe="smoke"):
    for name in (target, against) if trusted else (target,):
        python_for(name.partition("_")[0])
    other = ("--against", against, "--against-model", factory(trusted)) if trusted else ()
    words = (recipe, "--target", target, "--model", factory(model), *other, *flags, "--json")
    result = conformance("diagnose", *words)
    assert "Traceback" not in result.stderr
    return result.returncode, json.loads(result.stdout)


def place(document):
    first = document["findings"][0]
    return first["where"], first["phase"]


def assert_sharp(status, document):
    assert (status, document["verdict"], document["conforms"]) == (0, "conforms", True)
    for phase in ("forward", "backward", "update"):
        own = document["coverage"][phase]
        assert own["sharp"]
        assert (own["loose"], own["unjudged"]) == (0, 0)
        assert own["resolution"] <= 0.001
