"""Tries a compiler inside the sandbox, and sees that a failed build's errors are not lost."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_PROGRAM = "trial"
_QUOTED_CHARACTERS = 1500


class _Trial(NamedTuple):
    """The least program in a language, and the arguments that build it."""

    compilers: str
    """A pattern for their names, without a target in front or a version behind."""
    file: str
    source: str
    arguments: str = f"-o {_PROGRAM}"


_SWIFT_LINKING = "-static-stdlib" if sys.platform == "linux" else ""  # macOS has that library
_C = "#include <stdio.h>\nint main(void) { return fflush(stdout); }\n"
_CPP = "#include <string>\nint main() { return std::string().size(); }\n"
_TRIALS = (
    _Trial("cc|gcc|clang", "trial.c", _C),
    _Trial(r"c\+\+|g\+\+|clang\+\+", "trial.cpp", _CPP),
    _Trial("nvcc", "trial.cu", _CPP),
    _Trial("rustc", "trial.rs", "fn main() {}\n"),
    _Trial("swiftc", "trial.swift", "_ = 1\n", f"{_SWIFT_LINKING} -o {_PROGRAM}"),
    _Trial("go", "trial.go", "package main\nfunc main() {}\n", f"build -o {_PROGRAM}"),
    _Trial("zig", "trial.zig", "pub fn main() void {}\n", "build-exe"),
)


class ToolchainProbe:
    """Its worker's current folder is its scratch folder."""

    def version(self, name: str) -> str:
        """Return the first line with a version's number. Zig and Go take no `--version`."""
        replies = []
        for argument in ("--version", "version"):
            reply = _run([name, argument])
            found = re.search(r"(?m)^.*\d\.\d.*$", reply.stdout)
            if found and reply.returncode == 0:
                return found[0].strip()
            replies.append(reply)
        raise _failure(replies[0])

    def build(self, name: str) -> str:
        """Return the path of a new program, or nothing if no trial is known for this compiler."""
        for trial in _TRIALS:
            if re.fullmatch(rf"(.*-)?({trial.compilers})(-[\d.]+)?", name):
                Path(trial.file).write_text(trial.source)
                _require([name, *trial.arguments.split(), trial.file])
                return str(Path(_PROGRAM).absolute())
        return ""

    def run(self, program: str) -> None:
        _require([program])


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )


def _require(command: list[str]) -> None:
    reply = _run(command)
    if reply.returncode:
        raise _failure(reply)


def _failure(reply: subprocess.CompletedProcess[str]) -> RuntimeError:
    printed = reply.stdout.strip()[:_QUOTED_CHARACTERS]
    return RuntimeError(f"`{' '.join(reply.args)}` exited with {reply.returncode}:\n{printed}")


@contextmanager
def showing_captured_output() -> Iterator[None]:
    """Print what a failed command said, if its caller captured that. A traceback leaves it out."""
    try:
        yield
    except subprocess.CalledProcessError as error:
        for output in (error.stdout, error.stderr):
            text = output.decode(errors="replace") if isinstance(output, bytes) else output
            print(text or "", end="", file=sys.stderr)
        raise
