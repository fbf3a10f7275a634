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
from typing import Any, NoReturn

_PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 22, 36, 38
_SET_AFFINITY = {"x86_64": (0xC000003E, 203), "aarch64": (0xC00000B7, 122)}
"""By processor: its number in seccomp, and that of the system call sched_setaffinity."""
CANNOT_START = 127


def supervise(spec: dict[str, Any]) -> int:
    if sys.platform == "linux":
        # Orphans come to this process instead of init, so a daemon stays in the tree.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = os.fork()
    if child == 0:
        _become_command(spec)
    with suppress(OSError):
        os.setpgid(child, child)
    for descriptor in spec["pipe"]:
        os.close(descriptor)
    cut = threading.Event()
    threading.Thread(target=_await_cut, args=(spec, child, cut), daemon=True).start()

    while (ended := os.wait())[0] != child:
        pass
    with suppress(ChildProcessError):
        while True:
            _kill_tree(child, spec["cgroup"])
            os.wait()
    if spec["cgroup"] and cut.is_set():  # otherwise the referee still has it open
        with suppress(OSError):
            Path(spec["cgroup"]).rmdir()
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


def _become_command(spec: dict[str, Any]) -> NoReturn:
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


def _apply_caps(caps: dict[str, Any]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_FSIZE, (caps["file_bytes"], caps["file_bytes"]))
    with suppress(OSError, ValueError):  # it counts all of the user's tasks, and spares root
        running = int(Path("/proc/loadavg").read_text().split()[3].split("/")[1])
        resource.setrlimit(resource.RLIMIT_NPROC, (running + caps["tasks"],) * 2)
    with suppress(OSError):  # if memory runs out between two checks, the worker dies first
        Path("/proc/self/oom_score_adj").write_text("1000")
    if caps["cores"]:
        _pin(caps["cores"])


def _pin(cores: list[int]) -> None:
    """Hold this process and its children to these cores. Asking for others then does nothing."""
    if sys.platform != "linux":
        return
    os.sched_setaffinity(0, cores)
    if (machine := os.uname().machine) not in _SET_AFFINITY:
        return
    architecture, number = _SET_AFFINITY[machine]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, error = 0x7FFF0000, 0x00050000
    steps = [  # a seccomp filter: each is an operation, where to jump if true and if false, a value
        (load, 0, 0, 4),
        (if_equal, 0, 5, architecture),  # another ABI has other numbers
        (load, 0, 0, 0),
        (if_at_least, 3, 0, 1 << 30),  # and so has x32
        (if_equal, 1, 0, number),
        (answer, 0, 0, allow),
        (answer, 0, 0, error | 0),
        (answer, 0, 0, error | errno.ENOSYS),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, libc = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None)
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.prctl(
        _PR_SET_SECCOMP, 2, program, 0, 0
    ):
        raise OSError("worker.cores needs seccomp, which this kernel refused. Set it to 0.")


def _await_cut(spec: dict[str, Any], child: int, cut: threading.Event) -> None:
    os.read(spec["lifeline"], 1)
    cut.set()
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
