"""Stopping a process tree at chosen system calls, with Linux's ptrace and seccomp.

Neither needs a privilege. The kernel kills the tree if this process ends, however it ends.
"""

import ctypes
import errno
import os
import platform
import signal
import struct
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

_CONT, _SYSCALL, _GETREGSET, _SETREGSET, _SEIZE, _LISTEN = 7, 24, 0x4204, 0x4205, 0x4206, 0x4208
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
"""TRACESYSGOOD, TRACEFORK, TRACEVFORK, TRACECLONE, TRACEEXEC, TRACESECCOMP and EXITKILL."""
_EVENT_SECCOMP, _EVENT_STOP = 7, 128
_RETURNING = signal.SIGTRAP | 0x80
_NT_PRSTATUS, _NT_ARM_SYSTEM_CALL = 1, 0x404
_ONLY_TRACEES = -0x80000000
"""waitpid's __WCLONE, which leaves this process's ordinary children alone."""
_RED_ZONE = 128
"""The bytes below the stack pointer that a function may be using."""
_WORD = 2**64


class Machine(NamedTuple):
    """A processor's seccomp identifier, and the positions of its registers."""

    audit_arch: int
    registers: int
    number: int
    arguments: tuple[int, ...]
    result: int
    stack: int


_MACHINES = {
    "x86_64": Machine(0xC000003E, 27, 15, (14, 13, 12, 7, 9, 8), 10, 19),
    "aarch64": Machine(0xC00000B7, 34, 8, (0, 1, 2, 3, 4, 5), 0, 31),
}


class CannotTrace(Exception):
    """This system does not allow it. The message says why."""


@dataclass
class Call:
    """A system call that is about to run. A handler may change the last three fields."""

    thread: int
    stack: int
    number: int
    arguments: list[int]
    result: int | None = None
    """What the caller gets in place of the call's own result."""

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    def read(self, address: int, size: int) -> bytes:
        """Less than `size` if the mapped memory ends first."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.thread}/mem", "r+b", buffering=0) as memory:
            if os.pwrite(memory.fileno(), data, address) < len(data):
                raise OSError(errno.EFAULT, "not mapped")

    def point_at(self, position: int, data: bytes) -> None:
        """Make an argument the address of `data`, which goes onto the caller's stack."""
        self.stack = (self.stack - len(data)) // 16 * 16
        self.write(self.stack, data)
        self.arguments[position] = self.stack


def machine_name() -> str:
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        raise CannotTrace(f"it needs Linux on {' or '.join(_MACHINES)}")
    return platform.machine()


