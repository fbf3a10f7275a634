"""The files that never leave a runner."""

import re

from mlx_referee.formats.conversations import DraftGolden
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.questions import Question, QuestionSet
from mlx_referee.formats.types import Document, Part, TokenId

ANSWERS_FILE = "answers.json"
TEXT_BYTES = 6
"""About what a token takes as text in a bundle."""
BUNDLE_NAME = re.compile(r"[0-9a-f]{64}\.json")


def stored_name(kind: type[Document], sha256: str) -> str:
    """Name an object in the store.

    An object is stored under its own digest, so a rotation never overwrites the one in use.
    """
    return f"{kind.SCHEMA}-{sha256}.json" if kind is Sources else f"{sha256}.json"


class NamedText(Part, frozen=True, kw_only=True):
    name: str
    text: str


class Sources(Document, frozen=True, kw_only=True):
    """What a bundle is made from, stored until `referee prepare` runs on the official runner."""

    SCHEMA = "sources"
    MAX_BYTES = 128 << 20
    PRIVATE = True

    texts: tuple[NamedText, ...]
    questions: tuple[Question, ...]

    @property
    def by_name(self) -> dict[str, str]:
        return {text.name: text.text for text in self.texts}


class Bundle(Document, frozen=True, kw_only=True):
    """The hidden pool and questions. `texts` spells out the pool, for the leak scan."""

    SCHEMA = "bundle"
    MAX_BYTES = 128 << 20
    PRIVATE = True

    golden: Golden
    texts: tuple[str, ...]
    questions: QuestionSet | None


class DraftBundle(Document, frozen=True, kw_only=True):
    """The held-out conversations. `texts` spells out each prompt, then each continuation."""

    SCHEMA = "draft-bundle"
    MAX_BYTES = 128 << 20
    PRIVATE = True

    golden: DraftGolden
    texts: tuple[str, ...]

    @property
    def questions(self) -> None:
        """This track asks none."""


class CorpusBundle(Document, frozen=True, kw_only=True):
    """The hidden texts, conversations and questions of a generate challenge."""

    SCHEMA = "corpus-bundle"
    MAX_BYTES = 128 << 20
    PRIVATE = True

    corpus: Corpus
    questions: QuestionSet | None

    @property
    def golden(self) -> Corpus:
        """What a run draws on, as other bundles name it."""
        return self.corpus

    @property
    def texts(self) -> tuple[str, ...]:
        return (*self.corpus.texts, *self.corpus.messages)


AnyBundle = Bundle | DraftBundle | CorpusBundle


class Answer(Part, frozen=True, kw_only=True):
    """The benchmark job fills in `tokens`, and the answers job `text`."""

    prompt: str
    references: tuple[str, ...]
    tokens: tuple[TokenId, ...]
    text: str | None = None


class Answers(Document, frozen=True, kw_only=True):
    """A candidate's short answers, in the run folder's private half."""

    SCHEMA = "answers"
    MAX_BYTES = 128 << 20
    PRIVATE = True

    answers: tuple[Answer, ...]
