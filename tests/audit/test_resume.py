"""`audit --resume`."""

import pytest

from benchmarks.audit.trial import SCRIPTS, audits

SLOW = pytest.mark.slow
RESTARTS = """
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 2))
del train
kind = torch.optim.RMSprop if "rmsprop" in sys.argv else torch.optim.AdamW
optimizer = kind(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: (done + 1) / 8)
scaler, data = torch.amp.GradScaler("cpu", growth_interval=1), torch.Generator()
parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
first, saves_at = 0, 9 if "late" in sys.argv else 2
if "unseeded" in sys.argv:
    data.seed()
if "resume" in sys.argv:
    first, saved = saves_at, torch.load("checkpoint.pt")
    if "buffers" in sys.argv:
        saved["model"] |= dict(model.named_buffers())
    if "weights" in sys.argv:
        saved["model"]["3.bias"] = model[3].bias
    for name in parts.keys() - sys.argv:
        parts[name].load_state_dict(saved[name])
    "data" in sys.argv or data.set_state(saved["data"])
    "generators" in sys.argv or torch.set_rng_state(saved["generators"])
for step in range(first, 40):
    if step == saves_at and not first and "never" not in sys.argv:
        states = {"data": data.get_state(), "generators": torch.get_rng_state()}
        torch.save({k: x.state_dict() for k, x in parts.items()} | states, "checkpoint.pt")
    optimizer.zero_grad()
    scaler.scale(model(torch.randn(16, 8, generator=data)).square().mean()).backward()
    scaler.step(optimizer); scaler.update(); schedule.step()
"""
LOST = {
    "schedule": "the schedule",
    "data": "its place in the data",
    "optimizer": "the optimizer's state",
    "scaler": "the loss scale",
    "generators": "the generators' state",
    "buffers": "buffers or frozen weights: 1.running_mean",
    "weights": "weights, or has them rounded: 3.bias",
}


@pytest.fixture
def resumed(audit, script):
    def run(lost="", both="", *options):
        path = script(RESTARTS)
        return audit(*options, "--resume", f"{path} resume {lost} {both}", path, *both.split())

    return run


@pytest.mark.parametrize(("both", "step"), [("", 2), pytest.param("late", 9, marks=SLOW)])
def test_a_right_restart_conforms_from_the_step_that_its_weights_show(resumed, both, step):
    result = resumed("", both)
    assert result["statuses"] == [0], result
    assert f"went on from step {step}" in result["summary"]


@pytest.mark.parametrize("name", [pytest.param(x, marks=[SLOW] * (x != "schedule")) for x in LOST])
def test_what_was_lost_is_named(resumed, name):
    result = resumed(name)
    assert f"the restart has lost {LOST[name]}" in result["findings"][0]["cause"], result


@SLOW
def test_the_state_of_any_optimizer_counts(resumed):
    result = resumed("optimizer", "rmsprop")
    assert (result["verdict"], result["findings"][0]["phase"]) == ("differs", "update"), result


@SLOW
def test_a_script_that_does_not_repeat_itself_is_inconclusive(resumed):
    result = resumed("", "unseeded")
    assert (result["verdict"], "seed its data" in result["doubt"]) == ("inconclusive", True), result


def test_without_a_checkpoint_it_says_what_to_do(resumed):
    result = resumed("", "never", "--steps=2")
    assert (result["statuses"], "pass --steps N" in result["error"]) == ([2], True)


@SLOW
@pytest.mark.parametrize(
    ("framework", "words", "lost"),
    [("torch", "trainer dropout", "data"), ("paddle", "paddle", "optimizer")],
)
def test_a_librarys_own_options(framework, words, lost):
    path = SCRIPTS / "resumable.py"
    with audits(framework) as audit:
        right, wrong = (
            audit("--resume", f"{path} {words} resume {x}", path, *words.split())
            for x in ("", f"lose={lost}")
        )
    assert right["statuses"] == [0], right
    assert LOST[lost] in wrong["findings"][0]["cause"]
