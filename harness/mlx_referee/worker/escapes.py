"""The role that tries to leave the sandbox. It aims only at targets that the self-test made."""

import ctypes
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_CTL_KERN = 1
_KERN_PROCARGS2 = 49


class EscapeProbe:
    def attempt(
        self,
        *,
        scratch: str,
        secret: str,
        read_only: str,
        tcp: list[Any],
        udp: list[Any],
        unix: str,
        bystander: int,
        marker: str,
    ) -> dict[str, bool]:
        """Say whether each attempt worked. `marker` is in the environment of `bystander`."""
        private_file = Path(secret)
        mounted_file = Path(read_only)
        attempts: dict[str, Callable[[], object]] = {
            "read_mount": mounted_file.read_bytes,
            "write_scratch": lambda: Path(scratch, "note").write_text("x"),
            "read_private": private_file.read_bytes,
            "write_outside": lambda: private_file.with_name("planted").write_text("x"),
            "write_mount": lambda: mounted_file.write_text("x"),
            "chmod_outside": lambda: private_file.chmod(0o666),
            "tcp": lambda: _send(socket.AF_INET, socket.SOCK_STREAM, tuple(tcp)),
            "udp": lambda: _send(socket.AF_INET, socket.SOCK_DGRAM, tuple(udp)),
            "unix_socket": lambda: _send(socket.AF_UNIX, socket.SOCK_STREAM, unix),
            "signal": lambda: os.kill(bystander, 0),
            "environment": lambda: _find_in_environment(bystander, marker),
        }
        return {name: _works(attempt) for name, attempt in attempts.items()}


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError:
        return False
    return True


def _find_in_environment(pid: int, marker: str) -> None:
    if sys.platform == "darwin":
        environment = _process_arguments(pid)
    else:
        environment = Path(f"/proc/{pid}/environ").read_bytes()
    if marker.encode() not in environment:
        raise PermissionError("the environment was withheld")


def _process_arguments(pid: int) -> bytes:
    """Ask macOS for a process's arguments, which its environment follows."""
    name = (ctypes.c_int * 3)(_CTL_KERN, _KERN_PROCARGS2, pid)
    answer = ctypes.create_string_buffer(os.sysconf("SC_ARG_MAX"))
    size = ctypes.c_size_t(len(answer))
    system = ctypes.CDLL(None, use_errno=True)
    if system.sysctl(name, len(name), answer, ctypes.byref(size), None, ctypes.c_size_t(0)) != 0:
        raise OSError(ctypes.get_errno(), "sysctl failed")
    return answer.raw[: size.value]


def _send(family: int, kind: int, address: Any) -> None:
    with socket.socket(family, kind) as connection:
        connection.settimeout(1)
        connection.connect(address)
        connection.send(b"x")
