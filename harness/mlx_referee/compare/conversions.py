"""Reads what --head-model names, and holds each one's tokenizer to that of BASE's model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.behaviour.answers import OwnAnswers, UnreadableTokenizerError
from mlx_referee.compare.checks.behaviour.expected import quoted, text_against
from mlx_referee.compare.checks.behaviour.prompts import CONVERSATIONS, PROMPT_TEXTS
from mlx_referee.compare.checks.behaviour.subjects import TextSubject
from mlx_referee.compare.checks.checked_side import THE_MODEL
from mlx_referee.compare.checks.findings import skipped
from mlx_referee.compare.named_models import NamedModel
from mlx_referee.completions import CompletionRequest
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import MAX_DETAIL, CheckFinding
from mlx_referee.formats.text import neutralise
from mlx_referee.measure.bench import Bench
from mlx_referee.models.gguf_model import gguf_type, usual_end_tokens
from mlx_referee.models.gguf_tokenizer import SPACE_MARK
from mlx_referee.models.sizes import ModelSize
from mlx_referee.storage.weights import weight_mounts

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

_CHECKS = (names.TEMPLATE, names.SPECIAL_TOKENS, names.STOP_TOKENS)
_MOST_SHOWN = 5
_REMEDY = "Copy the original's tokenizer files, chat_template.jinja and generation_config.json."
_GGUF_REMEDY = "Convert it again, from a folder with the original's tokenizer and chat template."


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """A checkpoint that HEAD runs in the place of BASE's model."""

    named: NamedModel
    folder: Path
    """It has links to the files."""
    size: ModelSize
    findings: Sequence[CheckFinding]
    """Of its template, special tokens and stop tokens."""


@dataclass(frozen=True)
class _TokenizerFault:
    request: str
    base: str
    head: str


def check_tokenizers(
    bench: Bench, conversions: Mapping[str, Path], drafters: Sequence[Path]
) -> dict[str, list[CheckFinding]]:
    """Return each conversion's findings. Raises UsageError for a vocabulary that is another's."""
    folders = [*conversions.values(), *drafters]
    if not folders:
        return {}
    bench.progress.stage("Comparing the tokenizers")
    mounts = [*bench.model_mounts, *(path for each in folders for path in weight_mounts(each))]
    with bench.launcher.trusted("answers", mounts) as worker:
        try:
            base = _read(bench, worker, bench.model_folder)
        except UnreadableTokenizerError as error:
            reason = f"transformers cannot load BASE's tokenizer: {error}"
            return {name: [skipped(check, reason) for check in _CHECKS] for name in conversions}

        def of_the_same_vocabulary(folder: Path, title: str) -> TextSubject:
            try:
                other = _read(bench, worker, folder)
            except UnreadableTokenizerError as error:
                cause = neutralise(str(error))
                raise UsageError(
                    f"{title}: its tokenizer does not load. {cause}\n{_REMEDY}"
                ) from None
            _refuse_another_vocabulary(base, other, title)
            return other

        for drafter in drafters:
            of_the_same_vocabulary(drafter, "draft_model")
        return {
            name: _findings(base, of_the_same_vocabulary(folder, f"--head-model {name}"))
            for name, folder in conversions.items()
        }


def _read(bench: Bench, worker: "Worker", folder: Path) -> TextSubject:
    answers = OwnAnswers(worker, folder, trust_remote_code=bench.trust_remote_code)
    return TextSubject(subject=THE_MODEL, answers=answers, files=folder)


def _refuse_another_vocabulary(base: TextSubject, other: TextSubject, title: str) -> None:
    """Special tokens are left out, since to have lost one is a finding."""
    facts = base.answers.facts
    missing = _missing(base.answers.vocabulary(), other.answers.vocabulary(), (base, other))
    unlike = [word for word in missing if word not in facts.added]
    if unlike:
        raise UsageError(
            f"{title}: its vocabulary is another model's. {len(unlike):,} of the"
            f" {facts.size:,} tokens of --model are missing there, or have other ids. Name a"
            " checkpoint with the same tokenizer."
        )


def _missing(
    wanted: Mapping[str, int], present: Mapping[str, int], subjects: Sequence[TextSubject]
) -> list[str]:
    """A GGUF has spaces for some of SentencePiece's marks, and fillers for logits with no token."""
    if not any(map(_is_gguf, subjects)):
        return [word for word, token in wanted.items() if present.get(word) != token]
    spaced = {token: word.replace(SPACE_MARK, " ") for word, token in present.items()}
    return [
        word
        for word, token in wanted.items()
        if spaced.get(token) != word.replace(SPACE_MARK, " ") and word != f"[PAD{token}]"
    ]


