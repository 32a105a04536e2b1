"""Make a tuning log from a dumped graph: ``python tune_tvm.py GRAPH.tir.py FOLDER TRIALS``."""

import sys
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule

if __name__ == "__main__":
    graph, folder, trials = sys.argv[1:]
    # TVM's parser runs the file, so give it only a graph that you dumped.
    module = tvm.script.from_source(Path(graph).read_text(encoding="utf-8"))
    target = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": 1}
    meta_schedule.relax_integration.tune_relax(
        module,
        {},
        tvm.target.Target(target),
        folder,
        max_trials_global=int(trials),
        num_trials_per_iter=2,
        op_names=["conv2d"],
        # The default of 30 s is too short on a busy machine, and a trial that times out is lost.
        builder=meta_schedule.builder.LocalBuilder(timeout_sec=600),
        cost_model="random",
        strategy="replay-trace",
    )
