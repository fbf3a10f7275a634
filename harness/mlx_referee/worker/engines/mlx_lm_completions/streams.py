"""One request at a time, through `stream_generate` or `generate`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_referee.completions import (
    CompletionRequest,
    DeclinedError,
    Ending,
    EngineSetup,
    FinishReason,
    Piece,
)
from mlx_referee.sampling import Floats, as_floats
from mlx_referee.worker.completer import drafter_noise, make_piece
from mlx_referee.worker.engines.mlx_lm_completions.choosing import processors_for, sampler_for
from mlx_referee.worker.engines.mlx_lm_completions.library import (
    all_taken,
    find,
    require,
    with_hook,
)
from mlx_referee.worker.engines.mlx_lm_completions.prefixes import Prefixes, Reused
from mlx_referee.worker.engines.mlx_lm_completions.replies import ReplyReader, prompt_of

_LOOPS = ("generate", "utils")
_NO_KV_BITS = re.compile("not support|by the quantization group size|No implementation for")


@dataclass(frozen=True)
class Streams:
    model: Any
    tokenizer: Any
    setup: EngineSetup
    prefixes: Prefixes
    draft_model: Any = None
    """The user's own, if the setup's options name one."""

    def logprobs(self, request: CompletionRequest) -> Iterator[Floats]:
        """Yield each token's log-probabilities, over the whole vocabulary."""
        responses = require("stream_generate", *_LOOPS)(
            self.model, self.tokenizer, list(request.tokens), **self._options(request)
        )
        for response in responses:
            yield as_floats(response.logprobs)

    def complete(self, index: int, request: CompletionRequest) -> Iterator[Piece | Ending]:
        try:
            if self.setup.entry == "whole":
                yield self._whole(index, request)
            else:
                yield from self._stream(index, request)
        except (ValueError, RuntimeError) as error:
            if self._is_beyond_its_cache(error):
                raise DeclinedError(str(error), raised=True) from None
            raise

    def _whole(self, index: int, request: CompletionRequest) -> Ending:
        generate = require("generate", *_LOOPS)
        prompt = prompt_of(self.tokenizer, request)
        text = generate(self.model, self.tokenizer, prompt, **self._options(request))
        return Ending(request=index, reason=None, text=text)

    def _stream(self, index: int, request: CompletionRequest) -> Iterator[Piece | Ending]:
        prompt = prompt_of(self.tokenizer, request)
        reused = self._cache_for(prompt)
        fed: list[Any] = []
        is_recorded = self.setup.counts_passes or not request.tokens
        model = _recording(self.model, fed) if is_recorded else self.model
        responses = require("stream_generate", *_LOOPS)(
            model,
            self.tokenizer,
            [0] * len(prompt) if self.setup.embeds_prompt else prompt[reused.tokens :],
            prompt_cache=reused.cache,
            **self._options(request),
        )
        reader = ReplyReader(self.tokenizer, request, prompt)
        written: list[int] = []
        for response in responses:
            # Early releases close with the last token again. Only the checks of text see that.
            is_repeat = response.generation_tokens == len(written) > 0
            if not is_repeat or (request.script and not request.logprobs):
                token = int(response.token)
                written.append(token)
                text = reader.read(token, response.text, response.finish_reason)
                from_draft = getattr(response, "from_draft", False)
                yield make_piece(index, request, token, response.logprobs, text, from_draft)
            reason: FinishReason | None = "stop" if reader.is_stopped else response.finish_reason
            if reason is None and len(written) == request.leaves_after:
                reason = "cancelled"
            if reader.is_stopped or reason == "cancelled":
                break
        responses.close()
        if reused.cache and isinstance(prompt, list) and reason != "cancelled":
            self._keep(prompt + written, reused.cache)
        given = [token for step in fed for token in step.reshape(-1).tolist()]
        yield Ending(
            request=index,
            reason=reason,
            prompt=tuple(given[: response.prompt_tokens]) if fed and not request.tokens else None,
            passes=tuple(step.size for step in fed) if self.setup.counts_passes else (),
            prompt_tokens=reused.tokens + response.prompt_tokens,
            output_tokens=response.generation_tokens,
            cached_tokens=reused.tokens,
            **reader.ending(),
        )

    def _keep(self, tokens: list[int], cache: Any) -> None:
        """After speculation, either model's cache may lack the last token or two."""
        if self.draft_model is not None:
            if not all(hasattr(layer, "offset") and layer.is_trimmable() for layer in cache):
                return
            tokens = tokens[: min(layer.offset for layer in cache)]
            for layer in cache:
                layer.trim(layer.offset - len(tokens))
        self.prefixes.keep(tokens, cache)

    def _cache_for(self, prompt: list[int] | str) -> Reused:
        """With no prefix cache, the loop makes its own."""
        if isinstance(prompt, str) or not self.prefixes.is_kept:
            return Reused(None, 0)
        reused = self.prefixes.fetch(prompt)
        if reused.cache:
            return reused
        make_cache = require("make_prompt_cache", "models.cache")
        cache = make_cache(self.model, self.setup.max_kv_size)
        if self.setup.draft_tokens:
            cache += make_cache(self.model)
        elif self.draft_model is not None:
            cache += make_cache(self.draft_model)
        return Reused(cache, 0)

    def _options(self, request: CompletionRequest) -> dict[str, Any]:
        setup = self.setup
        name = "speculative_generate_step" if self._speculates else "generate_step"
        of_the_drafter = {"draft_model": self.draft_model}
        if setup.draft_tokens:
            of_the_drafter = {
                "draft_model": self._drafter(),
                "num_draft_tokens": setup.draft_tokens,
            }
        return all_taken(
            require(name, *_LOOPS),
            max_tokens=request.max_tokens,
            sampler=sampler_for(request),
            logits_processors=processors_for(request.sampling),
            prefill_step_size=setup.prefill_step,
            kv_bits=setup.kv_bits,
            kv_group_size=setup.kv_group_size,
            quantized_kv_start=setup.quantized_kv_start,
            max_kv_size=setup.max_kv_size,
            input_embeddings=self._embeddings(request) if setup.embeds_prompt else None,
            **(setup.options | of_the_drafter),
        )

    @property
    def _speculates(self) -> bool:
        return self.setup.draft_tokens > 0 or self.draft_model is not None

    def _drafter(self) -> Any:
        noise: list[mx.array] = []

        def with_noise(tokens: mx.array, logits: mx.array) -> mx.array:
            if not noise:
                noise.append(mx.array(drafter_noise(self.setup.drafter_noise, logits.shape[-1])))
            return logits + noise[0][tokens % len(noise[0])]

        return with_hook(self.model, with_noise)

    def _embeddings(self, request: CompletionRequest) -> Any:
        """Only a plain Llama is known to take its embeddings as they are."""
        if type(self.model).__module__ != "mlx_lm.models.llama":
            raise DeclinedError("its embeddings are not known")
        return self.model.model.embed_tokens(mx.array(request.tokens))

    def _is_beyond_its_cache(self, error: Exception) -> bool:
        """Say whether mlx-lm refused a setup that this model's kind of cache cannot serve."""
        if self.setup.kv_bits:
            return isinstance(error, NotImplementedError) or bool(_NO_KV_BITS.search(str(error)))
        cache = find("make_prompt_cache", "models.cache")(self.model)
        can_trim = find("can_trim_prompt_cache", "models.cache")
        return isinstance(error, ValueError) and self._speculates and not can_trim(cache)


def _recording(model: Any, fed: list[mx.array]) -> Any:
    def record(tokens: mx.array, logits: mx.array) -> mx.array:
        fed.append(tokens)
        return logits

    return with_hook(model, record)
