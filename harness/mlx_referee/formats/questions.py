"""Science questions: as the organiser gives them, and as calibrated on the baseline."""

from typing import Annotated

from msgspec import Meta

from mlx_referee.formats.golden import Choice, StoredPrompt
from mlx_referee.formats.types import Device, Document, Part, Sha256, TokenId

ANSWER_TOKENS = 10
MAX_QUESTIONS = 10_000
MAX_CHARACTERS = 100_000

QuestionText = Annotated[str, Meta(min_length=1, max_length=MAX_CHARACTERS)]
AcceptedTokens = Annotated[tuple[TokenId, ...], Meta(min_length=1, max_length=1000)]


class Question(Part, frozen=True, kw_only=True):
    """An mlxfast question case. What is null or empty is calibrated from the baseline."""

    id: Annotated[str, Meta(min_length=1, max_length=200)]
    prompt: QuestionText
    answer_key: QuestionText | None = None
    expected_response: QuestionText | None = None
    accepted_responses: Annotated[tuple[QuestionText, ...], Meta(max_length=100)] = ()
    accepted_token_sequences: Annotated[tuple[AcceptedTokens, ...], Meta(max_length=100)] = ()
    domain: QuestionText | None = None
    subdomain: QuestionText | None = None

    @property
    def supplied_references(self) -> list[str]:
        answer = ") ".join(part for part in (self.answer_key, self.expected_response) if part)
        if answer:
            return [answer, *self.accepted_responses]
        return list(self.accepted_responses)


class QuestionList(Document, frozen=True, kw_only=True):
    """What `referee questions` prints, whatever form the file had."""

    SCHEMA = "question-list"

    cases: Annotated[tuple[Question, ...], Meta(min_length=1, max_length=MAX_QUESTIONS)]


class CalibratedQuestion(Question, frozen=True, kw_only=True):
    """Without `supplied_first_tokens`, the baseline's first token and near-ties are accepted."""

    prompt_tokens: StoredPrompt
    supplied_first_tokens: tuple[TokenId, ...]
    baseline_first_step: Choice
    baseline_answer: Annotated[str, Meta(max_length=MAX_CHARACTERS)]

    @property
    def references(self) -> list[str]:
        return self.supplied_references or [self.baseline_answer]


class QuestionSet(Document, frozen=True, kw_only=True):
    """Questions that are ready for the gates. It is also a valid input for the next calibration."""

    SCHEMA = "questions"
    MAX_BYTES = 64 << 20

    model_sha256: Sha256
    device: Device
    stop_tokens: tuple[TokenId, ...]
    cases: Annotated[tuple[CalibratedQuestion, ...], Meta(min_length=1, max_length=MAX_QUESTIONS)]


def question_faults(questions: QuestionSet, max_prompt_tokens: int) -> list[str]:
    longest = max(len(case.prompt_tokens) for case in questions.cases)
    if longest > max_prompt_tokens:
        return ["cases: a question's prompt is longer than workload.question_tokens."]
    return []


def questions_asked(questions: QuestionSet | None, most: int) -> int:
    return min(len(questions.cases), most) if questions else 0
