"""Reads from a file or a download whose length cannot be trusted."""

from collections.abc import Iterable


def read_up_to(blocks: Iterable[bytes], max_bytes: int) -> bytes:
    content = bytearray()
    for block in blocks:
        content += block
        if len(content) >= max_bytes:
            break
    del content[max_bytes:]
    return bytes(content)
