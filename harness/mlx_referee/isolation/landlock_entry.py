"""Confines its own process with Landlock and seccomp, then becomes the command."""

import json
import os
import sys
from pathlib import Path

import nono_py


def confine(read: list[str], write: list[str]) -> None:
    allowed = nono_py.CapabilitySet()
    for paths, mode in ((read, nono_py.AccessMode.READ), (write, nono_py.AccessMode.READ_WRITE)):
        for path in paths:
            (allowed.allow_path if Path(path).is_dir() else allowed.allow_file)(path, mode)
    allowed.block_network()
    nono_py.apply_seccomp(allowed)  # plain apply() would leave UDP open


if __name__ == "__main__":
    confine(**json.loads(sys.argv[1]))
    os.execv(sys.argv[2], sys.argv[2:])
