"""The reference model's tokenizer. It runs in a worker, which keeps the referee small."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.text import neutralise
from mlx_referee.measure.bench import Bench
from mlx_referee.models.own_code import refuse_own_code

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

_SECONDS = 600


class Tokenizer:
    def __init__(self, worker: "Worker", is_contest: bool = False) -> None:
        self._worker = worker
        self._is_contest = is_contest

    def special_tokens(self) -> frozenset[int]:
        return self._worker.call("special_tokens", frozenset[int], _SECONDS)

    def prefix(self) -> list[int]:
        return self._worker.call("prefix", list[int], _SECONDS)

    def stop_tokens(self) -> list[int]:
        return self._worker.call("stop_tokens", list[int], _SECONDS)

    def chat(self, questions: Sequence[str], most: int | None = None) -> list[list[int]]:
        """Return each one's prompt. One of over `most` tokens is cut, but is still over that."""
        prompts = self._worker.call(
            "chat", list[list[int]], _SECONDS, questions=questions, most=most
        )
        if [] in prompts:
            self.require_sound()
            number = prompts.index([]) + 1
            raise UsageError(f"The model's chat template refuses question {number}. Remove it.")
        return prompts

    def converse(self, conversations: Sequence[object], most: int | None = None) -> list[list[int]]:
        """Return each one's prompt, as `chat` does. It is empty if the chat template refuses it."""
        prompts = self._worker.call(
            "converse", list[list[int]], _SECONDS, conversations=conversations, most=most
        )
        if prompts and not any(prompts):
            self.require_sound()
        return prompts

    def require_sound(self) -> None:
        """Blame the model's files, and not this machine, if they are what fails."""
        fault = self._worker.call("fault", str, _SECONDS)
        if not fault:
            return
        refuse_own_code(fault, is_contest=self._is_contest)
        advice = (
            "Replace its tokenizer.json, tokenizer_config.json and chat_template.jinja with the"
            " original model's."
        )
        if self._is_contest:
            advice += (
                " If its template needs an option, set that in challenge.toml, as"
                " chat.template_options."
            )
        raise UsageError(f"The model's {neutralise(fault)}\n{advice}")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._worker.call("encode", list[list[int]], _SECONDS, texts=texts)

    def encode_quickly(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the `prefix`, and then each text's tokens."""
        return self._worker.call("encode_quickly", list[list[int]], _SECONDS, texts=texts)

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return self._worker.call("decode", list[str], _SECONDS, sequences=sequences)


@contextmanager
def open_tokenizer(bench: Bench) -> Iterator[Tokenizer]:
    with bench.launcher.trusted("tokenizer", bench.model_mounts) as worker:
        worker.call(
            "load",
            type(None),
            _SECONDS,
            reference=str(bench.model_folder),
            trust_remote_code=bench.trust_remote_code,
            **asdict(bench.chat),
        )
        tokenizer = Tokenizer(worker, bench.is_contest)
        try:
            yield tokenizer
        except RunError as error:
            if error.code is Code.CRASHED:
                with suppress(RunError):  # the worker itself may be gone
                    tokenizer.require_sound()
            raise
