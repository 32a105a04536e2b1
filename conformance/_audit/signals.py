"""Waiting for a user's real run, so that each signal reaches it exactly once.

Ctrl-C and some schedulers signal every process, and the script then needs no second signal, which
would interrupt its save. Others signal only the command. A process cannot tell which was done, so
an idle witness stands beside the script: if that dies too, the signal went to everyone.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import ExitStack

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_WITNESS = (
    "import resource, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); sys.stdin.read()"
)
_BROADCAST_SECONDS = 0.5
"""How long a sender may take to get from the command to the witness."""


def wait_relaying_signals(child: int) -> int:
    """Returns the child's exit status."""
    with ExitStack() as stack:
        received = _listen(stack)
        witness = _start_witness(stack)
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            number = os.read(received, 1)[0]
            if number == signal.SIGCHLD:
                continue
            try:
                witness.wait(_BROADCAST_SECONDS)
            except subprocess.TimeoutExpired:
                os.kill(child, number)
            else:
                witness = _start_witness(stack)
                # Signals that came while there was no witness are of the same broadcast.
                while select.select([received], [], [], 0)[0]:
                    os.read(received, 1)
    return os.waitstatus_to_exitcode(ended[1])


def _listen(stack: ExitStack) -> int:
    """Returns a pipe that gets each signal's number. One that is ignored, as by nohup, stays so."""
    received, sent = os.pipe()
    stack.callback(os.close, received)
    stack.callback(os.close, sent)
    os.set_blocking(sent, False)
    stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sent))
    relayed = (signal.Signals[name] for name in _RELAYED)
    for number in (signal.SIGCHLD, *(x for x in relayed if signal.getsignal(x) != signal.SIG_IGN)):
        stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
    return received


def _start_witness(stack: ExitStack) -> "subprocess.Popen[bytes]":
    """It ends when its input is closed."""
    command = [sys.executable, "-I", "-S", "-c", _WITNESS]
    silent = subprocess.DEVNULL
    witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=silent, stderr=silent)
    return stack.enter_context(witness)
