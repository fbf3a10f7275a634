"""Calls `generate`: for a single request, or for a batch that is padded on the left."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import structs
from transformers import LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from mlx_referee.completions import DeclinedError, Ending, EngineSetup, Piece, speculates
from mlx_referee.sampling import Floats
from mlx_referee.worker.completer import make_piece
from mlx_referee.worker.engines.transformers_completions import replies
from mlx_referee.worker.engines.transformers_completions.choosing import Choices, sampling_options
from mlx_referee.worker.engines.transformers_completions.drafting import make_assistant
from mlx_referee.worker.engines.transformers_completions.live import SendPiece, TokenWatcher
from mlx_referee.worker.engines.transformers_completions.options import (
    can_reuse_a_cache,
    counting_passes,
)
from mlx_referee.worker.engines.transformers_completions.prefixes import HeldPrefixes
from mlx_referee.worker.engines.transformers_completions.prompts import EncodedRequest
from mlx_referee.worker.engines.transformers_completions.quantised import quantised_cache_options
from mlx_referee.worker.engines.transformers_completions.streaming import (
    TranscribingStreamer,
    Transcript,
    decoded,
    streamed,
)


class EarlyLeavers(StoppingCriteria):  # type: ignore[misc]
    """Ends the rows that are cancelled, or that are shorter than the longest of their batch."""

    def __init__(self, rows: Sequence[EncodedRequest]) -> None:
        width = _prompt_width(rows)
        lengths = [_early_length(row, rows) for row in rows]
        self._ends = [None if length is None else width + length for length in lengths]

    def __call__(self, input_ids: Any, scores: Any, **keywords: Any) -> Any:
        has_left = [end is not None and input_ids.shape[1] >= end for end in self._ends]
        return torch.tensor(has_left, device=input_ids.device)


@dataclass(frozen=True)
class GenerateCalls:
    model: Any
    tokenizer: Any
    setup: EngineSetup
    prefixes: HeldPrefixes
    own_options: dict[str, Any]
    """The side's, as `generate` takes them."""
    send: SendPiece | None = None
    """It gets each token as soon as that is chosen."""

    def logprobs(self, row: EncodedRequest) -> Iterator[Floats]:
        """Yield each token's log-probabilities, over the whole vocabulary."""
        choices = Choices([row.request], len(row.prompt))
        output = self._generate([row], choices, {})
        for position in range(output.sequences.shape[1] - len(row.prompt)):
            yield choices.logprobs(0, position)

    def alone(self, row: EncodedRequest) -> Iterator[Piece | Ending]:
        streams = self.setup.entry == "stream"
        streamer = TranscribingStreamer(self.tokenizer, row.end_tokens)
        choices = Choices([row.request], len(row.prompt))
        options: dict[str, Any] = {"streamer": streamer} if streams else {}
        reuses = self.setup.prefix_cache == "memory" and can_reuse_a_cache(self.setup)
        held = self.prefixes.fetch(row.prompt) if reuses else None
        if held and held.cache is not None:
            options["past_key_values"] = held.cache
        with counting_passes(self.model, self.setup) as passes:
            output = self._generate([row], choices, options)

        tokens = output.sequences[0, len(row.prompt) :].tolist()
        if streams and tokens != streamer.transcript.tokens:
            raise RuntimeError(f"It streamed {streamer.transcript.tokens} but returned {tokens}.")
        cached_tokens = 0
        if held:
            cache = output.past_key_values
            cached_tokens = len(held.tokens) if cache is held.cache else 0
            self.prefixes.keep(held, row.prompt + tokens[:-1], cache)
        transcript = streamer.transcript if streams else self._transcribe(row, tokens)
        return self._reply(row, transcript, choices, 0, cached_tokens, passes)

    def together(self, rows: Sequence[EncodedRequest]) -> Iterator[Piece | Ending]:
        drafts = self.setup.draft_tokens or speculates(self.setup.options)
        if self.setup.prefix_cache != "none" or drafts:
            raise DeclinedError("it does not do that in a padded batch")
        rules = {(row.request.sampling, row.request.stop_strings, *row.end_tokens) for row in rows}
        if len(rules) > 1:
            raise DeclinedError("its batch has one sampler and one rule for stopping")
        width = _prompt_width(rows)
        choices = Choices([row.request for row in rows], width)
        output = self._generate(rows, choices, {})
        for place, row in enumerate(rows):
            tokens = output.sequences[place, width:].tolist()
            tokens = self._without_padding(row, tokens[: _early_length(row, rows)])
            yield from self._reply(row, self._transcribe(row, tokens), choices, place)

    @property
    def _pad_token(self) -> int:
        return int(self.tokenizer.pad_token_id or 0)

    def _generate(
        self, rows: Sequence[EncodedRequest], choices: Choices, options: dict[str, Any]
    ) -> Any:
        try:
            return self.model.generate(
                **self._inputs(rows),
                **sampling_options(rows[0].request.sampling),
                **self._stop_options(rows),
                **self._setup_options(),
                **options,
                logits_processor=LogitsProcessorList([choices]),
                pad_token_id=self._pad_token,
                return_dict_in_generate=True,
            )
        except (RuntimeError, ValueError, ImportError) as error:
            if reason := self._known_limit(error):
                raise DeclinedError(reason, raised=True) from None
            raise

    def _known_limit(self, error: Exception) -> str:
        """Explain an error that means that transformers cannot serve this setup."""
        if self.setup.embeds_prompt and self.setup.prefill_step:
            return "it does not cut embeddings into chunks"
        if self.own_options and isinstance(error, ImportError):
            return str(error)  # as for a quantised cache whose backend is not installed
        if isinstance(error, ValueError) and any(
            f"`{name}`" in str(error) for name in self.own_options
        ):
            return str(error)
        if isinstance(error, ValueError) and "assisted" in str(error).lower():
            return str(error)  # as for a recurrent state that cannot be rewound
        return ""

    def _inputs(self, rows: Sequence[EncodedRequest]) -> dict[str, Any]:
        width = _prompt_width(rows)
        padded = []
        mask = []
        for row in rows:
            padding = width - len(row.prompt)
            padded.append([self._pad_token] * padding + row.prompt)
            mask.append([0] * padding + [1] * len(row.prompt))
        inputs = {
            "input_ids": torch.tensor(padded, device=self.model.device),
            "attention_mask": torch.tensor(mask, device=self.model.device),
        }
        if self.setup.embeds_prompt:
            with torch.no_grad():
                inputs["inputs_embeds"] = self.model.get_input_embeddings()(inputs["input_ids"])
        return inputs

    def _stop_options(self, rows: Sequence[EncodedRequest]) -> dict[str, Any]:
        first = rows[0]
        options: dict[str, Any] = {
            "max_new_tokens": max(row.request.max_tokens for row in rows),
            "eos_token_id": first.end_tokens or None,
        }
        criteria: list[Any] = (
            [TokenWatcher(rows, _prompt_width(rows), self.send)] if self.send else []
        )
        if any(_early_length(row, rows) is not None for row in rows):
            criteria.append(EarlyLeavers(rows))
        if criteria:
            options["stopping_criteria"] = StoppingCriteriaList(criteria)
        if first.request.stop_strings:
            if len(rows) > 1 and not first.end_tokens:
                raise DeclinedError("it ends a row of a batch only if there is an end token")
            options["stop_strings"] = list(first.request.stop_strings)
            options["tokenizer"] = self.tokenizer
        return options

    def _setup_options(self) -> dict[str, Any]:
        setup = self.setup
        options = dict(self.own_options)
        if setup.prefill_step:
            options["prefill_chunk_size"] = setup.prefill_step
        if setup.kv_bits:
            options |= quantised_cache_options(self.model, setup)
        if setup.draft_tokens:
            options["assistant_model"] = make_assistant(self.model, setup)
        return options

    def _without_padding(self, row: EncodedRequest, tokens: list[int]) -> list[int]:
        """A row that has stopped is filled up with padding, which a model may also write."""
        unpadded = len(tokens)
        while unpadded and tokens[unpadded - 1] == self._pad_token:
            unpadded -= 1
        for length in range(unpadded, len(tokens)):
            if replies.is_stopped(self.tokenizer, row, tokens[:length]):
                return tokens[:length]
        return tokens

    def _transcribe(self, row: EncodedRequest, tokens: list[int]) -> Transcript:
        transcribe = streamed if self.setup.entry == "stream" else decoded
        return transcribe(self.tokenizer, row.end_tokens, tokens)

    def _reply(
        self,
        row: EncodedRequest,
        transcript: Transcript,
        choices: Choices,
        place: int,
        cached_tokens: int = 0,
        passes: Sequence[int] = (),
    ) -> Iterator[Piece | Ending]:
        transcript = replies.readable(self.tokenizer, row, transcript)
        for position, token in enumerate(transcript.tokens):
            yield make_piece(
                row.index,
                row.request,
                token,
                choices.logprobs(place, position),
                transcript.texts[position],
                transcript.from_draft[position],
            )
        ending = replies.make_ending(self.tokenizer, row, transcript, cached_tokens)
        yield structs.replace(ending, passes=tuple(passes))


def _prompt_width(rows: Sequence[EncodedRequest]) -> int:
    return max(len(row.prompt) for row in rows)


def _early_length(row: EncodedRequest, rows: Sequence[EncodedRequest]) -> int | None:
    """Return None for a row whose length is left to the limit that `generate` is given."""
    limit = max(each.request.max_tokens for each in rows)
    length = min(row.request.max_tokens, row.request.leaves_after or limit)
    return length if length < limit else None
