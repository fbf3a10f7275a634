"""Several requests at once, through `BatchGenerator` or `batch_generate`."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from mlx_referee.completions import (
    CompletionRequest,
    DeclinedError,
    Ending,
    EngineSetup,
    FinishReason,
    Piece,
)
from mlx_referee.worker.completer import make_piece
from mlx_referee.worker.engines.mlx_lm_completions.choosing import processors_for, sampler_for
from mlx_referee.worker.engines.mlx_lm_completions.library import all_taken, require, those_taken
from mlx_referee.worker.engines.mlx_lm_completions.prefixes import Prefixes
from mlx_referee.worker.engines.mlx_lm_completions.replies import ReplyReader, prompt_of

_MOST_IDLE_STEPS = 1000


@dataclass
class _Row:
    """A request that is in the batch."""

    index: int
    request: CompletionRequest
    prompt: list[int]
    cached_tokens: int
    reader: ReplyReader
    detokenizer: Any
    written: list[int] = field(default_factory=list)


class Batch:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        setup: EngineSetup,
        prefixes: Prefixes,
        requests: Sequence[CompletionRequest],
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._setup = setup
        self._prefixes = prefixes
        self._requests = requests
        self._rows: dict[int, _Row] = {}
        self._unsent = dict(enumerate(requests))
        self._began = time.monotonic()
        first = requests[0]
        self._samples_alike = all(
            each.sampling == first.sampling and each.script == first.script for each in requests
        ) and not (first.script and len(requests) > 1)

    def complete(self) -> Iterator[Piece | Ending]:
        try:
            yield from self._whole() if self._setup.entry == "whole" else self._stream()
        except (ValueError, ZeroDivisionError) as error:  # its statistics may hide the first
            cache = require("make_prompt_cache", "models.cache")(self._model)
            if not all(hasattr(layer, "merge") for layer in cache):
                raise DeclinedError(str(error), raised=True) from None
            raise

    def _options(self) -> dict[str, Any]:
        setup = self._setup
        shared = self._requests[0] if self._samples_alike else CompletionRequest(max_tokens=1)
        if setup.kv_bits or setup.draft_tokens or setup.embeds_prompt or setup.options:
            raise DeclinedError("it does not do that in a batch")
        return all_taken(
            require("BatchGenerator", "generate"),
            sampler=sampler_for(shared),
            logits_processors=processors_for(shared.sampling),
            completion_batch_size=setup.batch_size,
            prefill_batch_size=setup.prefill_batch_size,
            prefill_step_size=setup.prefill_step,
            max_kv_size=setup.max_kv_size,
        )

    def _whole(self) -> Iterator[Piece | Ending]:
        batch_generate = require("batch_generate", "generate")
        if not self._samples_alike:
            raise DeclinedError("its batch_generate has one sampler for all")
        prompts = [self._prompt(request) for request in self._requests]
        reused = [self._prefixes.fetch(prompt) for prompt in prompts]
        keeps = self._prefixes.is_kept
        wanted = all_taken(
            batch_generate,
            prompt_caches=[each.cache for each in reused] if keeps else None,
            return_prompt_caches=keeps or None,
        )
        reports = {"return_token_ids": True, "return_logprobs": True}
        if not reports.keys() <= batch_generate.__annotations__.keys():
            raise DeclinedError("its batch_generate returns no tokens")
        result = batch_generate(
            self._model,
            self._tokenizer,
            [prompt[each.tokens :] for prompt, each in zip(prompts, reused, strict=True)],
            max_tokens=[request.max_tokens for request in self._requests],
            **wanted,
            **reports,
            **self._options(),
        )
        for index, written in enumerate(result.token_ids):
            for token, logprob in zip(written, result.logprobs[index], strict=True):
                yield Piece(index, token, logprob=logprob)
            if keeps:
                self._prefixes.keep(prompts[index] + written, result.caches[index])
            text = result.texts[index]
            yield Ending(request=index, reason=None, text=text, cached_tokens=reused[index].tokens)

    def _stream(self) -> Iterator[Piece | Ending]:
        generator = require("BatchGenerator", "generate")
        batcher = generator(
            self._model, stop_tokens=self._stop_tokens(generator), **self._options()
        )
        idle_steps = 0
        for step in count():
            if joining := self._take_those_due(step):
                self._insert(batcher, joining)
            yield from self._withdraw(batcher, step)
            if not (self._rows or self._unsent):
                break
            responses = self._step(batcher) if self._rows else []
            idle_steps = 0 if responses else idle_steps + 1
            if idle_steps > _MOST_IDLE_STEPS:
                raise RuntimeError(f"The batch never finishes {len(self._rows)} of its requests.")
            for response in responses:
                yield from self._read(batcher, response)
        getattr(batcher, "close", tuple)()

    def _take_those_due(self, step: int) -> list[int]:
        """With nothing else to do, wait for the next."""
        if self._unsent and not self._rows:
            soonest = min(each.due_seconds for each in self._unsent.values())
            time.sleep(max(self._began + soonest - time.monotonic(), 0))
        now = time.monotonic() - self._began
        due = [
            index
            for index, each in self._unsent.items()
            if each.joins_after <= step and each.due_seconds <= now
        ]
        for index in due:
            del self._unsent[index]
        return due

    def _stop_tokens(self, generator: Any) -> Any:
        """Early releases take a set of tokens, and later ones sequences."""
        end_tokens = set(self._tokenizer.eos_token_ids)
        if hasattr(generator, "next_generated"):
            return [[token] for token in end_tokens]
        return end_tokens

    def _prompt(self, request: CompletionRequest) -> list[int]:
        prompt = prompt_of(self._tokenizer, request)
        return list(self._tokenizer.encode(prompt)) if isinstance(prompt, str) else prompt

    def _insert(self, batcher: Any, indexes: Sequence[int]) -> None:
        rows = []
        caches = []
        for index in indexes:
            request = self._requests[index]
            prompt = self._prompt(request)
            reused = self._prefixes.fetch(prompt)
            reader = ReplyReader(self._tokenizer, request, prompt)
            detokenizer = self._tokenizer.detokenizer
            rows.append(_Row(index, request, prompt, reused.tokens, reader, detokenizer))
            caches.append(reused.cache)

        insert = batcher.insert
        prompts: list[Any] = [row.prompt[row.cached_tokens :] for row in rows]
        if any(row.request.checkpoint_at for row in rows):
            if not hasattr(batcher, "insert_segments"):
                raise DeclinedError("it has no insert_segments")
            insert = batcher.insert_segments
            prompts = [_segments(row) for row in rows]
        options = all_taken(insert, caches=caches if self._prefixes.is_kept else None)
        if self._prefixes.is_kept:
            held = [row.prompt[: row.cached_tokens] for row in rows]
            options |= those_taken(insert, {"all_tokens": held})
        if not self._samples_alike:
            processors = [processors_for(row.request.sampling) or [] for row in rows]
            samplers = [sampler_for(row.request) for row in rows]
            options |= all_taken(insert, samplers=samplers, logits_processors=processors)
        if any(row.request.stop_strings for row in rows):
            stops = [row.reader.hand_over_stops() for row in rows]
            options |= all_taken(insert, stop_sequences=stops)
        uids = insert(prompts, [row.request.max_tokens for row in rows], **options)
        self._rows.update(zip(uids, rows, strict=True))

    def _withdraw(self, batcher: Any, step: int) -> Iterator[Ending]:
        for uid, row in list(self._rows.items()):
            if row.request.withdrawn_at == step:
                _cancel(batcher, uid)
                del self._rows[uid]
                yield Ending(request=row.index, reason="cancelled")

    def _step(self, batcher: Any) -> Any:
        """Later releases also report on prompts, and pause at the end of each segment."""
        result = batcher.next()
        if not isinstance(result, tuple):
            return result
        on_prompts, responses = result
        paused = [each.uid for each in on_prompts if each.end_of_segment and not each.end_of_prompt]
        marked = [uid for uid in paused if self._rows[uid].request.checkpoint_at]
        if marked:
            for uid, (cache, tokens) in batcher.extract_cache(marked).items():
                if len(tokens) == self._rows[uid].request.checkpoint_at:
                    self._prefixes.keep(tokens, cache)
        return responses

    def _read(self, batcher: Any, response: Any) -> Iterator[Piece | Ending]:
        row = self._rows[response.uid]
        token = int(response.token)
        row.written.append(token)
        reason: FinishReason | None = response.finish_reason
        if reason != "stop":
            row.detokenizer.add_token(token)
        if reason:
            row.detokenizer.finalize()
        text = row.reader.read(token, row.detokenizer.last_segment, reason)
        yield make_piece(row.index, row.request, token, response.logprobs, text)

        if reason and self._prefixes.is_kept:
            cache = response.prompt_cache
            held = getattr(response, "all_tokens", row.prompt + row.written)
            self._prefixes.keep(held, cache() if callable(cache) else cache)
        leaves = len(row.written) == row.request.leaves_after
        if reason is None and (leaves or row.reader.is_stopped):
            _cancel(batcher, response.uid)
            reason = "cancelled"
        if reason:
            del self._rows[response.uid]
            yield Ending(
                request=row.index,
                reason="stop" if row.reader.is_stopped else reason,
                cached_tokens=row.cached_tokens,
                **row.reader.ending(),
            )


def _cancel(batcher: Any, uid: int) -> None:
    if not hasattr(batcher, "remove"):
        raise DeclinedError("it cannot cancel a request")
    batcher.remove([uid])


def _segments(row: _Row) -> list[list[int]]:
    cut = max(row.request.checkpoint_at or 0, row.cached_tokens)
    parts = (row.prompt[row.cached_tokens : cut], row.prompt[cut:])
    return [part for part in parts if part]
