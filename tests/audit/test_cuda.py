"""What the audit meets only on CUDA, tried with stand-ins on the CPU."""

import subprocess
from pathlib import Path

import pytest

from audit_cases import assert_sharp
from support import python_for

SLOW = pytest.mark.slow
STAND_INS = Path(__file__).parents[1] / "scripts" / "cuda_stand_ins.py"
QUICK = "padded_dropout", "flash", "synchronised_norm"
OPERATORS = {
    "padded_dropout": "aten._scaled_dot_product_efficient_attention",
    "flash": "aten._flash_attention_forward",
    "efficient": "aten._efficient_attention_forward",
    "cudnn": "aten._cudnn_attention_forward",
    "lstm_cell": "aten._thnn_fused_lstm_cell",
    "gru_cell": "aten._thnn_fused_gru_cell",
    "grid_sampler": "aten.cudnn_grid_sampler",
    "synchronised_norm": "aten.batch_norm_stats",
    "scaled_product": "aten._scaled_mm",
    "product_with_dtype": "aten.mm",
    "integer_histogram": "aten.histc",
    "flexible": "torch.compile",
    "distances": "aten._euclidean_dist",
    "bilinear": "aten._trilinear",
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else SLOW) for x in OPERATORS]
)
def test_a_kernel_of_cudas_has_a_reference(audit, name):
    assert_sharp(audit("--in-place", STAND_INS, name))
    findings = audit("--in-place", STAND_INS, name, "wrong")["findings"]
    assert [x["operator"] for x in findings[:1]] == [OPERATORS[name]]


def test_an_audited_backward_pass_has_one_thread_for_all_devices(audit):
    result = audit("--every=2", STAND_INS, "one_backward_thread")
    assert result["output"].split("\n")[:2] == ["threads: False", "threads: True"]


GRAPH = """
import conformance
class Graph:
    def capture_begin(self):
        '''On CUDA, reading a tensor now would raise.'''
        import numpy
        self.read, numpy.from_dlpack = numpy.from_dlpack, None
    def capture_end(self):
        import numpy
        numpy.from_dlpack = self.read
    def replay(self):
        model[0].weight.detach().numpy()[:] *= 0.99
torch.cuda.CUDAGraph = Graph
try:
    with conformance.audit():
        train(steps=1)
        (graph := Graph()).capture_begin()
        train(steps=1)
        graph.capture_end()
        graph.replay()
        graph.replay()
except conformance.CannotJudge as report:
    print(report)
"""


@SLOW
def test_a_cuda_graph_is_captured_in_peace_and_its_replay_is_not_passed(script):
    report = subprocess.check_output([python_for("torch"), script(GRAPH)], text=True)
    assert "CUDAGraph.replay" in report
    assert "own code failed" not in report


@SLOW
@pytest.mark.parametrize("way", ["audit", "assert"])
@pytest.mark.parametrize(
    ("words", "is_right"),
    [
        ("tf32 tf32 1", True),
        ("exact tf32 1", True),
        ("tf32 tf32 1.15", False),
        ("exact ieee 1", False),
        ("exact tf32x3 1", False),
        ("exact exact 1.002", False),
    ],
)
def test_only_a_triton_product_that_is_compiled_to_tf32_may_round_so(way, words, is_right):
    command = [python_for("torch"), STAND_INS.with_name("tf32_kernel.py"), way, *words.split()]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ended.returncode == 0) == is_right, ended.stderr
    assert is_right or "differs from" in ended.stderr
