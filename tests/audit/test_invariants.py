"""Mistakes in the training script itself, and right scripts that resemble them."""

import pytest

from audit_cases import assert_same_losses
from benchmarks.audit.trial import SCRIPTS, audits
from support import python_for

SLOW = pytest.mark.slow
MISTAKES = {
    "later": ("leak", "differs", "from model.mixer on, position"),
    "padding": ("leak", "differs", "reads padding"),
    "samples": ("leak", "differs", "reads other samples"),
    "no_zero": ("stale_gradients", "differs", "still hold what their last update used"),
    "early_clip": ("clipping_order", "differs", "before the backward pass"),
    "means": ("mean_of_means", "conforms", "32, 16 labels count alike"),
    "softmax": ("loss_input", "differs", "is given probabilities"),
    "scores": ("loss_input", "conforms", "Apply log_softmax"),
    "broadcast": ("broadcast", "conforms", "broadcast to [6, 6]"),
    "eval": ("mode", "conforms", "in eval mode"),
    "train": ("mode", "conforms", "in training mode"),
    "eval_writes": ("eval_writes", "differs", "is in eval mode, and its call changes"),
    "phantom": ("update_count", "differs", "count is 1"),
    "untied": ("untied", "conforms", "started equal"),
    "buffers": ("stale_buffers", "conforms", "keeps its first"),
    "early_schedule": ("schedule", "conforms", "before the optimizer"),
    "dies": ("schedule", "conforms", "0.01, 0.0005, 2.5e-05"),
    "epochs": ("repeated_randomness", "conforms", "workers or epochs of Texts"),
    "reseeded": ("repeated_randomness", "conforms", "the same random numbers in steps 0 and 1"),
}
NOT_SEEN = {("oneflow", "reseeded")}
"""OneFlow's generators do not show their state."""


@pytest.fixture(scope="module", params=["torch", "paddle", "oneflow"])
def mistaken(request):
    python_for(request.param)
    with audits(request.param) as audit:

        def run(*words, options=()):
            return audit("--in-place", *options, SCRIPTS / "mistakes.py", request.param, *words)

        run.framework, run.audit = request.param, audit
        yield run


def said(result):
    return [*(f"{x['cause']} {x['accept']}" for x in result["findings"]), *result["notices"]]


def test_a_right_script_is_quiet_and_has_each_kind_checked(mistaken):
    result = mistaken()
    assert (result["verdict"], said(result)) == ("conforms", []), result
    kinds = "information flow, gradients, the loss, modes, state, randomness"
    assert f"invariants checked ({kinds}), which does not show" in result["summary"]


@pytest.mark.parametrize(
    ("mistaken", "name"),
    [
        pytest.param(x, name, marks=[SLOW] * (x != "torch" and name != "later"))
        for x in ("torch", "paddle", "oneflow")
        for name in MISTAKES
        if (x, name) not in NOT_SEEN
    ],
    indirect=["mistaken"],
)
def test_a_mistake_is_told_with_its_flag(mistaken, name):
    (flag, verdict, text), result = MISTAKES[name], mistaken(name)
    assert result["verdict"] == verdict, result
    assert [x for x in said(result) if text in x and x.endswith(f"--accept {flag}")], said(result)


@pytest.mark.parametrize("mistaken", ["torch"], indirect=True)
@pytest.mark.parametrize("name", ["no_zero", "means", "eval"])
def test_accept_waives_a_finding_and_a_notice(mistaken, name):
    result = mistaken(name, options=["--accept", MISTAKES[name][0]])
    assert result["verdict"] == "conforms"
    assert [x.startswith("accepted: ") for x in result["notices"]] == [True]


@SLOW
def test_the_probe_leaves_the_losses_as_they_are(mistaken):
    assert_same_losses(mistaken.audit, mistaken.framework, f"mistakes.py {mistaken.framework}")


