"""The frameworks' rank variables: setting them for local ranks, and reading a launcher's."""

import os
import re
import socket
import sys
from contextlib import ExitStack
from dataclasses import dataclass

from conformance._core.errors import CannotJudge

LOOPBACK = "127.0.0.1"
PORT_VARIABLE = "CONFORMANCE_RANK_PORT"
RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_MASTER"),
    *("PADDLE_TRAINER_ENDPOINTS", "PADDLE_CURRENT_ENDPOINT"),
)
_PORT_DISTANCE = 1000
"""From the launcher's port, since Paddle's takes the ones next to it."""


@dataclass(frozen=True)
class Launch:
    """This process as one of those that a framework's launcher started."""

    rank: int
    local_rank: int
    ranks: int
    host: str
    port: int
    """Where rank 0's command waits for the other commands."""
    local_ranks: int = 0
    """How many are on this machine, if the launcher says."""

    @property
    def on_one_machine(self) -> bool:
        """The host is not looked up: many machines resolve their own name to a loopback address."""
        loopback = re.fullmatch(r"localhost|127(\.\d+){3}|::1", self.host, re.IGNORECASE)
        return bool(loopback) or self.local_ranks == self.ranks


def launched() -> bool:
    return first_variable("PADDLE_TRAINERS_NUM", "WORLD_SIZE") not in ("", "1")


def read_launch() -> Launch:
    host, _, port = (
        first_variable("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS").split(",")[0].partition(":")
    )
    host, port = first_variable("MASTER_ADDR") or host, first_variable("MASTER_PORT") or port
    try:
        launch = Launch(
            rank=int(first_variable("PADDLE_TRAINER_ID", "RANK")),
            local_rank=int(first_variable("PADDLE_LOCAL_RANK", "LOCAL_RANK") or 0),
            ranks=int(first_variable("PADDLE_TRAINERS_NUM", "WORLD_SIZE")),
            host=host,
            port=int(first_variable(PORT_VARIABLE) or port_beside(int(port))),
            local_ranks=int(first_variable("PADDLE_LOCAL_SIZE", "LOCAL_WORLD_SIZE") or 0),
        )
        if host and 0 <= launch.rank < launch.ranks and 0 < launch.port < 2**16:
            return launch
    except ValueError:
        pass
    given = (f"{x}={os.environ[x]}" for x in (*RANK_VARIABLES, PORT_VARIABLE) if x in os.environ)
    raise CannotJudge(
        f"a launcher's variables are incomplete or wrong ({', '.join(given)}). Set RANK, "
        "WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or unset them all to run the ranks here."
    )


def port_beside(port: int) -> int:
    return port + _PORT_DISTANCE * (1 if port < 2**16 - _PORT_DISTANCE else -1)


def for_another_run() -> dict[str, str]:
    """Where the same ranks meet again. The launcher's own store still has the first run's keys."""
    if not first_variable("MASTER_PORT") or (
        first_variable("PADDLE_TRAINER_ID") and first_variable("PADDLE_MASTER")
    ):
        return {}
    port = local_variables(1)[0]["MASTER_PORT"]
    return {"MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "False"}


def local_variables(ranks: int) -> list[dict[str, str]]:
    """For each rank, what torch's, OneFlow's and Paddle's launchers would set on one machine."""
    with ExitStack() as stack:
        free = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(ranks + 1)]
        master, *ports = (server.getsockname()[1] for server in free)
    endpoints = [f"{LOOPBACK}:{port}" for port in ports]
    shared = {
        **dict.fromkeys(("WORLD_SIZE", "PADDLE_TRAINERS_NUM"), str(ranks)),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(master),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    return [
        shared
        | dict.fromkeys(("RANK", "LOCAL_RANK", "PADDLE_TRAINER_ID"), str(rank))
        | {"PADDLE_CURRENT_ENDPOINT": endpoint}
        for rank, endpoint in enumerate(endpoints)
    ]


def device_of(device: str, local_rank: int) -> str:
    """Ranks take the devices from the given one on."""
    kind, _, first = device.partition(":")
    return device if kind == "cpu" or not local_rank else f"{kind}:{int(first or 0) + local_rank}"


def first_variable(*names: str) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")
