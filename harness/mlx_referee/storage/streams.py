"""Reads from a file or a download whose length cannot be trusted."""

from collections.abc import Iterable
from pathlib import Path


def read_up_to(blocks: Iterable[bytes], max_bytes: int) -> bytes:
    content = bytearray()
    for block in blocks:
        content += block
        if len(content) >= max_bytes:
            break
    del content[max_bytes:]
    return bytes(content)


def read_file_up_to(path: Path, max_bytes: int) -> bytes:
    """In blocks, because a single read() would reserve the whole limit at once."""
    with path.open("rb") as file:
        return read_up_to(iter(lambda: file.read(1 << 20), b""), max_bytes)
