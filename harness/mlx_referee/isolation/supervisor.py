"""The trusted parent of a sandboxed tree, or of pip. It is a process outside the sandbox.

It kills the whole tree when the command ends, or when the referee's end of the lifeline closes.
The kernel closes that end however the referee dies, so nothing outlives a run, frozen or not.
"""

import ctypes
import errno
import json
import os
import resource
import signal
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypedDict

CANNOT_START = 127

_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2

# By processor: its number in seccomp, and that of the system call sched_setaffinity.
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_SCHED_SETAFFINITY = {"x86_64": 203, "aarch64": 122}

# A seccomp filter's operations, the fields that it can load, and what it can return.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06
_CALL_FIELD = 0
_ARCHITECTURE_FIELD = 4
_FIRST_X32_CALL = 1 << 30
_ALLOW = 0x7FFF0000
_SKIP_WITH_ERRNO = 0x00050000


class KernelCaps(TypedDict):
    """The caps that the kernel enforces, between two of the referee's checks."""

    tasks: int
    cores: list[int]
    file_bytes: int


class SupervisorSpec(TypedDict):
    """The supervisor's one argument, as JSON."""

    argv: list[str]
    env: dict[str, str] | None
    """The command's whole environment. With None, it inherits the supervisor's."""
    command_descriptors: list[int]
    """The descriptors that only the command may keep open."""
    lifeline: int
    cgroup: str | None
    caps: KernelCaps | None


def supervise(spec: SupervisorSpec) -> int:
    """Run the command, and return its exit code. 128 + n stands for signal n."""
    if sys.platform == "linux":
        # Orphans come to this process instead of init, so a daemon stays in the tree.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child = os.fork()
    if child == 0:
        _become_command(spec)
    with suppress(OSError):
        os.setpgid(child, child)
    for descriptor in spec["command_descriptors"]:
        os.close(descriptor)
    lifeline_cut = threading.Event()
    threading.Thread(target=_kill_when_cut, args=(spec, child, lifeline_cut), daemon=True).start()

    status = _wait_for(child)
    with suppress(ChildProcessError):  # it is raised once no child is left
        while True:
            _kill_tree(child, spec["cgroup"])
            os.wait()
    if spec["cgroup"] and lifeline_cut.is_set():  # otherwise the referee still has it open
        with suppress(OSError):
            Path(spec["cgroup"]).rmdir()
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _wait_for(child: int) -> int:
    """Return the child's status once it has ended. Reap the orphans that end before it."""
    while True:
        pid, status = os.wait()
        if pid == child:
            return status


def _become_command(spec: SupervisorSpec) -> NoReturn:
    try:
        os.close(spec["lifeline"])
        os.setpgid(0, 0)
        if spec["cgroup"]:
            Path(spec["cgroup"], "cgroup.procs").write_text("0")
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
            signal.signal(number, signal.SIG_DFL)
        if spec["caps"]:
            _apply_caps(spec["caps"])
        env = os.environ if spec["env"] is None else spec["env"]
        os.execve(spec["argv"][0], spec["argv"], env)
    except OSError as error:
        print(f"cannot start {spec['argv'][0]}: {error}", file=sys.stderr)
    finally:
        os._exit(CANNOT_START)


def _apply_caps(caps: KernelCaps) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_FSIZE, (caps["file_bytes"], caps["file_bytes"]))
    with suppress(OSError, ValueError):  # it counts all of the user's tasks, and spares root
        most = _tasks_on_the_machine() + caps["tasks"]
        resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
    with suppress(OSError):  # if memory runs out between two checks, the worker dies first
        Path("/proc/self/oom_score_adj").write_text("1000")
    if caps["cores"]:
        _pin(caps["cores"])


def _tasks_on_the_machine() -> int:
    fields = Path("/proc/loadavg").read_text().split()
    _runnable, existing = fields[3].split("/")
    return int(existing)


def _pin(cores: list[int]) -> None:
    """Hold this process and its children to these cores. Asking for others then does nothing."""
    if sys.platform != "linux":
        return
    os.sched_setaffinity(0, cores)
    machine = os.uname().machine
    if machine in _ARCHITECTURES:
        _install_filter(_ignoring_affinity(machine))


def _ignoring_affinity(machine: str) -> list[bytes]:
    """Build a seccomp filter under which sched_setaffinity succeeds, and does nothing.

    Another ABI has other numbers, and so has x32. All of their calls go to the last instruction.
    """
    return [
        _instruction(_LOAD, _ARCHITECTURE_FIELD),
        _instruction(_JUMP_IF_EQUAL, _ARCHITECTURES[machine], skip_if_false=5),
        _instruction(_LOAD, _CALL_FIELD),
        _instruction(_JUMP_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_true=3),
        _instruction(_JUMP_IF_EQUAL, _SCHED_SETAFFINITY[machine], skip_if_true=1),
        _instruction(_RETURN, _ALLOW),
        _instruction(_RETURN, _SKIP_WITH_ERRNO | 0),
        _instruction(_RETURN, _SKIP_WITH_ERRNO | errno.ENOSYS),
    ]


def _instruction(
    operation: int, value: int, *, skip_if_true: int = 0, skip_if_false: int = 0
) -> bytes:
    fields = (operation, skip_if_true, skip_if_false, value)
    return struct.pack("HBBI", *fields)


def _install_filter(instructions: list[bytes]) -> None:
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    if not (
        _prctl(_PR_SET_NO_NEW_PRIVS, 1) and _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program)
    ):
        raise OSError("worker.cores needs seccomp, which this kernel refused. Set it to 0.")


def _prctl(option: int, value: int, data: bytes | int = 0) -> bool:
    """Set an option of this process, and say whether the kernel accepted it."""
    result: int = ctypes.CDLL(None).prctl(option, value, data, 0, 0)
    return result == 0


def _kill_when_cut(spec: SupervisorSpec, child: int, lifeline_cut: threading.Event) -> None:
    os.read(spec["lifeline"], 1)
    lifeline_cut.set()
    _kill_tree(child, spec["cgroup"])


def _kill_tree(group: int, cgroup: str | None) -> None:
    if cgroup:
        with suppress(OSError):  # from Linux 5.14 on; no fork can outrun it
            Path(cgroup, "cgroup.kill").write_text("1")
            _kill_group(group)  # the command may not have joined yet
            return
    import psutil  # only here, since it would more than double the time that a start takes

    descendants = psutil.Process().children(recursive=True)
    _kill_group(group)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()


def _kill_group(group: int) -> None:
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    os._exit(supervise(json.loads(sys.argv[1])))
