"""The models that text is checked on: the user's own tokenizer, and a stand-in for each kind."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from mlx_referee.compare.checks.behaviour.answers import OwnAnswers
from mlx_referee.compare.checks.behaviour.expected import ExpectedReply
from mlx_referee.compare.checks.behaviour.reply_case import ReplyCase, TextProbe
from mlx_referee.compare.checks.behaviour.story import (
    SPARE_END_TOKENS,
    STORY_END,
    STORY_WORDS,
    story_table,
)
from mlx_referee.compare.checks.checked_side import CheckSubject
from mlx_referee.compare.checks.small_tokenizers import (
    TokenizerKind,
    write_lumpy_tokenizer,
    write_tokenizer,
)
from mlx_referee.compare.checks.stand_ins import write_table_model
from mlx_referee.completions import CompletionRequest

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

SENTENCE = "One small step at a time we walk down to the old mill by the river"
_SENTENCE_WORDS = re.findall(rb" ?\w+", SENTENCE.encode())
_WORDS = (*STORY_WORDS, *_SENTENCE_WORDS, b"END", b" END", b"  ", b"\n\n", "語".encode())
_TEMPLATE = """{{ bos_token }}
{%- if tools %}[tools] {{ tools | tojson }}{{ eos_token }}{% endif %}
{%- for message in messages %}[{{ message.role }}] {{ message.content }}
{%- if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]
{%- if enable_thinking is defined %}{{ '<think>' if enable_thinking else '[brief]' }}{% endif %}
{%- endif %}"""


@dataclass(frozen=True, kw_only=True)
class StandInKind:
    """Between them, the stand-ins name their end tokens in every way that checkpoints do."""

    tokenizer: TokenizerKind
    config_ends: int | list[int]
    generation_ends: int | list[int] | None = None
    thinks: bool = False
    has_bos_in_template: bool = True


BYTE_LEVEL = StandInKind(tokenizer="byte-level", config_ends=STORY_END, thinks=True)
OTHER_KINDS = (
    StandInKind(tokenizer="SentencePiece", config_ends=[STORY_END, 4]),
    StandInKind(
        tokenizer="bare SentencePiece", config_ends=4, generation_ends=STORY_END, thinks=True
    ),
    StandInKind(
        tokenizer="wrapped byte-level",
        config_ends=[2, 4],
        generation_ends=[5, STORY_END, 6],
        has_bos_in_template=False,
    ),
)


@dataclass(frozen=True, kw_only=True)
class TextSubject:
    """A model, with our answers for it."""

    subject: CheckSubject
    answers: OwnAnswers
    files: Path
    """The folder with its tokenizer and config files."""
    may_not_load: bool = False

    @property
    def is_stand_in(self) -> bool:
        """A real vocabulary makes each token slow, so what does not need one is left to these."""
        return self.subject.is_stand_in

    def case(self, check: str, probes: Sequence[TextProbe], **options: Any) -> ReplyCase:
        return ReplyCase(
            check=check,
            subject=self.subject,
            probes=tuple(probes),
            may_not_load=self.may_not_load,
            **options,
        )

    def scripted(
        self, about: str, script: Sequence[int], expected: ExpectedReply | None, **settings: Any
    ) -> TextProbe:
        """Ask for the whole script after a short prompt, unless the `settings` say otherwise."""
        if "messages" not in settings:
            settings["tokens"] = self.short_prompt()
        settings.setdefault("max_tokens", len(script))
        return TextProbe(
            about=about,
            request=CompletionRequest(script=tuple(script), **settings),
            expected=expected,
            script_text=self.answers.decodings(script)[0],
        )

    def short_prompt(self) -> tuple[int, ...]:
        return self.answers.encode("One step", as_prompt=True)

    def named_ends(self, file: str) -> list[int]:
        """Return the end tokens that one of its config files names."""
        named = self._setting(file, "eos_token_id")
        tokens = named if isinstance(named, list) else [named]
        return [token for token in tokens if self.can_write(token)]

    def end_tokens(self) -> list[int]:
        """Return those on which engines agree. generation_config.json overrides config.json."""
        tokens = self.named_ends("generation_config.json") or self.named_ends("config.json")
        own = self.answers.facts.end_token
        if own is not None and self.can_write(own):
            tokens.append(own)
        return list(dict.fromkeys(tokens))

    def can_write(self, token: object) -> bool:
        """A tokenizer may have tokens that the model has no logits for, and the other way round."""
        size = self.answers.facts.size
        logits = self._setting("config.json", "vocab_size") or size
        return isinstance(token, int) and 0 <= token < min(size, logits)

    def _setting(self, file: str, name: str) -> Any:
        try:
            return json.loads((self.files / file).read_bytes()).get(name)
        except (FileNotFoundError, ValueError):
            return None


@dataclass(frozen=True)
class StandInWriter:
    """Writes stand-ins into new folders of the workshop, which the worker can read."""

    workshop: Path
    worker: "Worker"

    def of_kind(self, kind: StandInKind) -> TextSubject:
        template = _TEMPLATE
        if not kind.has_bos_in_template:
            template = template.removeprefix("{{ bos_token }}")
        folder = self._write_model(kind.config_ends)
        if kind.generation_ends is not None:
            generation = json.dumps({"eos_token_id": kind.generation_ends})
            (folder / "generation_config.json").write_text(generation)
        write_tokenizer(
            folder,
            kind.tokenizer,
            special=SPARE_END_TOKENS,
            words=_WORDS,
            added=("<think>", "</think>") if kind.thinks else ("<note>",),
            chat_template=template,
        )
        return self._subject(f"a stand-in with a {kind.tokenizer} tokenizer", folder)

    def with_template(
        self,
        name: str,
        template: str,
        *,
        markers: Sequence[str],
        settings: dict[str, str],
        replies: Sequence[str] = (),
    ) -> TextSubject:
        """Each marker is one token, and each of the `replies` is only a few."""
        folder = self._write_model(2)
        write_lumpy_tokenizer(folder, markers, replies, chat_template=template, **settings)
        return self._subject(f"a stand-in for {name}", folder, may_not_load=bool(settings))

    def _write_model(self, end_tokens: int | list[int]) -> Path:
        folder = Path(mkdtemp(prefix="text-", dir=self.workshop))
        write_table_model(folder, story_table(), bos_token_id=1, eos_token_id=end_tokens)
        return folder

    def _subject(self, title: str, folder: Path, may_not_load: bool = False) -> TextSubject:
        return TextSubject(
            subject=CheckSubject(title, folder),
            answers=OwnAnswers(self.worker, folder),
            files=folder,
            may_not_load=may_not_load,
        )
