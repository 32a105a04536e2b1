"""The divergence list: its conditions, its errors, its scripts and its page."""

import subprocess
from functools import cache

import msgspec
import pytest
import tomli_w

from conformance._core.errors import CannotJudge
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.goldens.divergences import divergence_lists, load_divergences
from conformance._search.excuses import applying, check_entries, excuses
from conformance._search.manual import describe_divergences
from conformance._spec.operators import all_operators
from support import CLONE, PRELUDE, in_framework, python_for

SHIPPED = load_divergences(SHIPPED_GOLDENS)
ENTRY = {
    "name": "mine",
    "framework": "torch",
    "versions": "<3",
    "devices": ["cpu"],
    "kind": "defect",
    "summary": "wrong",
    "operators": ["max_pool"],
    "when": [{"ceil_mode": True, "width": ">= 3"}, {"kernel": [[2, 3]], "padded": True}],
    "excuses": ["dx", "error"],
    "message": "too wide",
    "case": {"ceil_mode": True, "width": 3},
    "reproduction": "raise SystemExit(1)",
    "prints": "1",
    "should_print": "2",
}


def load(folder, **changes):
    entry = {key: value for key, value in (ENTRY | changes).items() if value is not None}
    (folder / "divergences.toml").write_text(tomli_w.dumps({"divergence": [entry]}))
    listed = divergence_lists(folder)[folder / "divergences.toml"]
    check_entries(listed, folder / "divergences.toml")
    return listed


def test_the_shipped_list_is_valid_and_its_page_is_current():
    check_entries(SHIPPED, SHIPPED_GOLDENS)
    assert len({(x.framework, x.name) for x in SHIPPED}) == len(SHIPPED)
    page = (CLONE / "docs" / "differences.md").read_text(encoding="utf-8")
    assert page == describe_divergences(SHIPPED) + "\n"


def test_a_summary_stays_text_on_the_page():
    entry = msgspec.structs.replace(SHIPPED[0], summary="<b> | `a < b`")
    assert "| &lt;b&gt; \\| `a < b` |" in describe_divergences([entry])


@pytest.mark.parametrize(
    ("options", "applies"),
    [
        ({"ceil_mode": True, "width": 3}, True),
        ({"ceil_mode": True, "width": 2}, False),
        ({"width": 3}, False),
        ({"kernel": (2, 3), "padding": (1, 1)}, True),
        ({"kernel": (3, 3), "padding": (1, 1)}, False),
        ({"ceil_mode": True, "width": 3, "dtype": "float64"}, False),
    ],
)
def test_an_entry_applies_only_under_its_condition(tmp_path, options, applies):
    pool, listed = all_operators()["max_pool"], load(tmp_path, dtypes=["float32"])
    assert bool(applying(listed, pool, pool.simplest.but(**options))) == applies


def test_an_entry_excuses_only_what_it_names(tmp_path):
    [entry] = load(tmp_path)
    assert excuses(entry, "dx", "")
    assert excuses(entry, "error", "ValueError: too wide")
    assert not excuses(entry, "error", "ValueError: too narrow")
    assert not excuses(entry, "y", "")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"operators": ["maxpool"]}, "no operator `maxpool`. Did you mean `max_pool`"),
        ({"when": [{"ceil": True}]}, "no option or fact `ceil`"),
        ({"when": [*ENTRY["when"], {"layout": "NHWC"}]}, "`when.layout` is 'NHWC'"),
        ({"when": [*ENTRY["when"], {"kernel": [2, 3]}]}, r"as in \[\[2, 3\]\]"),
        ({"when": [*ENTRY["when"], {"width": "> 3"}]}, "`when.width` is '> 3'"),
        ({"excuses": None, "name": "one_pass_variance"}, "no such convention"),
        ({"case": None}, "`case` is missing"),
        ({"case": {"ceil_mode": True}}, "outside `when`"),
        ({"case": {"width": 99}}, "`case.width` is 99"),
        ({"case": {"kernel": [7, 5]}}, "not a valid one"),
        ({"case": {"size": 1}}, "no option `size`"),
        ({"operators": ["*"]}, "only a race"),
    ],
)
def test_a_mistake_in_an_entry_is_named(tmp_path, changes, message):
    with pytest.raises(CannotJudge, match=f"divergences.toml: in `\\w+`, .*{message}"):
        load(tmp_path, **changes)


def test_a_misspelt_framework_is_named(tmp_path):
    with pytest.raises(CannotJudge, match="Did you mean `torch`"):
        load(tmp_path, framework="Torch")


@cache
def torch_with_gpu():
    """Its version, or nothing if it has no GPU."""
    script = "import torch\nprint(torch.__version__ if torch.cuda.is_available() else '')"
    return in_framework("torch", script)


@pytest.mark.slow
@pytest.mark.parametrize("entry", SHIPPED, ids=lambda x: f"{x.framework}-{x.name}")
def test_each_script_prints_what_the_list_says(tmp_path, entry):
    if "cpu" not in entry.devices:
        version = torch_with_gpu()
        if not entry.concerns("torch_dynamic", {"torch": version}, "cuda"):
            pytest.skip(f"it needs a GPU and {entry.framework}{entry.versions}")
    libraries = "import conformance_oneflow._libraries\n" * (entry.framework == "oneflow")
    (tmp_path / "script.py").write_text(PRELUDE + libraries + entry.reproduction)
    command = [python_for(entry.framework), "script.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    failure = "a crash" if result.returncode < 0 else "an error"
    printed = failure if result.returncode else result.stdout.splitlines()[-1]
    assert entry.prints != entry.should_print
    assert printed == entry.prints or (entry.varies and printed == entry.should_print)
    assert printed != "an error" or entry.message in result.stderr
