import base64
import json
import random
import struct

import pytest
from msgspec.structs import replace

from mlx_referee.contest.validation.leaks import _PIECE, STRIDE, WINDOW, LeakScanner
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.private import Bundle
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.storage.bundled import EXAMPLES

TEXT = "Señora Quill kept eleven herons, and not one of them would eat a Tuesday's herring."
SECRET = "wJalr/K7MD+bPxRfi"
GOLDEN = read_golden(EXAMPLES / "dense/public/golden.json")
TOKENS = list(GOLDEN.cases[0].prompt_tokens[101:109])
SHIPPED = read_document(QuestionSet, EXAMPLES / "dense/public/questions.json")
ANSWERS = (
    "Manganese dioxide",
    "correctness",
    "7",
    "Bubble wrap",
    "B baseline prefill seconds per token",
)
QUESTIONS = replace(SHIPPED, cases=(replace(SHIPPED.cases[0], accepted_responses=ANSWERS),))
SCANNER = LeakScanner(
    [Bundle(golden=GOLDEN, texts=(TEXT,), questions=QUESTIONS)], {"R2_SECRET_ACCESS_KEY": SECRET}
)
ENCODINGS = {
    "plain": lambda data: data,
    "JSON": lambda data: json.dumps(data.decode()).encode(),
    "every character escaped": lambda data: "".join(
        f"\\u{ord(c):04x}" for c in data.decode()
    ).encode(),
    "UTF-16": lambda data: data.decode().encode("utf-16-le"),
    "base64": base64.b64encode,
    "base64 at an offset": lambda data: b"id" + base64.urlsafe_b64encode(b"\xff" + data),
    "wrapped base64 in JSON": lambda data: json.dumps(
        base64.encodebytes(data * 9).decode()
    ).encode(),
    "hex": lambda data: b"f" + data.hex().upper().encode(),
    "spaced hex": lambda data: data.hex(" ").encode(),
    "hex in base64": lambda data: base64.b64encode(data.hex().encode()),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("leak", "kind"),
    [
        (TEXT[2:42].upper(), "text from a hidden prompt"),
        ("manganese-dioxide", "a hidden answer"),
        (SECRET, "the value of R2_SECRET_ACCESS_KEY"),
    ],
)
def test_a_leak_is_found_in_any_encoding(leak, kind, encoding):
    assert SCANNER.scan(b'{"detail": "' + ENCODINGS[encoding](leak.encode()) + b'"}') == [kind]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(TOKENS, indent=1).encode(),
        json.dumps(
            [{"index": n, "id": token, "seconds": 1} for n, token in enumerate(TOKENS)]
        ).encode(),
        base64.b64encode(str(TOKENS).encode()),
        base64.b64encode(struct.pack("<8I", *TOKENS)),
        struct.pack("<8H", *TOKENS).hex().encode(),
    ],
)
def test_a_run_of_hidden_tokens_is_found(content):
    assert SCANNER.scan(content) == ["a run of hidden tokens"]


def test_the_formats_own_words_and_short_coincidences_are_no_leak():
    innocent = {
        "correctness": 7,
        "sandbox": "bubblewrap",
        "baseline_prefill_seconds_per_token": 1,
        "tokens": TOKENS[:4],
        "note": "eleven herons",
        "sha": "0" * 64,
    }
    assert SCANNER.scan(json.dumps(innocent).encode()) == []


def test_every_stretch_of_a_long_text_is_found_even_across_the_scans_own_pieces():
    text = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyzя語", k=_PIECE + 50))
    scanner = LeakScanner([Bundle(golden=GOLDEN, texts=(text,), questions=None)], {})
    length = WINDOW + STRIDE - 1
    for start in [*range(STRIDE), *range(_PIECE - 40, len(text) - length + 1)]:
        found = scanner.scan(text[start : start + length].encode())
        assert found == ["text from a hidden prompt"], start
    assert scanner.scan(text[: WINDOW - 1].encode() + b"0" + text[::-1].encode()) == []
