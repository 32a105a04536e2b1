import json
import shutil
import site
from pathlib import Path

import pytest

from conformance._core.errors import CannotJudge
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.files import write_atomically
from conformance._io.goldens.divergences import load_divergences
from conformance._io.goldens.golden import load_golden, save_golden
from conformance._training.goldens import GoldenStore, check_writable
from support import MLP, SMOKE, TINY, conformance, python_for, snapshot


def edit_json(folder, **changes):
    path = folder / "reference.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def truncate(path):
    path.write_bytes(path.read_bytes()[:500])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: (at / "reference.json").unlink(), "is missing.*--update-golden"),
        (lambda at: truncate(at / "reference.json"), "truncated or not valid JSON"),
        (lambda at: edit_json(at, format=2), "format 2, newer.*Upgrade"),
        (lambda at: edit_json(at, recipe_digest="0"), "stale: the recipe"),
        (lambda at: edit_json(at, inputs_digest="0"), "stale: the inputs"),
        (lambda at: edit_json(at, losses=[1.0]), "damaged.*3 losses"),
        (lambda at: edit_json(at, losses=["nan", 1, 1]), "damaged.*not finite"),
        (lambda at: edit_json(at, envelopes={}), "damaged"),
        (lambda at: edit_json(at, sketches="../elsewhere.npz"), "sketches.*missing"),
        (lambda at: truncate(next(at.glob("*.npz"))), "sketches.*truncated"),
    ],
)
def test_a_bad_golden_has_its_own_message(golden_dir, golden, damage, message):
    damage(golden_dir / "smoke")
    with pytest.raises(CannotJudge, match=message):
        load_golden(golden_dir / "smoke", SMOKE, golden.inputs_digest)


def test_a_golden_saved_by_a_windows_editor_opens(golden_dir, golden):
    path = golden_dir / "smoke" / "reference.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_golden(path.parent, SMOKE, golden.inputs_digest).envelopes == golden.envelopes


def test_a_golden_survives_saving(tmp_path, golden):
    save_golden(tmp_path, golden)
    written = json.loads((tmp_path / "reference.json").read_text())
    shipped = json.loads((SHIPPED_GOLDENS / "smoke" / "reference.json").read_text())
    assert written | {"sketches": ""} == shipped | {"sketches": ""}
    again = load_golden(tmp_path, SMOKE, golden.inputs_digest)
    assert (again.trajectories[()].gradients == golden.trajectories[()].gradients).all()


def test_a_variant_that_the_golden_lacks_is_run_live(golden_dir, golden, pool):
    edit_json(golden_dir / "smoke", variants=[])
    biased = ("biased_running_variance",)
    live = GoldenStore(golden_dir, pool).expected(SMOKE, biased)
    assert live.eval_losses == pytest.approx(golden.trajectories[biased].eval_losses, rel=1e-9)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_site_packages_is_never_a_golden_folder():
    with pytest.raises(CannotJudge, match="--golden-dir"):
        check_writable(Path(site.getsitepackages()[0]).resolve() / "golden")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("biased_running_variance", "biased_variance", "Did you mean `biased_running_variance`"),
        ('"<4"', '"3.x"', "is not a range"),
        ("devices", "device", "unknown key `divergence.device`"),
    ],
)
def test_a_bad_divergence_list_names_the_cause(tmp_path, old, new, message):
    text = (SHIPPED_GOLDENS / "divergences.toml").read_text()
    (tmp_path / "divergences.toml").write_text(text.replace(old, new))
    with pytest.raises(CannotJudge, match=message):
        load_divergences(tmp_path)


def update(root, *more):
    return conformance("test", "-m", "reference", "--update-golden", "--golden-dir", root, *more)


def test_an_update_that_moves_nothing_touches_nothing(golden_dir):
    shutil.copytree(SHIPPED_GOLDENS / "gpt2", golden_dir / "gpt2")
    before = snapshot(golden_dir / "gpt2")
    result = update(golden_dir, "-k", "gpt2")
    assert result.returncode == 0
    assert "reference.json: unchanged" in result.stdout
    assert snapshot(golden_dir / "gpt2") == before


def test_an_update_keeps_a_newer_golden(golden_dir):
    edit_json(golden_dir / "smoke", format=2)
    before = snapshot(golden_dir)
    assert update(golden_dir, "-k", "smoke").returncode == 2
    assert snapshot(golden_dir) == before


def test_a_users_recipe_gets_a_golden_and_a_move_is_shown(tmp_path):
    (tmp_path / "我的 recipe.toml").write_text(MLP.replace("steps = 2", "steps = 1"))
    root, recipe = tmp_path / "golden", ("--recipe", tmp_path / "我的 recipe.toml")
    assert "reference.json: new" in update(root, *recipe).stdout
    edit_json(root / "我的 recipe", losses=[1.0])
    assert conformance("test", "-m", "reference", "--golden-dir", root, *recipe).returncode == 1
    result = update(root, *recipe)
    assert result.returncode == 0
    assert "moved, first loss at step 0 by" in result.stdout
    assert len(list((root / "我的 recipe").iterdir())) == 2


def test_a_recipe_that_blows_up_gets_no_golden(tmp_path):
    wild = MLP.replace("0.01", "1e6").replace("steps = 2", "steps = 9")
    (tmp_path / "wild.toml").write_text(wild)
    result = update(tmp_path / "golden", "--recipe", tmp_path / "wild.toml")
    assert result.returncode == 2
    assert "is not finite" in result.stdout
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.slow
def test_a_recipe_whose_losses_pass_paddles_floor_gets_a_variant(tmp_path):
    python_for("paddle")
    (tmp_path / "wild.toml").write_text(TINY.replace("0.01", "0.1"))
    flags = ("--recipe", tmp_path / "wild.toml", "--golden-dir", tmp_path, "-k", "meaning")
    result = conformance("test", *flags, "-m", "paddle_dynamic", "--update-golden")
    assert (result.returncode, "at most 64 below" in result.stdout) == (0, True), result.stdout
    listed = (SHIPPED_GOLDENS / "divergences.toml").read_text()
    entry = 'name = "floored_logits"\nframework = "paddle"\nversions = "<'
    (tmp_path / "divergences.toml").write_text(listed.replace(f"{entry}4", f"{entry}1"))
    assert "where   loss, " in conformance("test", *flags, "-m", "paddle_dynamic").stdout
