"""The review's scan of a 1 GB submission, against hashing it: time and memory.

    python -m benchmarks.scan [KIND ...]

The default is a mix of the kinds below. Name some to time a whole gigabyte of each. The scan runs
in a fresh process, and its time includes indexing the held-out set. The files are in the page cache
for both, which favours hashing.
"""

import base64
import json
import multiprocessing
import sys
import tempfile
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from os import getpid
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.bench import at_least, at_most, seconds_of
from mlx_referee.contest.tracks.draft.review.inventory import take_inventory
from mlx_referee.contest.tracks.draft.review.scan.held_out import (
    DecodedConversation,
    HeldOut,
    Passage,
)
from mlx_referee.contest.tracks.review.files import name_files
from mlx_referee.formats.challenge import ReviewRules
from mlx_referee.isolation.members import peak_bytes
from mlx_referee.progress import Progress
from mlx_referee.storage.trees import folder_digest

TOTAL_BYTES = 10**9
PIECE_BYTES = 10**7
VOCABULARY = 49_152
CONVERSATIONS = 200
PROMPT_TOKENS = 1536
CONTINUATION_TOKENS = 256
MIX = {"weights": 0.7, "tokens": 0.1, "json": 0.07, "prose": 0.07, "gzip": 0.05, "base64": 0.01}


def tokens(seed: int, count: int) -> NDArray[np.int64]:
    """Zipf's law, so that the files share short phrases with the held-out set, as real ones do."""
    return (VOCABULARY ** np.random.default_rng(seed).random(count)).astype(np.int64) - 1


@cache
def words() -> list[str]:
    random = np.random.default_rng(0)
    alphabet = list("etaoinshrdlucmfwypvbgk")
    lengths = [2 + rank.bit_length() // 3 for rank in range(VOCABULARY)]
    spelled = "".join(random.choice(alphabet, sum(lengths)))
    return [spelled[end - n : end] for n, end in zip(lengths, np.cumsum(lengths), strict=True)]


def passage(seed: int, count: int) -> Passage:
    ids = tokens(seed, count).tolist()
    vocabulary = words()
    return Passage(ids, " ".join(vocabulary[token] for token in ids))


def conversation(number: int) -> DecodedConversation:
    seed = 1000 + 2 * number
    return DecodedConversation(passage(seed, PROMPT_TOKENS), passage(seed + 1, CONTINUATION_TOKENS))


def weights() -> bytes:
    values = np.random.default_rng(1).normal(0, 0.05, PIECE_BYTES // 2).astype(np.float32)
    return values.view(np.uint16)[1::2].tobytes()  # bfloat16


def prose() -> bytes:
    return passage(2, PIECE_BYTES // 5).text.encode()


KINDS: dict[str, Callable[[], bytes]] = {
    "weights": weights,
    "noise": lambda: np.random.default_rng(3).bytes(PIECE_BYTES),
    "tokens": lambda: tokens(4, PIECE_BYTES // 4).astype(np.int32).tobytes(),
    "json": lambda: json.dumps(tokens(5, PIECE_BYTES // 5).tolist()).encode(),
    "prose": prose,
    "gzip": lambda: zlib.compress(weights(), 1, wbits=31),
    "base64": lambda: base64.encodebytes(weights()),
}


def write_submission(folder: Path, shares: Mapping[str, float]) -> None:
    """Each file ends with one held-out continuation, which the scan must find."""
    for number, (kind, share) in enumerate(shares.items()):
        piece = KINDS[kind]()
        with (folder / kind).open("wb") as file:
            while file.tell() < share * TOTAL_BYTES:
                file.write(piece)
            file.write(np.array(conversation(number).continuation.tokens, np.uint16).tobytes())


class ScanCost(NamedTuple):
    seconds: float
    peak_bytes: int
    continuations_found: int


def scan(folder: Path) -> ScanCost:
    hidden = [conversation(number) for number in range(CONVERSATIONS)]
    started = monotonic()
    inventory = take_inventory(name_files(folder), HeldOut(hidden, []), ReviewRules(), Progress())
    return ScanCost(
        seconds=monotonic() - started,
        peak_bytes=peak_bytes(getpid()),
        continuations_found=inventory.bundled.present,
    )


def measure(name: str, shares: Mapping[str, float]) -> bool:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as temporary, ProcessPoolExecutor(1, spawn) as process:
        folder = Path(temporary)
        write_submission(folder, shares)
        size = sum(path.stat().st_size for path in folder.iterdir())
        hashing = min(seconds_of(lambda: folder_digest(folder)) for _ in range(2))
        cost = process.submit(scan, folder).result()
    print(f"{name}, {size / 1e9:.2f} GB: scan {cost.seconds:.1f} s, SHA-256 {hashing:.2f} s")
    met = [
        at_most("the scan over hashing", cost.seconds / hashing, 20),
        at_most("peak memory in MB", cost.peak_bytes / 1e6, 500),
        at_least("planted continuations found", cost.continuations_found, len(shares)),
    ]
    return all(met)


def main(kinds: list[str]) -> bool:
    if not kinds:
        return measure("mixed", MIX)
    met = [measure(kind, {kind: 1.0}) for kind in kinds]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
