"""Standard output and error that outlast a closed pipe or a full disk."""

import io
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Pipe(io.FileIO):
    """Drops what is written once the reader has gone, as `head` does after ten lines.

    If it `holds_results`, any other fault, such as a full disk, is raised, but only once. Otherwise
    Python would meet it again as it exits, and change the exit code.
    """

    def __init__(self, descriptor: int, holds_results: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._raises = holds_results

    def write(self, content: "ReadableBuffer", /) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if self._raises and not isinstance(error, BrokenPipeError):
                self._raises = False
                raise
            return memoryview(content).nbytes


def make_forgiving() -> None:
    """Outlast a closed pipe, and print `?` for a character that the terminal's encoding lacks."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        # A caller that has put its own stream there keeps it.
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            pipe = io.BufferedWriter(_Pipe(stream.fileno(), holds_results=name == "stdout"))
            text = io.TextIOWrapper(pipe, stream.encoding, "replace", line_buffering=True)
            setattr(sys, name, text)