def _findings(base: TextSubject, head: TextSubject) -> list[CheckFinding]:
    faults = {
        names.TEMPLATE: _template_faults(base.answers, head.answers),
        names.SPECIAL_TOKENS: _special_token_faults(base, head),
        names.STOP_TOKENS: _stop_token_faults(base, head),
    }
    remedy = _GGUF_REMEDY if _is_gguf(head) else _REMEDY
    return [_finding(check, next(found, None), remedy) for check, found in faults.items()]


def _is_gguf(subject: TextSubject) -> bool:
    return gguf_type(subject.files / "config.json") is not None


def _finding(check: str, fault: _TokenizerFault | None, remedy: str) -> CheckFinding:
    ran_on = ("the checkpoints' files",)
    if fault is None:
        return CheckFinding(check=check, verdict="passed", cases=1, ran_on=ran_on)
    return CheckFinding(
        check=check,
        verdict="changed",
        cases=1,
        ran_on=ran_on,
        request=neutralise(fault.request)[:MAX_DETAIL],
        base=neutralise(fault.base)[:MAX_DETAIL],
        head=neutralise(fault.head)[:MAX_DETAIL],
        note=remedy,
    )


def _template_faults(base: OwnAnswers, head: OwnAnswers) -> Iterator[_TokenizerFault]:
    """Go by what the templates write, since converters move and reformat them."""
    for about, settings in CONVERSATIONS.items():
        request = CompletionRequest(max_tokens=1, **settings)
        right = base.render(request)
        if right is None:
            continue
        text = head.render(request)
        if text == right:
            continue
        by_head = "has no chat template, or one that refuses it"
        if text is not None:
            by_head = f"writes {text_against(text, right, 'BASE has')}"
        yield _TokenizerFault(
            f"The prompt for {about}", "writes it with its chat template", by_head
        )


def _special_token_faults(base: TextSubject, head: TextSubject) -> Iterator[_TokenizerFault]:
    yield from _lost_token_faults(base, head)
    if _is_gguf(base) or _is_gguf(head):
        yield from _start_token_faults(base.answers, head.answers)
    else:
        yield from _encoding_faults(base.answers, head.answers)


def _lost_token_faults(base: TextSubject, head: TextSubject) -> Iterator[_TokenizerFault]:
    added = base.answers.facts.added
    lost = _missing(added, head.answers.facts.added, (base, head))
    if lost:
        shown = quoted(lost[:_MOST_SHOWN])
        yield _TokenizerFault(
            "The special tokens",
            f"has {len(added):,}",
            f"lacks {len(lost):,} of them, or has other ids for them: {shown}",
        )


def _start_token_faults(base: OwnAnswers, head: OwnAnswers) -> Iterator[_TokenizerFault]:
    """A GGUF says what goes before a text. How the text itself is split is only our guess."""
    right = base.encode("", as_prompt=True)
    tokens = head.encode("", as_prompt=True)
    if tokens != right:
        yield _TokenizerFault(
            "The tokens that are added to any text", f"has {list(right)}", f"has {list(tokens)}"
        )


def _encoding_faults(base: OwnAnswers, head: OwnAnswers) -> Iterator[_TokenizerFault]:
    for about, text in PROMPT_TEXTS.items():
        right = base.encode(text, as_prompt=True)
        tokens = head.encode(text, as_prompt=True)
        if tokens != right:
            yield _TokenizerFault(
                f"The tokens of {about}", f"has {list(right)}", f"has {list(tokens)}"
            )


def _stop_token_faults(base: TextSubject, head: TextSubject) -> Iterator[_TokenizerFault]:
    """Converters move end tokens between files, so only those that no file had are new."""
    right = set(base.end_tokens())
    ends = set(head.end_tokens())
    lost = right.difference(ends, usual_end_tokens(head.files / "config.json"))
    new = ends.difference(
        right, base.named_ends("config.json"), usual_end_tokens(base.files / "config.json")
    )
    if lost or new:
        yield _TokenizerFault(
            "The tokens that end a reply", f"stops at {sorted(right)}", f"stops at {sorted(ends)}"
        )
