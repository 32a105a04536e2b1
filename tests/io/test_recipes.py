import msgspec
import numpy as np
import pytest

from conformance._core.errors import CannotJudge
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.goldens.golden import load_golden
from conformance._io.inputs import make_inputs, make_setup
from conformance._io.recipes import BUILT_IN, load_recipe
from conformance._io.targets import REFERENCE
from conformance._spec.models import find_model
from conformance._training.checks.envelope import findings_outside
from conformance._training.pool import RunRequest
from support import SMOKE, TINY


def load(tmp_path, content, name="mine.toml"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_recipe(str(tmp_path / name))


@pytest.mark.parametrize(
    "saved",
    [
        TINY.encode("utf-8-sig"),
        TINY.encode("utf-16"),
        TINY.replace(" ", "\N{NO-BREAK SPACE}"),
        TINY.replace("\n", "\r\n"),
        "# 注释\n\n" + TINY.replace(" = ", "\t=\t").rstrip(),
        "format = 1\nseed = 0\n" + TINY + "[init]\nlast_bn_scale = 1\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert load(tmp_path, saved).digest == load(tmp_path, TINY).digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TINY.replace("momentum", "momentun"), "`optimizer.momentun`. Did you mean `momentum`"),
        (TINY.replace("[data]", "[date]"), "unknown key `date`. Did you mean `data`"),
        (TINY.replace("steps = 2\n", ""), "missing required field `steps`"),
        (TINY.replace("0.01", '"0.01"'), "got `str` - at `optimizer.learning_rate`"),
        (TINY.replace("0.01", "nan"), "optimizer.learning_rate"),
        (TINY.replace("0.01", "0,01"), "not valid TOML.*line 8"),
        (TINY.replace("33", "999"), "<= 288"),
        (TINY.replace("33", "288").replace("size = 2\n", "size = 256\n"), "over the limit"),
        (TINY.replace("33", "288").replace("steps = 2", "steps = 999"), "over the limit of 512"),
        ("format = 2\n" + TINY, "newer than this release"),
        ('name = "../up"\n' + TINY, "cannot name a golden's folder"),
        ('name = "a\\u001bb"\n' + TINY, "cannot name a golden's folder"),
        (TINY.replace("[data]", '[data]\npath = ""'), "`data.path` is empty"),
        (TINY + '[init]\nweights = " "', "`init.weights` is empty"),
        (TINY + '[init]\nweights = "a\\u0000"', "`init.weights` holds a NUL"),
        pytest.param(f"seed = {'9' * 5000}\n{TINY}", "`seed = 999.* too large", id="digits"),
        pytest.param(f"format = 0x{'f' * 5000}\n{TINY}", "`format` is too large", id="hex"),
        pytest.param(TINY.replace("0.01", "9" * 400), "learning_rate` is too large", id="float"),
        (b"# caf\xe9\n" + TINY.encode(), "line 1, is not UTF-8"),
        pytest.param("#" * 5 * 2**20, "over the limit of 4 MiB", id="huge"),
    ],
)
def test_a_bad_recipe_names_the_cause(tmp_path, content, message):
    with pytest.raises(CannotJudge, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        *((x, x) for x in ("my recipe (1)", "lr=0.01", "cafe\u0301", "a+b, [c] & d's", "-x")),
        ("a\x1b[31m\nb\udcff", "a_[31m_b_"),
        ("..", "_."),
        pytest.param("图" * 80, "图" * 66, id="long"),
    ],
)
def test_any_file_can_be_a_recipe(tmp_path, stem, name):
    recipe = load(tmp_path, TINY, f"{stem}.toml")
    assert recipe.name == name
    assert load(tmp_path, recipe.to_toml()) == recipe


def test_a_path_that_toml_cannot_hold_gets_a_message():
    with pytest.raises(CannotJudge, match="not UTF-8, so a recipe cannot hold it"):
        load_recipe("smoke", {"weights": "w\udcff"}).to_toml()


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(CannotJudge, match="Did you mean `standard`"):
        load_recipe("standrad")


def test_a_recipe_survives_export(tmp_path):
    exported = load(tmp_path, SMOKE.to_toml())
    assert (exported, exported.digest) == (SMOKE, SMOKE.digest)


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_inputs_are_the_bytes_that_the_golden_was_made_from(name):
    recipe = load_recipe(name)
    golden = load_golden(SHIPPED_GOLDENS / name, recipe, make_inputs(recipe).digest())
    assert len(golden.trajectories[()].losses) == recipe.steps


def test_scalars_are_exact_in_float32():
    setup = make_setup(SMOKE, mode="", dtype="float64", device="cpu", threads=1)
    scalars = [setup.learning_rate, setup.momentum, setup.weight_decay, setup.bn_eps]
    scalars += [setup.bn_momentum, 1 - setup.bn_momentum]
    assert scalars == [float(np.float32(x)) for x in scalars]


def test_accuracy_is_not_stuck_at_zero(run64):
    first, last = run64.info.evaluations
    assert first.top5 < last.top5


OF_ALL = ("optimizer.learning_rate", "optimizer.weight_decay")
OF_IMAGES = ("optimizer.momentum", "model.bn_eps", "model.bn_momentum")
OF_TEXT = ("optimizer.beta2", "optimizer.eps", "optimizer.clip_norm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "table", "key"),
    [
        (name, *key.split("."))
        for name in BUILT_IN
        for key in OF_ALL + (OF_TEXT if load_recipe(name).config else OF_IMAGES)
    ],
)
def test_one_percent_of_each_setting_matters(pool, name, table, key):
    recipe = load_recipe(name)
    golden = load_golden(SHIPPED_GOLDENS / name, recipe, pool.inputs_digest(recipe))
    settings = getattr(recipe, table)
    settings = msgspec.structs.replace(settings, **{key: getattr(settings, key) * 1.01})
    run = pool.run(
        RunRequest(REFERENCE, msgspec.structs.replace(recipe, **{table: settings}), "float64")
    )
    model = find_model(recipe.model.name, recipe.config)
    assert findings_outside(
        model, run.trajectory, golden.trajectories[()], golden.envelopes["float64"].bounds
    )
