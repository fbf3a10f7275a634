"""The role that tries to leave the sandbox. It aims only at targets that the self-test made."""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Handler:
    def attempt(self, **targets: Any) -> dict[str, bool]:
        """Whether each attempt worked."""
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
            "environment": Path(f"/proc/{targets['bystander']}/environ").read_bytes,
        }
        return {name: _works(attempt) for name, attempt in attempts.items()}


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError:
        return False
    return True


def _send(family: int, kind: int, address: Any) -> None:
    with socket.socket(family, kind) as connection:
        connection.settimeout(1)
        connection.connect(address)
        connection.send(b"x")
