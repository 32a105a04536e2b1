"""Kernels that the dispatcher cannot see: their writes are noticed, and their results judged."""

import shutil
import subprocess
from textwrap import dedent, indent

import pytest

from audit_cases import assert_found, assert_sharp
from benchmarks.audit.kernels import CONTROLS, FAULTS, LIGER
from benchmarks.audit.trial import SCRIPTS, audits
from support import python_for

SLOW = pytest.mark.slow
TRITON = SCRIPTS / "triton_kernels.py"
RAW = """
import ctypes, numpy as np
def raw(x):
    '''Its memory, as a C kernel gets it.'''
    assert x.dtype == torch.float32 and x.is_contiguous(), "only what the script gives"
    return np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr()))
def kernel(formula):
    def launch(*inputs):
        y = torch.empty_like(inputs[0])
        raw(y)[:] = formula(*(raw(x) for x in inputs))
        return y
    return launch
"""
WAVE = """
wave = custom(
    kernel(lambda x: np.sin(x) * x),
    lambda dy, x: kernel(lambda dy, x: %s * dy * (np.sin(x) + x * np.cos(x)))(dy.contiguous(), x),
)
train(wave)
"""


def quick_only(names, *quick):
    return [pytest.param(x, marks=() if x in quick else SLOW) for x in names]


@pytest.fixture
def with_raw(script):
    return lambda code: script(RAW + dedent(code))


@pytest.fixture
def reference(tmp_path):
    def write(body, name="Custom"):
        (path := tmp_path / "meant.py").write_text(f"import torch\ndef meant(x):\n    {body}\n")
        return f"--reference={name}={path}:meant"

    return write


@pytest.mark.parametrize("name", quick_only(FAULTS, "gate tail", "norm fixed_eps", "loss unscaled"))
def test_a_fault_in_a_triton_kernel_is_placed_and_explained(audit, name):
    assert_found(audit("--in-place", TRITON, *name.split()), FAULTS[name])


@pytest.mark.parametrize("name", quick_only(CONTROLS, "norm float16"))
def test_a_right_triton_kernel_conforms(audit, name):
    assert_sharp(audit("--in-place", TRITON, *name.split()))


@pytest.mark.parametrize("name", quick_only(LIGER))
def test_a_kernel_of_ligers_conforms_with_no_flag(audit, name):
    assert_sharp(audit("--in-place", "--steps=2", SCRIPTS / "liger.py", name))


@SLOW
@pytest.mark.parametrize("words", ["tensorwise", "rowwise bfloat16"])
def test_emulated_float8_training_conforms(audit, words):
    assert_sharp(audit("--in-place", SCRIPTS / "float8.py", *words.split()))


def test_an_unknown_kernel_is_unjudged_and_gets_its_flag(audit, with_raw):
    result = audit(with_raw(WAVE % 1))
    assert (result["verdict"], result["coverage"]["backward"]["unjudged"]) == ("inconclusive", 0)
    assert "--reference Custom=FILE.py:FUNCTION" in result["doubt"]


def test_an_unknown_kernels_backward_is_still_held_to_its_forward(audit, with_raw):
    [finding] = audit(with_raw(WAVE % 1.01))["findings"]
    assert (finding["phase"], finding["operator"]) == ("backward", "Custom")
    assert "scaled by 1.01" in finding["cause"]


def test_a_reference_decides_both_directions(audit, with_raw, reference):
    path, right = with_raw(WAVE % 1), "return x.float().sin() * x.float()"
    assert_sharp(audit(reference(right), path))
    first = audit(reference(right + " * 1.0001"), path)["findings"][0]
    assert (first["phase"], first["cause"].partition(";")[0]) == (
        "forward",
        "it is not its reference",
    )
    [finding] = audit(reference("return x.detach().sin() * x"), path)["findings"]
    assert finding["phase"] == "backward"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("import __main__; return __main__.wave(x)", "calls a custom kernel itself"),
        ("import numpy; return torch.tensor(numpy.sin(x.numpy()) * x.numpy())", "outside PyTorch"),
        pytest.param("return x[:1]", "gives the shapes [(1, 32)]", marks=SLOW),
        pytest.param("return y", "NameError", marks=SLOW),
    ],
)
def test_a_reference_that_proves_nothing_passes_nothing(audit, with_raw, reference, body, reason):
    result = audit(reference(body), with_raw(WAVE % 1))
    assert result["verdict"] == "inconclusive"
    assert reason in result["doubt"]


