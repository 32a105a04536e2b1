"""What the tests of Paddle's and OneFlow's audits share."""

import os
import re
import subprocess

import pytest

from benchmarks.audit.functions import PARTS
from benchmarks.audit.trial import SCRIPTS, judged_share
from support import python_for


def cases_of(part, *quick):
    """The script, the case and its fault, if any. All but the `quick` ones are slow."""
    file, names = PARTS[part]
    assert set(quick) <= set(names)
    return [
        pytest.param(
            *(SCRIPTS / file, x, names[x] if isinstance(names, dict) else None),
            id=f"{part} {x}",
            marks=[pytest.mark.slow] * (x not in quick),
        )
        for x in names
    ]


def assert_found(result, fault):
    assert result["verdict"] == "differs"
    assert fault.score(result["findings"]) == [True, True, bool(fault.cause)], result["findings"]
    if fault.resembles:
        notices = " ".join(result["notices"])
        assert re.search(rf"resembles the known difference `\w*{fault.resembles}", notices)
        assert fault.resembles not in result["findings"][0]["cause"]


def assert_sharp(result):
    assert (result["verdict"], result["findings"]) == ("conforms", []), result["doubt"]
    assert judged_share(result) == 1


def assert_same_losses(audit, framework, command):
    file, *words = command.split()
    own, variables = [SCRIPTS / file, *words], os.environ | {"OMP_NUM_THREADS": "1"}
    bare = subprocess.check_output([python_for(framework), *own], text=True, env=variables)
    assert bare.count("0x") >= 3
    assert audit("--steps=9", *own)["output"] == bare
