"""The tasks that ``srun`` starts, which get none of a framework's rank variables."""

import re

from conformance._core.errors import CannotJudge
from conformance._runtime.launcher import (
    LOOPBACK,
    PORT_VARIABLE,
    Launch,
    first_variable,
    port_beside,
)

ALONE = {
    "SLURM_NTASKS": "1",
    "SLURM_STEP_NUM_TASKS": "1",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
_PORTS = range(20000, 30000)
_LAST_STEP = 2**31
"""The steps above it are a batch script or an interactive shell, which run only once."""


def read_launch() -> Launch | None:
    """None unless this is one of several tasks, and no other launcher lies between."""
    task, job, step = (first_variable(f"SLURM_{x}") for x in ("PROCID", "JOB_ID", "STEP_ID"))
    is_step = not job or (step.isdigit() and int(step) < _LAST_STEP)
    is_inner = first_variable("TORCHELASTIC_RUN_ID", "PADDLE_TRAINER_ID") or (
        first_variable("RANK") and first_variable("MASTER_ADDR")
    )
    if not task or not is_step or is_inner:
        return None
    try:
        count = int(first_variable("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1)
        nodes = int(first_variable("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or 1)
        port = _PORTS[(int(job or 0) * 31 + int(step or 0)) % len(_PORTS)]
        port = port_beside(int(given)) if (given := first_variable("MASTER_PORT")) else port
        port, rank = int(first_variable(PORT_VARIABLE) or port), int(task)
    except ValueError as error:
        raise CannotJudge(f"a variable of SLURM's, or a port, is no number: {error}.") from None
    listed = first_variable("SLURM_STEP_NODELIST", "SLURM_NODELIST")
    host = first_variable("MASTER_ADDR") or first_node(listed) or LOOPBACK
    return Launch(rank, 0, count, host, port, count if nodes == 1 else 0) if count > 1 else None


def first_node(listed: str) -> str:
    """Of a list such as ``rack[1-2]-gpu[03,07-09],other``."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", listed).partition(",")[0]
