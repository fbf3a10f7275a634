"""Searches bytes for hidden texts, hidden token runs and secrets, plain or encoded.

Closed schemas are what keeps private data out of an artifact. This is the second lock.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from mlx_referee.contest.validation.windows import Items, Windows
from mlx_referee.formats.encodings import BASE64, HEX, Decoder, Encoding
from mlx_referee.formats.private import AnyBundle, Bundle
from mlx_referee.storage.bundled import SCHEMAS

WINDOW = 24
STRIDE = 4
"""In letters and digits. Any stretch of WINDOW + STRIDE - 1 of them from a hidden text is found."""
SHORTEST_ANSWER = 10
SHORTEST_SECRET = 8
TOKEN_RUN = 8
DECODINGS = 3
"""How many layers of encoding are taken off."""
SECRET_NAMES = (
    "ANTHROPIC_API_KEY",
    "GH_TOKEN",
    "GITHUB_TOKEN",
    "HF_TOKEN",
    "R2_ACCESS_KEY_ID",
    "R2_BUCKET_ENDPOINT",
    "R2_SECRET_ACCESS_KEY",
)

_PIECE = 1 << 16
"""A long text is worked on in pieces of this length, which bounds the memory that it takes."""
_LEAST_VARIETY = 4
"""A window with fewer distinct items, such as 000000, is everywhere."""
_ANSWER = "a hidden answer"
_MACHINE_WORDS = "bubblewrap Accelerate reference BLAS"
_ESCAPE = re.compile(
    r'\\(?:u(?P<unicode>[0-9a-fA-F]{4})|x(?P<byte>[0-9a-fA-F]{2})|(?P<character>[\\"/bfnrt]))'
)
# Far shorter stretches than the review's scan could afford to follow through gigabytes.
_STRETCHES = {
    BASE64: re.compile(rb"[A-Za-z0-9+/_-]{11,}(?:\r?\n[A-Za-z0-9+/_-]+)*"),
    HEX: re.compile(rb"(?:[0-9a-fA-F]{2}[ :\n]?){8,}[0-9a-fA-F]?"),
}
_INTEGER = re.compile(r"(?<![\w.])\d{1,10}(?![\w.])")
_KEYED_INTEGER = re.compile(r'"(\w{1,40})"\s{0,9}:\s{0,9}(\d{1,10})(?![\w.])')


class _Sought(NamedTuple):
    """A group of windows: what finding one means, their width, and whether their text is short."""

    kind: str
    width: int
    short: bool


class LeakScanner:
    def __init__(
        self, bundles: Iterable[AnyBundle], env: Mapping[str, str], stated: str = ""
    ) -> None:
        """Index what is secret. Not a candidate's answers, which it could pick to spoil a run.

        `stated` is what the organiser and the machine say of a run. An answer in it is chance.
        """
        self._stated = _letters(stated)
        self._texts: dict[_Sought, Windows] = {}
        self._runs = Windows(TOKEN_RUN)
        # An answer may well be "correctness" or "memory limit". The formats' own words are no leak.
        schemas = "".join(path.read_text("utf-8") for path in SCHEMAS.glob("*.json"))
        self._own_words = _letters(schemas + _MACHINE_WORDS)
        for bundle in bundles:
            self._add_bundle(bundle)
        for name in SECRET_NAMES:
            value = env.get(name, "").strip()
            if name == "R2_BUCKET_ENDPOINT" and re.match(r"https?://[\w.:-]+(/|$)", value):
                value = urlsplit(value).netloc
            self._add_text(value, f"the value of {name}", shortest=SHORTEST_SECRET)

    def scan(self, content: bytes) -> list[str]:
        """Name the kinds of leak found: never the thing, nor its place in the hidden data."""
        found: set[str] = set()
        for view in _views(content, DECODINGS):
            text = view.decode(errors="ignore")
            found.update(self._texts_in(_letters(text)))
            if any(self._holds_a_run(numbers) for numbers in _numbers(view, text)):
                found.add("a run of hidden tokens")
        return sorted(found)

    def _texts_in(self, letters: str) -> Iterator[str]:
        codes = _codes(letters)
        for sought, windows in self._texts.items():
            places = windows.found_in(codes)
            if any(self._is_a_leak(letters[place], sought) for place in places):
                yield sought.kind

    def _is_a_leak(self, window: str, sought: _Sought) -> bool:
        """Say whether a window that was found is a leak, and not chance."""
        if sought.kind == _ANSWER and window in self._stated:
            return False
        if sought.short and window in self._own_words:
            return False
        return len(set(window)) >= _LEAST_VARIETY

    def _holds_a_run(self, numbers: Sequence[int]) -> bool:
        for place in self._runs.found_in(np.array(numbers, np.uint64)):
            run = numbers[place]
            if len(set(run)) >= _LEAST_VARIETY and max(run) < 2**31:
                return True
        return False

    def _add_bundle(self, bundle: AnyBundle) -> None:
        for text in bundle.texts:
            self._add_text(text, "text from a hidden prompt")
        for any_case in bundle.golden.cases:
            self._add_tokens(any_case.tokens)
        if isinstance(bundle, Bundle):
            for case in bundle.golden.cases:
                self._add_tokens([step.expected for step in case.steps])
        if bundle.questions is None:
            return
        for question in bundle.questions.cases:
            self._add_text(question.prompt, "text from a hidden question")
            self._add_tokens(question.prompt_tokens)
            self._add_text(question.expected_response or "", _ANSWER)
            self._add_text(question.baseline_answer, _ANSWER)
            for answer in question.accepted_responses:
                self._add_text(answer, _ANSWER)

    def _add_text(self, text: str, kind: str, shortest: int = SHORTEST_ANSWER) -> None:
        letters = _letters(text)
        if len(letters) < shortest:
            return
        sought = _Sought(
            kind=kind, width=min(len(letters), WINDOW), short=len(letters) <= 4 * WINDOW
        )
        if sought not in self._texts:
            self._texts[sought] = Windows(sought.width)
        for start in range(0, len(letters), _PIECE):
            piece = letters[start : start + _PIECE + WINDOW]
            self._texts[sought].add(_codes(piece), stride=STRIDE)

    def _add_tokens(self, tokens: Sequence[int]) -> None:
        self._runs.add(np.array(tokens, np.uint64))


def _letters(text: str) -> str:
    """Drop case, spacing and punctuation, which are too easy to change."""
    pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    return "".join(re.sub(r"[\W_]+", "", piece.casefold()) for piece in pieces)


def _codes(letters: str) -> Items:
    """Return each letter's code point."""
    return np.frombuffer(letters.encode("utf-32-le"), "<u4").astype(np.uint64)


