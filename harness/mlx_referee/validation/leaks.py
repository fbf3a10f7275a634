"""Searches bytes for hidden texts, hidden token runs and secrets, plain or encoded.

Closed schemas are what keeps private data out of an artifact. This is the second lock.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import urlsplit

import ahocorasick

from mlx_referee.formats.encodings import BASE64, HEX, Decoder
from mlx_referee.formats.private import AnyBundle, Bundle
from mlx_referee.formats.text import runs_of
from mlx_referee.storage.bundled import SCHEMAS

WINDOW, STRIDE = 24, 4
"""In letters and digits. Any stretch of WINDOW + STRIDE - 1 of them from a hidden text is found."""
SHORTEST_ANSWER, SHORTEST_SECRET = 10, 8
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

_MACHINE_WORDS = "bubblewrap Accelerate reference BLAS"
_ESCAPE = re.compile(r'\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|([\\"/bfnrt]))')
# Far shorter stretches than the review's scan could afford to follow through gigabytes.
_STRETCHES = {
    BASE64: re.compile(rb"[A-Za-z0-9+/_-]{11,}(?:\r?\n[A-Za-z0-9+/_-]+)*"),
    HEX: re.compile(rb"(?:[0-9a-fA-F]{2}[ :\n]?){8,}[0-9a-fA-F]?"),
}
_INTEGER = re.compile(r"(?<![\w.])\d{1,10}(?![\w.])")
_KEYED_INTEGER = re.compile(r'"(\w{1,40})"\s{0,9}:\s{0,9}(\d{1,10})(?![\w.])')


class LeakScanner:
    def __init__(
        self, bundles: Iterable[AnyBundle], env: Mapping[str, str], stated: str = ""
    ) -> None:
        """Index what is secret. Not a candidate's answers, which it could pick to spoil a run.

        `stated` is what the organiser and the machine say of a run. An answer in it is chance.
        """
        self._stated = _letters(stated)
        self._texts = ahocorasick.Automaton()
        self._runs: set[tuple[int, ...]] = set()
        # An answer may well be "correctness" or "memory limit". The formats' own words are no leak.
        self._own_words = _letters(
            "".join([*(path.read_text() for path in SCHEMAS.glob("*.json")), _MACHINE_WORDS])
        )
        for bundle in bundles:
            self._add_bundle(bundle)
        for name in SECRET_NAMES:
            value = env.get(name, "").strip()
            if name == "R2_BUCKET_ENDPOINT" and re.match(r"https?://[\w.:-]+(/|$)", value):
                value = urlsplit(value).netloc
            self._add_text(value, f"the value of {name}", SHORTEST_SECRET)
        self._texts.make_automaton()

    def scan(self, content: bytes) -> list[str]:
        """Name the kinds of leak found: never the thing, nor its place in the hidden data."""
        found: set[str] = set()
        for view in _views(content, DECODINGS):
            text = view.decode(errors="ignore")
            if len(self._texts):
                found.update(kind for _, kind in self._texts.iter(_letters(text)))
            if any(
                not self._runs.isdisjoint(runs_of(numbers, TOKEN_RUN))
                for numbers in _numbers(view, text)
            ):
                found.add("a run of hidden tokens")
        return sorted(found)

    def _add_bundle(self, bundle: AnyBundle) -> None:
        for text in bundle.texts:
            self._add_text(text, "text from a hidden prompt")
        for tokens in (case.tokens for case in bundle.golden.cases):
            self._add_tokens(tokens)
        for case in bundle.golden.cases if isinstance(bundle, Bundle) else ():
            self._add_tokens([step.expected for step in case.steps])
        for question in bundle.questions.cases if bundle.questions else ():
            self._add_text(question.prompt, "text from a hidden question")
            self._add_tokens(question.prompt_tokens)
            spellings = [question.expected_response or "", question.baseline_answer]
            for answer in (*spellings, *question.accepted_responses):
                self._add_text(answer, "a hidden answer", innocent=self._stated)

    def _add_text(
        self, text: str, kind: str, shortest: int = SHORTEST_ANSWER, innocent: str = ""
    ) -> None:
        letters = _letters(text)
        if len(letters) < shortest:
            return
        last = max(len(letters) - WINDOW, 0)
        for start in [*range(0, last, STRIDE), last]:
            window = letters[start : start + WINDOW]
            if window in innocent:
                continue
            # 000000 is everywhere. A long text is searched for as it is, which is quicker.
            if len(set(window)) > 3 and (
                len(letters) > 4 * WINDOW or window not in self._own_words
            ):
                self._texts.add_word(window, kind)

    def _add_tokens(self, tokens: Sequence[int]) -> None:
        self._runs.update(run for run in runs_of(tokens, TOKEN_RUN) if len(set(run)) > 3)


def _letters(text: str) -> str:
    """Drop case, spacing and punctuation, which are too easy to change."""
    return re.sub(r"[\W_]+", "", text.casefold())


def _numbers(view: bytes, text: str) -> Iterator[Sequence[int]]:
    """Yield lists of integers: as they appear, under each JSON key, and packed as binary."""
    yield list(map(int, _INTEGER.findall(text)))
    keyed = defaultdict(list)
    for key, number in _KEYED_INTEGER.findall(text):
        keyed[key].append(int(number))
    yield from keyed.values()
    if not view.isascii() or b"\0" in view:
        for code in "HIQ":
            size = array(code).itemsize
            yield array(code, view[: len(view) // size * size])


def _views(content: bytes, layers: int) -> Iterator[bytes]:
    """Yield the content, and whatever it becomes with escapes, base64 or hex taken off."""
    yield content
    if layers == 0:
        return
    text = content.decode(errors="replace")
    if (unescaped := _ESCAPE.sub(_unescape, text)) != text:
        joined = unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        yield from _views(joined.encode(), layers - 1)
        return
    for encoding, stretch in _STRETCHES.items():
        decoded = [Decoder(encoding).feed(run, last=True) for run in stretch.findall(content)]
        for shift, pieces in enumerate(zip(*decoded, strict=True)):
            padded = encoding.group - 1 if shift else 0
            yield from _views(_joined(piece[padded:] for piece in pieces), layers - 1)


def _unescape(match: re.Match[str]) -> str:
    if code := match[1] or match[2]:
        return chr(int(code, 16))
    return match[3] if match[3] in '\\"/' else "\n"


def _joined(pieces: Iterable[bytes]) -> bytes:
    """Join the pieces at multiples of eight, so that packed integers stay aligned."""
    return b"".join(piece + b"\0" * (8 - len(piece) % 8) for piece in pieces)