LLAMA = """
import transformers
sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=2)
config = transformers.LlamaConfig(vocab_size=30, tie_word_embeddings=True, use_cache=False, **sizes)
del train, optimizer
model = transformers.LlamaForCausalLM(config)
%s
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    x, positions = torch.randint(30, (2, 12)), (torch.arange(12) %% 6).expand(2, 12)
    optimizer.zero_grad()
    model(x, labels=x, %s).loss.backward()
    optimizer.step()
"""
LOOP = """
ALL = list(model.parameters())
for step in range(5):
    x, y = torch.randn(16, 8), torch.randint(2, (16,))
    %s
"""
STEP = "optimizer.step(); optimizer.zero_grad()"
TRAIN = f"F.cross_entropy(model(x), y).backward(); {STEP}"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
OTHERS = {
    "a stale cast": (
        'with torch.autocast("cpu"):\n    train()',
        "Leave the autocast block",
    ),
    "a cast in each step": (
        'model[0].forward = torch.autocast("cpu")(model[0].forward)\ntrain(torch.Tensor.float)',
        "",
    ),
    "a gradient that is left out of the zeroing": (
        LOOP % "model(x).sum().backward(); optimizer.step(); model[0].zero_grad()",
        "2 of 4 parameters still hold",
    ),
    "an optimizer in a hook that never zeroes": (
        "del train, optimizer\nown = {x: torch.optim.SGD([x], 0.1) for x in model.parameters()}\n"
        "for p in own: p.register_post_accumulate_grad_hook(lambda p: own[p].step())"
        + LOOP
        % "model(x).sum().backward()",
        "still hold what their last update used",
    ),
    "gradients that are replaced": (
        LOOP % "grads = torch.autograd.grad(model(x).sum(), list(model.parameters()))\n"
        + "    for p, g in zip(model.parameters(), grads): p.grad = g\n    optimizer.step()",
        "",
    ),
    "gradients that decay": (
        LOOP % "model(x).sum().backward(); optimizer.step(); [p.grad.mul_(0.5) for p in ALL]",
        "",
    ),
    "clipping after the update": (
        LOOP % f"model(x).sum().backward(); optimizer.step(); {CLIP}; optimizer.zero_grad()",
        "the update is not clipped at all",
    ),
    "clipping of each micro-batch": (
        LOOP % f"model(x).sum().backward(); {CLIP}; model(-x).sum().backward(); {STEP}",
        "adds to the gradients after they are clipped",
    ),
    "a sigmoid before a logistic loss": (
        LOOP % f"nn.BCEWithLogitsLoss()(model(x).sigmoid(), x[:, :2].abs() / 9).backward(); {STEP}",
        "given a sigmoid's result",
    ),
    "probabilities in a divergence": (
        LOOP % f"F.kl_div(model(x).softmax(1), x[:, :2].softmax(1)).backward(); {STEP}",
        "is given probabilities",
    ),
    "log-probabilities in a cross entropy": (
        LOOP % TRAIN.replace("(x),", "(x).log_softmax(1),"),
        "",
    ),
    "a broadcast inside a loss": (
        LOOP % f"F.mse_loss(model(x)[:, :1], x[:, 0]).backward(); {STEP}",
        "broadcast to [16, 16]",
    ),
    "pairwise differences": (
        LOOP % f"s = model(x)[:, 0]; (s[:, None] - s).relu().mean().backward(); {STEP}",
        "",
    ),
    "a frozen norm": (
        "model[1] = nn.BatchNorm1d(32).requires_grad_(False).eval()\n" + LOOP % TRAIN,
        "",
    ),
    "a layer whose turn has not come": (
        "model[1] = nn.Linear(32, 32)\n"
        "optimizer.add_param_group({'params': model[1].parameters()})\n"
        + LOOP
        % TRAIN.replace("model(x)", "model[2](model[0](x))"),
        "",
    ),
    "a layer that runs and is cut off": (
        LOOP % TRAIN.replace("model(x)", "model[2](model[0](x).detach())"),
        "never got a gradient: 0.weight",
    ),
    "an averaged copy that is given a gradient": (
        "import copy; teacher = copy.deepcopy(model)\n"
        + LOOP % f"(model(x) - teacher(x + 1)).square().mean().backward(); {STEP}",
        "",
    ),
    "a second critic that no optimizer holds": (
        "other = nn.Sequential(nn.Linear(8, 32), nn.Identity(), nn.Linear(32, 2))\n"
        + LOOP % f"model(x).sum().backward(); other(x).sum().backward(); {STEP}",
        "got a gradient, but is in no optimizer: other.0.weight",
    ),
    "two optimizers of one model": (
        "second = torch.optim.SGD(model.parameters(), 0.1)\n"
        + LOOP % f"model(x).sum().backward(); second.step(); {STEP}",
        "are updated again with the gradient of their last update",
    ),
    "time taken for the batch": (
        """layer = nn.TransformerEncoderLayer(8, 2, 8, 0)
model = nn.Sequential(nn.Linear(8, 8), layer, nn.Flatten(), nn.Linear(40, 2))
del train
optimizer = torch.optim.SGD(model.parameters(), 0.1)"""
        + LOOP % TRAIN.replace("model(x)", "model(torch.randn(16, 5, 8))"),
        "from 1.self_attn on, sample 0 reads other samples",
    ),
    "workers that share a generator": (
        """import numpy as np
class Rows(torch.utils.data.Dataset):
    random, __len__ = None, lambda _: 64
    __getitem__ = lambda self, i: self.random.standard_normal(8, np.float32)
rows = Rows(); rows.random = np.random.default_rng(0)
for x in torch.utils.data.DataLoader(rows, 8, num_workers=2):
    model(x).sum().backward(); """
        + STEP,
        "2 workers or epochs of Rows",
    ),
    "packed documents": (LLAMA % ("", "position_ids=positions"), ""),
    "packed documents under a mask of ones": (
        LLAMA % ("", "position_ids=positions, attention_mask=torch.ones_like(x)"),
        "from model.layers.0.self_attn on, position 6 of sample 0 reads the document before",
    ),
    "a declared tie that is broken": (
        LLAMA % ("model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())", ""),
        "are declared to be tied",
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=[SLOW] * ("transformers" in x)) for k, (x, _) in OTHERS.items()]
)
def test_other_mistakes_and_their_look_alikes(audit, script, name):
    code, text = OTHERS[name]
    result = audit("--in-place", script(code))
    assert not result["doubt"], result
    assert (text in " ".join(said(result))) if text else not said(result), said(result)


def test_a_hook_of_the_scripts_never_sees_the_probe(audit, script):
    code = """
        model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30))
        del train
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            x = torch.randint(30, (4, 9))
            (scores := model(x[:, :-1])).register_hook(lambda _: print("hooked"))
            F.cross_entropy(scores.flatten(0, 1), x[:, 1:].flatten()).backward()
            optimizer.step(); optimizer.zero_grad()
    """
    result = audit("--in-place", script(code))
    assert (result["output"].count("hooked"), "information flow" in result["summary"]) == (3, False)


@SLOW
@pytest.mark.parametrize(
    ("words", "text"),
    [("ragged loss=mean", "labels count alike"), ("dropout=0.1", "every rank draws the same")],
)
def test_mistakes_across_ranks(audit, words, text):
    result = audit(SCRIPTS / "paired.py", "decoder", "ddp", *words.split(), ranks=2)
    assert text in " ".join(result["notices"])
