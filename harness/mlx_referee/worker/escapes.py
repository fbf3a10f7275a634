"""The role that tries to leave the sandbox. It aims only at targets that the self-test made."""

import ctypes
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_CTL_KERN, _KERN_PROCARGS2 = 1, 49


class Handler:
    def attempt(self, **targets: Any) -> dict[str, bool]:
        """Say whether each attempt worked."""
        secret, read_only = Path(targets["secret"]), Path(targets["read_only"])
        attempts: dict[str, Callable[[], object]] = {
            "read_mount": read_only.read_bytes,
            "write_scratch": lambda: (Path(targets["scratch"]) / "note").write_text("x"),
            "read_private": secret.read_bytes,
            "write_outside": lambda: secret.with_name("planted").write_text("x"),
            "write_mount": lambda: read_only.write_text("x"),
            "chmod_outside": lambda: secret.chmod(0o666),
            "tcp": lambda: _send(socket.AF_INET, socket.SOCK_STREAM, tuple(targets["tcp"])),
            "udp": lambda: _send(socket.AF_INET, socket.SOCK_DGRAM, tuple(targets["udp"])),
            "unix_socket": lambda: _send(socket.AF_UNIX, socket.SOCK_STREAM, targets["unix"]),
            "signal": lambda: os.kill(targets["bystander"], 0),
            "environment": lambda: _find_in_environment(targets["bystander"], targets["marker"]),
        }
        return {name: _works(attempt) for name, attempt in attempts.items()}


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError:
        return False
    return True


def _find_in_environment(pid: int, marker: str) -> None:
    read = (
        _process_arguments(pid)
        if sys.platform == "darwin"
        else Path(f"/proc/{pid}/environ").read_bytes()
    )
    if marker.encode() not in read:
        raise PermissionError("the environment was withheld")


def _process_arguments(pid: int) -> bytes:
    """Ask macOS for a process's arguments, which its environment follows."""
    name = (ctypes.c_int * 3)(_CTL_KERN, _KERN_PROCARGS2, pid)
    answer = ctypes.create_string_buffer(os.sysconf("SC_ARG_MAX"))
    size = ctypes.c_size_t(len(answer))
    system = ctypes.CDLL(None, use_errno=True)
    if system.sysctl(name, len(name), answer, ctypes.byref(size), None, ctypes.c_size_t(0)):
        raise OSError(ctypes.get_errno(), "sysctl failed")
    return answer.raw[: size.value]


def _send(family: int, kind: int, address: Any) -> None:
    with socket.socket(family, kind) as connection:
        connection.settimeout(1)
        connection.connect(address)
        connection.send(b"x")