def _numbers(view: bytes, text: str) -> Iterator[Sequence[int]]:
    """Yield lists of integers: as they appear, under each JSON key, and packed as binary."""
    yield [int(number) for number in _INTEGER.findall(text)]
    keyed = defaultdict(list)
    for key, number in _KEYED_INTEGER.findall(text):
        keyed[key].append(int(number))
    yield from keyed.values()
    if not view.isascii() or b"\0" in view:
        for type_code in "HIQ":  # unsigned, of 16, 32 and 64 bits
            size = array(type_code).itemsize
            whole_bytes = len(view) - len(view) % size
            yield array(type_code, view[:whole_bytes])


def _views(content: bytes, layers: int) -> Iterator[bytes]:
    """Yield the content, and whatever it becomes with escapes, base64 or hex taken off."""
    yield content
    if layers == 0:
        return
    text = content.decode(errors="replace")
    unescaped = _ESCAPE.sub(_unescape, text)
    if unescaped != text:
        # Going through UTF-16 joins the two halves of each escaped surrogate pair.
        joined = unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        yield from _views(joined.encode(), layers - 1)
        return
    for encoding, stretch in _STRETCHES.items():
        for decoded in _decode_at_each_alignment(encoding, stretch.findall(content)):
            yield from _views(decoded, layers - 1)


def _decode_at_each_alignment(encoding: Encoding, stretches: list[bytes]) -> Iterator[bytes]:
    """Yield all the stretches, decoded and joined, once for each place where a group may start."""
    by_stretch = [Decoder(encoding).feed(stretch, last=True) for stretch in stretches]
    by_alignment = zip(*by_stretch, strict=True)
    for alignment, pieces in enumerate(by_alignment):
        padding = encoding.group - 1 if alignment else 0
        yield _joined(piece[padding:] for piece in pieces)


def _unescape(match: re.Match[str]) -> str:
    code = match["unicode"] or match["byte"]
    if code:
        return chr(int(code, 16))
    character = match["character"]
    return character if character in '\\"/' else "\n"


def _joined(pieces: Iterable[bytes]) -> bytes:
    """Join the pieces at multiples of eight, so that packed integers stay aligned."""
    return b"".join(piece + b"\0" * (8 - len(piece) % 8) for piece in pieces)
