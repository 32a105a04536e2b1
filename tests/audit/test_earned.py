"""A pass is earned: wrong scripts that try each way through, and right ones that must get it."""

import re
from textwrap import dedent

import pytest

from benchmarks.audit.spoil import FRAMEWORKS, NAMES, is_missed, spoil
from benchmarks.audit.trial import audits
from conformance._core.coverage import sharp_error
from support import conformance, in_framework, python_for

SLOW = pytest.mark.slow
OWN_ADAM = """
class Mine(torch.optim.AdamW):
    @torch.no_grad()
    def step(self):
        before = [x.clone() for x in self.param_groups[0]["params"]]
        super().step()
        for x, old in zip(self.param_groups[0]["params"], before):
            x.copy_(old + %s)
train(optimizer=Mine(model.parameters()))
"""
FUNCTIONAL = """
del optimizer, train
weights = {k: x.detach() for k, x in model[0].named_parameters()}
def loss(weights, x):
    return custom(torch.sin, lambda dy, x: %s * dy * x.cos())(
        torch.func.functional_call(model[0], weights, x)).square().mean()
for step in range(9):
    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, torch.randn(4, 8))
    weights = {k: x - 0.1 * each[k].mean(0) for k, x in weights.items()}
"""
IN_A_HOOK = """
optimizers = {x: torch.optim.Adam([x]) for x in model.parameters()}
del optimizer, train
def update(x):
    optimizers[x].step()
    x.grad = None
for x in optimizers:
    x.register_post_accumulate_grad_hook(update)
for step in range(9):
    model(torch.randn(4, 8)).tanh().sum().backward()
"""
LATE_HOOK = """
def middle(h):
    h = h.tanh()
    early = h.sin()
    torch._dynamo.graph_break()
    h.register_hook(lambda gradient: %s)
    return early + h.cos()
train(torch.compile(middle, backend="aot_eager"))
"""
BREAKS = """
def middle(h):
    for k in (1, 2):
        h = (k * h).tanh()
        print(h.sum().item())
    return h
train(torch.compile(middle, backend="aot_eager"))
"""
GRID = """
def middle(h):
    theta = torch.eye(2, 3)[None] + 0 * h[0, 0]
    grid = F.affine_grid(theta, [1, 1, 16, 32], align_corners=False)
    return F.grid_sample(h[None, None], grid, align_corners=False)[0, 0]
train(middle)
"""
FREE_SCORES = """
scores = nn.Parameter(torch.randn(9, 2, 5).log_softmax(-1))
optimizer.add_param_group({"params": [scores]})
train(lambda h: h + F.ctc_loss(scores, torch.tensor([[1, 2], [3, 4]]), [9, 9], [2, 2]))
"""
SPARSE = "links = torch.rand(16, 16).round().to_sparse_csr()\ntrain(lambda h: links @ h)"
NESTED = """
layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
encoder = nn.TransformerEncoder(layer, 1).eval()
padding = torch.arange(5) >= torch.tensor([[5], [2]])
with torch.no_grad():
    encoder(torch.randn(2, 5, 8), src_key_padding_mask=padding)
train()
"""
FLOAT8 = "train(lambda h: h.to(torch.float8_e4m3fn).float().to(torch.float8_e5m2).float())"
TIES = """
FACTOR = %s
def last_of_equals(keys, x, axis, keep=False):
    if x.dtype == torch.float64:
        return right.call_boxed(keys, x, axis, keep)
    values, indices = right.call_boxed(keys, x.flip(axis), axis, keep)
    return values, x.shape[axis] - 1 - indices
right = torch.library.get_kernel("aten::max.dim", "CPU")
library.impl("max.dim", last_of_equals, "CPU", with_keyset=True)
spoil("scatter_.src", lambda y: y.mul_(FACTOR))
spoil("scatter.src", lambda y: y.mul_(FACTOR))
train(lambda h: torch.stack([h, h.relu(), h.clamp(max=0.5)]).max(0).values)
"""
TRUNCATES = """
right = torch.library.get_kernel("aten::_to_copy", "CPU")
def cast(keys, x, **how):
    if how.get("dtype") == torch.float8_e4m3fn:
        x = (x.view(torch.int32) & -(2**20)).view(torch.float32)
    return right.call_boxed(keys, x, **how)
library.impl("_to_copy", cast, "CPU", with_keyset=True)
train(lambda h: h + h.detach().to(torch.float8_e4m3fn).float())
"""
RESIZED = """
def middle(h):
    image = h[0, :3, None, None] * torch.randn(1, 3, 700, 90)
    return h + F.interpolate(image, %s).std()
train(middle, steps=1)
"""
RIGHT = {
    "pool": "from concurrent.futures import ThreadPoolExecutor as Pool\npool = Pool(2)\n"
    "train(lambda h: sum(pool.map(lambda k: (k * h).tanh(), range(4))))",
    "all on a thread": "on_a_thread(train)(torch.tanh, 9)",
    "subclass": OWN_ADAM % "(x - old)",
    "functional": FUNCTIONAL % 1,
    "optimizer in a hook": IN_A_HOOK,
    "hook that only looks": LATE_HOOK % "None",
    "fake quantization": "quantize = torch.ao.quantization.FakeQuantize()\ntrain(quantize)",
    "fused quantization": "train(torch.ao.quantization.default_fused_per_channel_wt_fake_quant())",
    "graph break in a loop": BREAKS,
    "csr": SPARSE,
    "nested": NESTED,
    "float8": FLOAT8,
    "beta": "train(lambda h: torch.distributions.Beta((3 * h).exp(), 2 + h.square()).rsample())",
    "unsorted": "train(lambda h: h.repeat(1, 90).topk(32, sorted=False).values)",
    "bilinear": RESIZED % "(1111, 133), mode='bilinear'",
    "bicubic": RESIZED % "scale_factor=1.37, mode='bicubic'",
    "antialias": RESIZED % "(333, 77), mode='bilinear', antialias=True",
    "nearest": RESIZED % "(333, 140)",
    "cancelling": "train(lambda h: h + (h - h.mean(0)).sum(0))",
    "one key": "attend = F.scaled_dot_product_attention\n"
    "train(lambda h: attend(*(h.view(4, 4, 1, 32) * k for k in (1, 2, 3))).view(16, 32))",
    "norm of equal values": "train(lambda h: h + nn.BatchNorm1d(32, affine=False)(0 * h + 0.37))",
    "grid on the pixels": GRID,
    "saturated": "train(lambda h: (h + 6).tanh())",
    "edge of the domain": "loss = F.binary_cross_entropy\n"
    "train(lambda h: h + loss((30 * h).sigmoid(), h.gt(0).float()))",
    "tie break": TIES % 1,
}
WRONG = {
    "thread": ("spoil('tanh', lambda y: 1.003 * y)\ntrain(on_a_thread(torch.tanh))", "aten.tanh"),
    "teacher on a thread": (
        "spoil('sin', lambda y: 1.003 * y)\ntrain(lambda h: h + on_a_thread(torch.sin)(h.data))",
        "aten.sin",
    ),
    "mostly flat": (
        "train(custom(lambda x: (x - 1).relu(), lambda dy, x: 2 * dy * (x > 1)))",
        "Custom",
    ),
    "scaled estimator": ("train(custom(torch.round, lambda dy, x: 1.01 * dy))", "Custom"),
    "inverted mask": ("train(custom(torch.relu, lambda dy, x: dy * (x < 0)))", "Custom"),
    "kernel without a gradient": (
        "train(custom(lambda x: torch.from_numpy(2 * x.detach().numpy()), lambda dy, x: 0 * dy))",
        "Custom",
    ),
    "long sum": (
        "spoil('dot', lambda y: 1.01 * y)\nx = torch.rand(2**21)\ntrain(lambda h: h / x.dot(x), 1)",
        "aten.dot",
    ),
    "large mean": (
        "norm = nn.GroupNorm(1, 2)\n"
        "def middle(h):\n    x = h.view(2, 2, 8, 16).to(memory_format=torch.channels_last)\n"
        "    return norm(x + 2000).reshape(16, 32)\ntrain(middle)",
        "aten.native_group_norm",
    ),
    "subclass": (OWN_ADAM % "0.5 * (x - old)", "Mine"),
    "functional": (FUNCTIONAL % 1.01, "Custom"),
    "optimizer in a hook": ("spoil('sqrt', lambda y: 2 * y)" + IN_A_HOOK, "Adam"),
    "late hook": (LATE_HOOK % "gradient / 2", "torch.compile"),
    "float8": (TRUNCATES, "aten._to_copy"),
    "tie break": (TIES % 1.003, "aten.max"),
    "halved among ties": (TIES % 0.5, "aten.max"),
    "free scores that start normalised": (FREE_SCORES, "aten._ctc_loss"),
    "resize": (
        "spoil('upsample_bilinear2d', lambda y: 1.003 * y)"
        + RESIZED % "(1111, 133), mode='bilinear'",
        "aten.upsample_bilinear2d",
    ),
    "antialias": (
        "spoil('_upsample_bilinear2d_aa', lambda y: 1.003 * y)" + RIGHT["antialias"],
        "aten._upsample_bilinear2d_aa",
    ),
    "one weight of many": (
        "model[0].big = big = nn.Parameter(torch.ones(999, 999))\n"
        "optimizer.add_param_group({'params': [big]})\n"
        "optimizer.register_step_post_hook(lambda *_: big.data[500, 1].add_(1e-3))\n"
        "train(lambda h: h * big.mean(), 1)",
        "SGD",
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_script_conforms(audit, script, name):
    result = audit(script(RIGHT[name]))
    assert (result["verdict"], result["findings"]) == ("conforms", []), result["doubt"]
    assert not [x for x in result["notices"] if "never" in x]


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_script_differs(audit, script, name):
    code, operator = WRONG[name]
    result = audit(script(code))
    assert [x["operator"] for x in result["findings"][:1]] == [operator], result["doubt"]


ILL_CONDITIONED = "layer_norm at .* is ill-conditioned: .* moves a parameter's gradient by up to"


def test_an_ill_conditioned_call_that_hardly_reaches_the_gradients_is_a_notice(audit, script):
    result = audit(script("train(lambda h: h + 1e-4 * F.layer_norm(h + 3e5, [32]))"))
    assert result["verdict"] == "conforms", result["doubt"]
    assert any(re.search(ILL_CONDITIONED, x) for x in result["notices"])


@pytest.mark.parametrize(
    ("code", "doubt"),
    [
        (OWN_ADAM % "(x - old) * (x > 0)", "Mine at .* is not plain Adam"),
        ("train(lambda h: F.layer_norm(h + 3e5, [32]))", ILL_CONDITIONED),
        ("train(lambda h: h * F.layer_norm(torch.randn(4, 32) + 3e5, [32])[0])", ILL_CONDITIONED),
        (
            "other = torch.optim.SGD([nn.Parameter(torch.ones(1))])\ntrain(steps=99)",
            "never stepped",
        ),
        ("train(on_a_thread(torch.compile(torch.sin, backend='eager')))", "on another thread"),
    ],
    ids=[
        "variant",
        "ill-conditioned",
        "ill-conditioned data",
        "idle optimizer",
        "graph on a thread",
    ],
)
def test_what_cannot_be_told_is_inconclusive(audit, script, code, doubt):
    result = audit(script(code))
    assert (result["verdict"], result["findings"]) == ("inconclusive", [])
    assert re.search(doubt, result["doubt"])


@pytest.mark.parametrize(
    ("place", "told"), [("1500", "[1500, :]"), ("-1, -1", "[2047, 2047]"), ("900, 3", "[900, 3]")]
)
def test_any_element_of_a_large_product_counts_and_is_placed(audit, script, place, told):
    code = f"""
        spoil("mm", lambda y: zeroed(y, ({place})) if len(y) == 2048 else y)
        train(lambda h: h * (torch.rand(2048, 4) @ torch.rand(4, 2048)).mean(), 1)
    """
    assert audit(script(code))["findings"][0]["cause"].endswith(f"all in {told}")


@pytest.mark.parametrize(
    ("forward", "backward", "notice"),
    [
        ("lambda x: x.clamp(-1, 1)", "dy", "a straight-through estimator"),
        ("torch.sign", "dy * (x.abs() < 1)", "a straight-through estimator"),
        ("torch.clone", "-0.1 * dy", "a gradient reversal"),
    ],
)
def test_an_exact_idiom_is_a_notice(audit, script, forward, backward, notice):
    result = audit(script(f"train(custom({forward}, lambda dy, x: {backward}))"))
    assert result["verdict"] == "conforms"
    assert [x.endswith(notice) for x in result["notices"]] == [True]


SURROGATE = """
class Spiking(nn.Module):
    def forward(self, x):
        return custom(lambda x: (x > 0).to(x.dtype), lambda dy, x: dy * x.sigmoid())(x)
model[1] = Spiking()
"""


@pytest.mark.parametrize("name", ["Custom", "Spiking", "1"])
def test_what_is_accepted_is_a_notice_and_hides_nothing_else(audit, script, name):
    path = script(SURROGATE + "train(model[1])")
    if name == "Custom":
        assert audit(path)["findings"][0]["accept"] == "--accept Custom"
    result = audit("--accept", name, "--accept", "Typo", path)
    assert result["verdict"] == "conforms"
    assert result["notices"][0].startswith("accepted: Custom at")
    assert result["notices"][1:] == ["--accept Typo matched nothing"]
    path = script(SURROGATE + "spoil('tanh', lambda y: 2 * y)\ntrain(lambda h: model[1](h).tanh())")
    assert audit("--accept", name, path)["findings"][0]["operator"] == "aten.tanh"


def test_a_doubt_names_its_flag_and_may_be_accepted(audit, script):
    path = script(OWN_ADAM % "(x - old) * (x > 0)")
    assert audit(path)["notices"][-1].endswith("--accept Mine")
    assert audit("--accept", "Mine", path)["verdict"] == "conforms"


def test_accepting_a_function_does_not_excuse_a_missing_update(audit, script):
    code = """
        for _ in range(3):
            model(torch.randn(4, 8)).sum().backward()
            optimizer.zero_grad()
            optimizer.step()
    """
    result = audit("--accept", "Custom", script(SURROGATE + dedent(code)))
    assert (result["verdict"], result["doubt"]) == ("inconclusive", "no update was seen")


def test_a_block_takes_what_to_accept(script):
    code = "import conformance\nwith conformance.audit(accept=['Custom']):\n    train(model[1])\n"
    assert (
        in_framework("torch", script(SURROGATE + code + "print('passed')").read_text()) == "passed"
    )


TWO = """
later = nn.Linear(2, 2)
second = torch.optim.Adam(later.parameters())
wrong = custom(torch.sin, lambda dy, x: (1 + (step > %d)) * dy * x.cos())
for step in range(60):
    train(steps=1)
    if step %% %d == 3 %% %d:
        second.zero_grad()
        wrong(later(torch.randn(4, 2))).sum().backward()
        second.step()
"""


@pytest.mark.parametrize(
    ("options", "late", "period"),
    [("--every=10", 25, 1), ("--every=10", 25, 5), ("--steps=2", 0, 5)],
)
def test_every_optimizer_is_audited(audit, script, options, late, period):
    result = audit(options, script(TWO % (late, period, period)))
    assert [x["operator"] for x in result["findings"]] == ["Custom"]
    assert [(x["optimizer"], x["audited"] > 0) for x in result["updates"]] == [
        ("SGD", True),
        ("Adam", True),
    ]
    assert "by the Adam of later.weight" in result["summary"]


@pytest.mark.parametrize(
    ("middle", "where", "operator"),
    [("h / 0 * 0", "the loss", "aten.div"), ("h + (0 * h).sqrt()", "0.weight", "aten.sqrt")],
)
def test_a_nan_between_audited_steps_is_found_and_then_named(
    audit, script, middle, where, operator
):
    path = script(f"train(steps=37)\ntrain(lambda h: {middle}, 1)\ntrain(steps=70)")
    [found] = audit("--every", 100, path)["findings"]
    assert (found["step"], found["where"]) == (37, where)
    again = audit(*found["cause"].partition("conformance audit ")[2].split())["findings"][0]
    assert (again["step"], again["operator"]) == (37, operator)


def test_a_start_beyond_the_scripts_end_is_an_error(audit, script):
    assert "lower --from" in audit("--from", 5, script("train()"))["error"]


@SLOW
@pytest.mark.parametrize(
    ("share", "headline"), [("h[:1, :1]", "float32"), ("h.repeat(99, 1)", "bfloat16")]
)
def test_the_headline_has_the_precision_of_most_of_the_work(script, share, headline):
    path = script(f"train(lambda h: h + {share}.bfloat16().sin().cos().mean())")
    text = conformance("audit", "--python", python_for("torch"), path).stdout
    assert f"/ {headline}: conforms" in text
    assert "an error of 0.1%" not in text


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        pytest.param(x, y, marks=[] if (x, y) == ("torch", "large_means") else [SLOW])
        for x in FRAMEWORKS
        for y in NAMES
    ],
)
def test_no_spoilt_result_conforms(audit, framework, name):
    if framework == "torch":
        result, lines = spoil(audit, framework, name)
    else:
        with audits(framework) as other:
            result, lines = spoil(other, framework, name)
    assert (result["verdict"], len(lines) > 100) == ("conforms", True)
    assert [x for x in lines if is_missed(x) and x["error"] > sharp_error("float32")] == []