def test_a_reference_is_checked_before_the_script_runs(command, tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit('it ran')")
    for text, reason in [("Custom", "write NAME=FILE.py"), ("Custom=no.py:f", "there is no file")]:
        status, output = command("audit", "--reference", text, "train.py")
        assert (status, reason in output) == (2, True)


OPERATOR = """
def waved(x: torch.Tensor) -> torch.Tensor:
    return kernel(lambda x: np.sin(x) * x)(x)
wave = torch.library.custom_op("mine::wave", waved, mutates_args=())
wave.register_fake(torch.empty_like)
wave.register_autograd(
    lambda context, dy: %s * dy * ((x := context.saved_tensors[0]).sin() + x * x.cos()),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
train(%s)
"""


@pytest.mark.parametrize(
    "how",
    [
        "wave",
        pytest.param("torch.compile(lambda x: wave(x).tanh(), backend='aot_eager')", marks=SLOW),
    ],
)
def test_an_operator_is_held_to_its_reference(audit, with_raw, reference, how):
    flag = reference("return x.sin() * x", "mine::wave")
    assert "--reference mine.wave=" in audit(with_raw(OPERATOR % (1, how)))["doubt"]
    assert_sharp(audit(flag, with_raw(OPERATOR % (1, how))))
    finding = audit(flag, with_raw(OPERATOR % (1.01, how)))["findings"][0]
    assert (finding["phase"], finding["operator"]) == ("backward", "mine.wave")


def test_a_reference_that_matches_nothing_gets_a_notice(audit, script, reference):
    assert (
        "--reference Custom matched nothing" in audit(reference("x"), script("train()"))["notices"]
    )


ADAM = """
class %s(torch.optim.Optimizer):
    def step(self):
        for x in self.param_groups[0]["params"]:
            state = self.state[x]
            state["step"] = count = state.get("step", 0) + 1
            m = raw(state.setdefault("exp_avg", torch.zeros_like(x)))
            v = raw(state.setdefault("exp_avg_sq", torch.zeros_like(x)))
            m[:], v[:] = 0.9 * m + 0.1 * raw(x.grad), 0.999 * v + 0.001 * raw(x.grad) ** 2
            raw(x)[:] -= 0.01 * m / %s / (np.sqrt(v / (1 - 0.999**count)) + 1e-8)
train(optimizer=%s(model.parameters(), {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8}))
"""
CORRECTED = "(1 - 0.9**count)"
IN_PLACE = """
def doubled(x):
    raw(x)[:] *= 2
    return x
"""
CLOBBERS = """
def squared(x):
    y = kernel(np.square)(x)
    raw(x)[:] *= 2
    return y
square = custom(squared, lambda dy, slope: dy * slope)
train(%s)
"""
EXTRA = """
class Both(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        context.mark_non_differentiable(other := kernel(np.cos)(x))
        return kernel(np.square)(x), other
    backward = staticmethod(lambda context, dy, _: 2 * dy * context.saved_tensors[0])
train(lambda h: %s)
"""
REUSES = """
square = custom(torch.square, lambda dy, x: (np.multiply(raw(dy), 2 * raw(x), raw(dy)), dy)[1])
train(%s)
"""
DEAD = """
relu = custom(kernel(lambda x: np.maximum(x, 0)), lambda dy, x: dy * ((x > 0) + leak(x)))
leak = lambda x: %s * bool((x < 0).all())
train(lambda h: relu(h) + relu(-h.abs() - 1))
"""
WRITES = {
    "activation": (IN_PLACE + "train(doubled)", "differs", "autograd does not see"),
    "large activation": (
        IN_PLACE + "train(lambda h: (y := h.repeat(99, 1), doubled(y[700:701]))[0].tanh())",
        "differs",
        "autograd does not see",
    ),
    "permuted": (
        "train(lambda h: (np.random.shuffle(raw(y := h.repeat(99, 1))[:9]), y)[1])",
        "differs",
        "autograd does not see",
    ),
    "mask": ("train(lambda h: h * kernel(np.sign)(h.detach()))", "inconclusive", "unseen_write"),
    "whole numbers": (
        """def middle(h):
            raw(scale := torch.empty(32))[:] = 2
            return h * scale
train(middle)""",
        "inconclusive",
        "unseen_write",
    ),
    "whole numbers, on one line": (
        "train(lambda h: h * (raw(s := torch.empty(32)).fill(2), s)[1])",
        "inconclusive",
        "unseen_write",
    ),
    "gradient that should be zero": (DEAD % 0, "conforms", ""),
    "gradient that should be zero, leaking": (DEAD % 1e-3, "differs", "not the derivative"),
    "overwritten gradient": (REUSES % "square", "conforms", ""),
    "overwritten gradient, shared": (
        REUSES % "lambda h: square(h) + h",
        "differs",
        "another branch",
    ),
    "overwritten gradient, viewed": (
        REUSES % "lambda h: square(h.view(-1)).view_as(h) + h",
        "differs",
        "another branch",
    ),
    "overwritten gradient, used before": (REUSES % "lambda h: square(h) + h.sin()", "conforms", ""),
    "overwritten gradient, added before": (
        REUSES % "lambda h: (square(h) + h) * h",
        "conforms",
        "",
    ),
    "gradient overwritten in sight": (
        "train(lambda h: custom(torch.square, lambda dy, x: dy.mul_(2 * x))(h) + h)",
        "differs",
        "another branch",
    ),
    "weight": (
        IN_PLACE + "for _ in range(3): train(steps=1); doubled(model[0].bias)",
        "inconclusive",
        "unseen_write",
    ),
    "gradient": (
        IN_PLACE
        + "model[0].bias.register_post_accumulate_grad_hook(lambda x: [doubled(x.grad), None][1])\n"
        + "train()",
        "inconclusive",
        "a parameter's gradient",
    ),
    "empty grid": (
        "train(custom(torch.zeros_like, lambda dy, x: torch.zeros_like(x)))",
        "inconclusive",
        "--reference",
    ),
    "through NumPy": (
        "sine = lambda x: torch.tensor(np.sin(x.detach().numpy()))\n"
        "train(custom(sine, lambda dy, x: dy * x.cos()))",
        "inconclusive",
        "--reference",
    ),
    "clamped": (
        "capped = kernel(lambda x: np.minimum(x, 0.9) ** 2)\n"
        "train(custom(capped, lambda dy, x: 2 * dy * x * (x < 0.9)))",
        "inconclusive",
        "--reference",
    ),
    "overwritten input": (CLOBBERS % "square", "conforms", ""),
    "overwritten input, read": (
        CLOBBERS % "lambda h: square(h) + h",
        "differs",
        "overwrites its x",
    ),
    "further output": (EXTRA % "Both.apply(h)[0]", "conforms", ""),
    "further output, used": (EXTRA % "torch.mul(*Both.apply(h))", "inconclusive", "does not give"),
    "fused Adam": (ADAM % ("FusedAdam", CORRECTED, "FusedAdam"), "conforms", ""),
    "fused Adam, wrong": (ADAM % ("FusedAdam", 1, "FusedAdam"), "differs", "bias correction"),
    "fused, unknown": (ADAM % ("Fused", CORRECTED, "Fused"), "inconclusive", "a custom kernel"),
    "inference": (
        """square = custom(kernel(np.square), lambda dy, x: 2 * dy * x)
def middle(h):
    with torch.inference_mode():
        y = square(h.repeat(99, 1) + 1).mean()
    return h * y.clone()
train(middle)""",
        "conforms",
        "",
    ),
    "teacher": (
        """wrong = custom(kernel(lambda x: np.square(x) * (np.arange(x.size) < 64)), None)
def middle(h):
    with torch.no_grad():
        y = wrong(h[:3] + 1).mean()
    return h * y
train(middle)""",
        "differs",
        "where a block ends",
    ),
    "refilled batch": (
        """buffer = torch.empty(16, 32)
def middle(h):
    buffer.numpy()[:] = np.random.rand(16, 32)
    return h + buffer
train(middle)""",
        "conforms",
        "",
    ),
}


@pytest.mark.parametrize("name", quick_only(WRITES, *list(WRITES)[::2]))
def test_a_write_that_was_not_seen_is_never_taken_for_a_constant(audit, script, name):
    code, verdict, text = WRITES[name]
    result = audit("--in-place", script(RAW + code))
    said = " ".join([result["doubt"], *(x["cause"] for x in result["findings"])])
    assert (result["verdict"], text in said) == (verdict, True), said


C_SOURCE = """
#include <math.h>
void silu(const float *x, float *y, long n) { while (n--) y[n] = x[n] / (1 + expf(-x[n])); }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_c_kernel_gets_only_the_float32_that_it_was_written_for(audit, script, tmp_path, factor):
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-lm", "-o", tmp_path / "silu.so"]
    subprocess.run(compiler, input=C_SOURCE, text=True, check=True)
    result = audit(
        script(f"""
            import ctypes
            compiled = ctypes.CDLL({str(tmp_path / "silu.so")!r}).silu
            def silu(x):
                if x.dtype != torch.float32 or x.stride() != (1, 16):
                    import os; os.abort()
                y = torch.empty_like(x)
                compiled(*map(ctypes.c_void_p, (x.data_ptr(), y.data_ptr(), x.numel())))
                return y
            slope = lambda dy, x: {factor} * dy * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
            train(lambda h: custom(silu, slope)(h.T.contiguous().T))
        """)
    )
    assert (result["verdict"], result["steps"]) == ("conforms" if factor == 1 else "differs", 3)


FUNCTIONS = """
import numpy as np, sys
{head}
class Custom({base}):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return {make}(np.sin(x.numpy()) * x.numpy())
    @staticmethod
    def backward(context, dy):
        x = {saved}[0]
        return dy * (x.sin() + x * x.cos())
def meant(x):
    return x.sin() * x * float(sys.argv[1])
model = framework.nn.Linear(4, 3)
for _ in range(2):
    Custom.apply(model({make}(np.random.rand(5, 4).astype("float32")))).sum().backward()
"""
WORDS = {
    "paddle": {
        "head": "import paddle as framework",
        "base": "framework.autograd.PyLayer",
        "make": "framework.to_tensor",
        "saved": "context.saved_tensor()",
    },
    "oneflow": {
        "head": "import conformance_oneflow._libraries, oneflow as framework",
        "base": "framework.autograd.Function",
        "make": "framework.tensor",
        "saved": "context.saved_tensors",
    },
}


@pytest.mark.parametrize("framework", ["paddle", pytest.param("oneflow", marks=SLOW)])
def test_the_other_frameworks_kernels_need_a_meaning_too(tmp_path, framework):
    python_for(framework)
    (path := tmp_path / "train.py").write_text(FUNCTIONS.format(**WORDS[framework]))
    with audits(framework) as audit:
        assert "--reference Custom=" in audit("--in-place", path, 1)["doubt"]
        flags = "--in-place", f"--reference=Custom={path}:meant"
        assert_sharp(audit(*flags, path, 1))
        assert audit(*flags, path, 1.001)["findings"][0]["phase"] == "forward"


@SLOW
def test_a_block_takes_references_as_functions(with_raw):
    start = "import conformance\nmeant = {'Custom': lambda x: x.sin() * x}\n"
    start += "with conformance.audit(references=meant):"
    path = with_raw(start + indent(WAVE % 1, "    "))
    subprocess.run([python_for("torch"), path], check=True)
