"""Lowering a Relax module, fused or not, and proving which it was."""

from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax import transform

from conformance import Refused, Setup
from conformance_tvm._profiler import main_of

_LOG_FILES = ("database_workload.json", "database_tuning_record.json")


def host_processor() -> str:
    return str(tvm.target.codegen.llvm_get_system_cpu())


class Compiler:
    def __init__(self, setup: Setup) -> None:
        self._fused, self._folder = setup.mode == "fused", setup.graph_folder
        settings = {"kind": "llvm", "mcpu": host_processor(), "num-cores": setup.threads}
        self._target = tvm.target.Target(settings)
        self._log = _log_folder(setup.options.get("tuning_log", ""))
        self._kernels: list[int] = []
        self._tuned = 0

    def compile(self, module: Any, name: str) -> Any:
        passes = [transform.CanonicalizeBindings(), transform.DeadCodeElimination()]
        module = tvm.transform.Sequential(passes)(module)
        self._dump(f"{name}.relax.py", module)
        passes = [transform.LegalizeOps(), transform.AnnotateTIROpPattern()]
        passes += [
            transform.FoldConstant(),
            *[transform.FuseOps(), transform.FuseTIR()] * self._fused,
        ]
        with self._target:
            module = tvm.transform.Sequential([*passes, transform.DeadCodeElimination()])(module)
            self._dump(f"{name}.tir.py", module)
            if self._log:
                module = transform.MetaScheduleApplyDatabase(self._log)(module)
        self._confirm(module)
        return main_of(relax.build(module, self._target, relax_pipeline="default"))

    def evidence(self) -> str:
        if self._log and not self._tuned:
            raise Refused(
                f"the tuning log in {self._log} fits no kernel. Tune the graphs of this recipe, "
                "dtype and target."
            )
        sizes = ", ".join(map(str, self._kernels))
        tuned = f", {self._tuned} of them from the tuning log" * bool(self._log)
        return (
            f"the VM ran modules of {sizes} {'fused' if self._fused else 'unfused'} kernels{tuned}"
        )

    def _confirm(self, module: Any) -> None:
        kernels = {k.name_hint: x for k, x in module.functions_items() if k.name_hint != "main"}
        if any(name.startswith("fused_") for name in kernels) != self._fused:
            raise Refused(f"fusion was {'not ' * self._fused}applied, against the target's mode.")
        self._kernels.append(len(kernels))
        self._tuned += sum("tirx.is_scheduled" in x.attrs for x in kernels.values())

    def _dump(self, name: str, module: Any) -> None:
        if self._folder:
            Path(self._folder, name).write_text(module.script(show_meta=True), encoding="utf-8")


def _log_folder(given: str) -> str:
    """TVM would make an empty log where there is none."""
    folder = Path(given).parent if Path(given).name in _LOG_FILES else Path(given)
    if given and not all((folder / name).is_file() for name in _LOG_FILES):
        raise Refused(
            f"there is no tuning log in {given}. Name MetaSchedule's work folder, which holds "
            f"{' and '.join(_LOG_FILES)}."
        )
    return str(folder) if given else ""