class Tracer:
    """Gives each call numbered in `traced` to `handle`. Those in `refused` fail with ENOSYS."""

    def __init__(
        self, handle: Callable[[Call], None], traced: Collection[int], refused: Collection[int]
    ) -> None:
        self._machine, self._handle = _MACHINES[machine_name()], handle
        self._filter = _seccomp_filter(self._machine, traced, refused)
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._libc.ptrace.argtypes = [ctypes.c_long] * 4
        self._libc.prctl.argtypes = [ctypes.c_long] * 5
        self._threads: set[int] = set()
        self._changed: dict[int, tuple[list[int], int | None]] = {}
        """For each thread in a changed call: its registers before, and any result to give it."""

    def run(self, fork: Callable[[Callable[[], None]], int]) -> int:
        """Trace a process to its end, kill what it left running, and return its exit status.

        `fork` starts the process, which first calls the function that `fork` is given.
        """
        (wait, release), (complaint, complain) = os.pipe(), os.pipe()

        def confine() -> None:
            os.close(release)
            if not os.read(wait, 1):
                os._exit(1)
            try:
                self._install_filter()
            except OSError as error:
                os.write(complain, f"seccomp failed: {error.strerror}".encode())
                os._exit(1)

        child = fork(confine)
        os.close(wait)
        os.close(complain)
        with open(complaint, "rb") as complaints, open(release, "wb", buffering=0) as start:
            try:
                self._ptrace(_SEIZE, child, 0, _OPTIONS)
            except OSError as error:
                start.close()
                os.waitpid(child, 0)
                raise CannotTrace(f"ptrace failed: {error.strerror}") from None
            self._threads.add(child)
            with self._ended_by_interrupt(child):
                try:
                    start.write(b"!")
                    status = self._follow(child)
                finally:
                    self._kill_all()
            if reason := complaints.read():
                raise CannotTrace(reason.decode())
        return status

    @contextmanager
    def _ended_by_interrupt(self, child: int) -> Iterator[None]:
        """Raised at once, a KeyboardInterrupt could lose a stopped thread, which nothing ends."""
        received = []

        def interrupt(number: int, _: Any) -> None:
            received.append(number)
            if child in self._threads:
                with suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)

        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is signal.default_int_handler:
                    stack.callback(signal.signal, number, signal.signal(number, interrupt))
            yield
        if received:
            raise KeyboardInterrupt

    def _install_filter(self) -> None:
        set_no_new_privs, set_seccomp, filter_mode = 38, 22, 2
        code = ctypes.create_string_buffer(self._filter)
        header = struct.pack("HP", len(self._filter) // 8, ctypes.addressof(code))
        program = ctypes.create_string_buffer(header)
        _checked(self._libc.prctl(set_no_new_privs, 1, 0, 0, 0))
        _checked(self._libc.prctl(set_seccomp, filter_mode, ctypes.addressof(program), 0, 0))

    def _follow(self, child: int) -> int:
        while True:
            thread, status = os.waitpid(-1, _ONLY_TRACEES)
            if os.WIFSTOPPED(status):
                self._threads.add(thread)
                with suppress(ProcessLookupError):  # It was killed while it stood still.
                    self._resume(thread, os.WSTOPSIG(status), status >> 16)
            else:
                self._threads.discard(thread)
                if thread == child:
                    return os.waitstatus_to_exitcode(status)

    def _kill_all(self) -> None:
        with suppress(ChildProcessError):
            while True:
                while self._threads:
                    with suppress(ProcessLookupError):
                        os.kill(self._threads.pop(), signal.SIGKILL)
                thread, status = os.waitpid(-1, _ONLY_TRACEES)
                if os.WIFSTOPPED(status):
                    self._threads.add(thread)

    def _resume(self, thread: int, stop: int, event: int) -> None:
        changed = self._changed.pop(thread, None)
        if event == _EVENT_SECCOMP:
            self._ptrace(_SYSCALL if self._enter(thread) else _CONT, thread, 0, 0)
        elif event == _EVENT_STOP and stop != signal.SIGTRAP:
            self._ptrace(_LISTEN, thread, 0, 0)  # Job control, as by Ctrl-Z.
        elif stop == _RETURNING and changed:
            self._leave(thread, *changed)
            self._ptrace(_CONT, thread, 0, 0)
        else:
            self._ptrace(_CONT, thread, 0, 0 if event else stop)

    def _enter(self, thread: int) -> bool:
        """Returns whether the handler changed the call."""
        machine, registers = self._machine, self._registers(thread)
        number, arguments = registers[machine.number], [registers[i] for i in machine.arguments]
        call = Call(thread, registers[machine.stack] - _RED_ZONE, number, list(arguments))
        self._handle(call)
        if (call.number, call.arguments, call.result) == (number, arguments, None):
            return False
        self._changed[thread] = list(registers), call.result
        registers[machine.number] = call.number
        for position, value in zip(machine.arguments, call.arguments, strict=True):
            registers[position] = value
        self._transfer(_SETREGSET, thread, _NT_PRSTATUS, registers)
        if machine is _MACHINES["aarch64"]:
            self._transfer(_SETREGSET, thread, _NT_ARM_SYSTEM_CALL, (ctypes.c_int * 1)(call.number))
        return True

    def _leave(self, thread: int, before: list[int], result: int | None) -> None:
        """A caller relies on its argument registers being as it left them."""
        machine, registers = self._machine, self._registers(thread)
        returned = registers[machine.result] if result is None else result % _WORD
        for position in (machine.number, *machine.arguments):
            registers[position] = before[position]
        registers[machine.result] = returned
        self._transfer(_SETREGSET, thread, _NT_PRSTATUS, registers)

    def _registers(self, thread: int) -> "ctypes.Array[ctypes.c_uint64]":
        registers = (ctypes.c_uint64 * self._machine.registers)()
        self._transfer(_GETREGSET, thread, _NT_PRSTATUS, registers)
        return registers

    def _transfer(self, request: int, thread: int, kind: int, data: "ctypes.Array[Any]") -> None:
        iovec = (ctypes.c_size_t * 2)(ctypes.addressof(data), ctypes.sizeof(data))
        self._ptrace(request, thread, kind, ctypes.addressof(iovec))

    def _ptrace(self, request: int, thread: int, address: int, data: int) -> None:
        _checked(self._libc.ptrace(request, thread, address, data))


def _checked(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _seccomp_filter(machine: Machine, traced: Collection[int], refused: Collection[int]) -> bytes:
    """A classic BPF program. Calls of another instruction set are refused, as 32-bit ones are."""
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, trace, refuse = 0x7FFF0000, 0x7FF00000, 0x00050000 | errno.ENOSYS
    number_at, arch_at, first_x32_number = 0, 4, 0x40000000
    program = [(load, 0, 0, arch_at), (if_equal, 1, 0, machine.audit_arch), (answer, 0, 0, refuse)]
    program += [(load, 0, 0, number_at)]
    program += [(if_at_least, 0, 1, first_x32_number), (answer, 0, 0, refuse)]
    for numbers, action in ((traced, trace), (refused, refuse)):
        for number in numbers:
            program += [(if_equal, 0, 1, number), (answer, 0, 0, action)]
    program.append((answer, 0, 0, allow))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
