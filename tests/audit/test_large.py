"""Large calls, which are judged on their device: every element is, and little goes to the host."""

import json

import pytest

from audit_cases import assert_sharp
from benchmarks.audit.trial import SCRIPTS

SLOW = pytest.mark.slow
LARGE = """
def late(change):
    '''From the second step on, when no piece of the call goes to the host any more.'''
    def spoilt(y):
        return change(y) if y.numel() > 2**15 and len(steps) > 1 else y
    return spoilt
def scaled(y, place, factor=1.003):
    y[place] *= factor
    return y
steps, weight = [], nn.Parameter(torch.randn(32, 1100) / 6)
optimizer = torch.optim.AdamW([*model.parameters(), weight], 0.01)
def middle(h):
    steps.append(0)
    with torch.autocast("cpu", enabled="short" in sys.argv):
        y = F.silu(h.repeat(40, 1) * torch.randn(640, 1) @ weight)
        q = y[:, :1024].reshape(1, 640, 16, 64).transpose(1, 2)
        q, k, v = q[:, :4], q[:, 4:6], q[:, 6:8]
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return y.float().reshape(-1, 32)
%s
train(middle, 2, optimizer)
"""
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
OF_ATTENTION = f"""
right = torch.library.get_kernel("aten::{ATTENTION}_backward", "CPU")
def kernel(keys, *args, **kwargs):
    results = right.call_boxed(keys, *args, **kwargs)
    results[1][0, 1, 600:] *= 1.01
    return results
library.impl("{ATTENTION}_backward", kernel, "CPU", with_keyset=True)
"""
OF_THE_UPDATE = """
right = torch.library.get_kernel("aten::lerp_.Scalar", "CPU")
def kernel(keys, *args):
    return late(lambda y: scaled(y, (31, 99)))(right.call_boxed(keys, *args))
library.impl("lerp_.Scalar", kernel, "CPU", with_keyset=True)
"""
FAULTS = {
    "one element of a product": (
        'spoil("mm", late(lambda y: scaled(y, divmod(int(y.argmax()), y.shape[1]))))',
        ("forward", "aten.mm"),
    ),
    "two equal errors": (
        'spoil("mm", late(lambda y: y + 0.01 * torch.isin(torch.arange(y.shape[1]), pair)))\n'
        "pair = torch.tensor([0, 34])",
        ("forward", "aten.mm"),
    ),
    "a last column": (
        'spoil("silu", late(lambda y: scaled(y, (..., -1))))',
        ("forward", "aten.silu"),
    ),
    "a gradient's row": (
        'spoil("silu_backward", late(lambda y: scaled(y, 333)))',
        ("backward", "aten.silu"),
    ),
    "a product's gradient": (
        'spoil("mm", late(lambda y: scaled(y, 7) if len(y) == 32 else y))',
        ("backward", "aten.mm"),
    ),
    "shared keys' gradient": (OF_ATTENTION, ("backward", f"aten.{ATTENTION}")),
    "one element of a mean": (OF_THE_UPDATE, ("update", "AdamW")),
    "every dtype": (
        'library.impl("silu", lambda x: x * x.sigmoid() * 1.0001, "CPU")',
        ("forward", "aten.silu"),
    ),
}


@pytest.mark.parametrize("words", [(), pytest.param(("short",), marks=SLOW)])
def test_right_large_calls_conform(audit, script, words):
    assert_sharp(audit("--in-place", script(LARGE % ""), *words))


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x.startswith("one") else SLOW) for x in FAULTS]
)
def test_a_small_part_of_a_large_result_is_found_wrong(audit, script, name):
    code, place = FAULTS[name]
    findings = audit("--in-place", script(LARGE % code))["findings"]
    assert [(x["phase"], x["operator"]) for x in findings[:1]] == [place]


@SLOW
def test_a_zeroed_row_of_a_short_product_is_found(audit, script):
    code = 'spoil("mm", late(lambda y: zeroed(y, 17)))'
    finding = audit("--in-place", script(LARGE % code), "short")["findings"][0]
    assert (finding["operator"], "[17, :" in finding["cause"]) == ("aten.mm", True)


def test_a_large_input_that_is_overwritten_before_its_backward_is_found(audit, script):
    result = audit(
        script("""
            def middle(h):
                y = (x := h.repeat(99, 1)).sin()
                x.data[5] += 1
                return y
            train(middle)
        """)
    )
    assert "overwritten between forward and backward" in result["findings"][0]["cause"]


@SLOW
def test_under_a_hundredth_of_a_steps_bytes_go_to_the_host(audit):
    words = SCRIPTS / "crossing.py", SCRIPTS / "fine_tuning.py", "small", 8, 1024, 2
    result = audit("--in-place", "--steps=2", *words)
    assert_sharp(result)
    counts = [json.loads(x) for x in result["output"].splitlines() if "touched" in x]
    assert [0 < x["crossed"] < 0.01 * x["touched"] for x in counts] == [True, True]


MEMORY = """
import resource
size = int(open("/proc/self/statm").read().split()[0]) * 4096
resource.setrlimit(resource.RLIMIT_AS, (size + %d * 2**20,) * 2)
"""


@SLOW
def test_attention_needs_no_room_for_its_scores(audit, script):
    """They would take 1.1 GiB for each head."""
    code = """
def middle(h):
    q = (h.repeat(750, 1) * torch.randn(12000, 1)).view(1, 12000, 4, 8).transpose(1, 2)
    y = F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], is_causal=True, enable_gqa=True)
    return y.reshape(-1, 32)
train(middle, 1)
"""
    assert_sharp(audit("--in-place", script(MEMORY % 700 + code)))


@SLOW
@pytest.mark.parametrize("factor", [1, 1.002])
def test_a_compiled_graph_is_replayed_by_segments(audit, script, factor):
    code = f"""
def backend(graph, _):
    def run(*args):
        [y] = graph(*args)
        return [y.detach() + {factor} * (y - y.detach())]
    return run
@torch.compile(backend=backend)
def middle(h):
    x = h.repeat(2048, 1)
    for _ in range(12):
        x = (x * 0.5).sin() + x.sum(1, keepdim=True) / 64
    return x[:16]
train(middle, 1)
"""
    result = audit("--in-place", script(code))
    assert result["verdict"] == ("conforms" if factor == 1 else "differs"), result["doubt"]


@SLOW
@pytest.mark.parametrize("tokens", [128, 2048])
def test_a_llama_conforms_in_bfloat16(audit, tokens):
    words = SCRIPTS / "fine_tuning.py", "small", 1, tokens, 1, "bfloat16"
    assert_sharp(audit("--in-place", "--steps=1", *words))
