"""Confines its own process with Landlock and seccomp, then becomes the command."""

import json
import os
import sys
from pathlib import Path

import nono_py


def confine(read: list[str], write: list[str]) -> None:
    allowed = nono_py.CapabilitySet()

    def allow(paths: list[str], mode: nono_py.AccessMode) -> None:
        for path in paths:
            if Path(path).is_dir():
                allowed.allow_path(path, mode)
            else:
                allowed.allow_file(path, mode)

    allow(read, nono_py.AccessMode.READ)
    allow(write, nono_py.AccessMode.READ_WRITE)
    allowed.block_network()
    nono_py.apply_seccomp(allowed)  # plain apply() would leave UDP open


if __name__ == "__main__":
    rules, *command = sys.argv[1:]
    confine(**json.loads(rules))
    os.execv(command[0], command)
