"""One request through the command `mlx_lm.generate`, run within this process."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mlx_referee.completions import CompletionRequest, DeclinedError, Ending, EngineSetup, Piece
from mlx_referee.worker.completer import make_piece
from mlx_referee.worker.engines.mlx_lm_completions.library import require

_FLAGS = {
    "temperature": "--temp",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "min_p": "--min-p",
    "min_tokens_to_keep": "--min-tokens-to-keep",
    "xtc_probability": "--xtc-probability",
    "xtc_threshold": "--xtc-threshold",
    "prefill_step": "--prefill-step-size",
    "kv_bits": "--kv-bits",
    "kv_group_size": "--kv-group-size",
    "quantized_kv_start": "--quantized-kv-start",
    "max_kv_size": "--max-kv-size",
    "draft_tokens": "--num-draft-tokens",
}
_ROLE_FLAGS = {"system": "--system-prompt", "user": "--prompt", "assistant": "--prefill-response"}
_NOT_OFFERED = ("tokens", "tools", "script", "stop_strings", "parses", "leaves_after")


class _LoopWatcher:
    """Takes the place of `stream_generate`, to see the tokens that the command does not print."""

    def __init__(self, request: CompletionRequest) -> None:
        self._request = request
        self._stream_generate = require("stream_generate", "generate", "utils")
        self.home = sys.modules[self._stream_generate.__module__]
        self.prompt: tuple[int, ...] | None = None
        self.responses: list[Any] = []

    def __call__(
        self, model: Any, tokenizer: Any, prompt: Any, *rest: Any, **keywords: Any
    ) -> Iterator[Any]:
        if not isinstance(prompt, str):
            self.prompt = tuple(int(token) for token in prompt)
        if not self._request.stops_at_end:  # the command has no flag for this
            tokenizer.eos_token_ids = set(self._request.extra_end_tokens)
        for response in self._stream_generate(model, tokenizer, prompt, *rest, **keywords):
            self.responses.append(response)
            yield response


def run_command(
    weights: Path, setup: EngineSetup, index: int, request: CompletionRequest
) -> Iterator[Piece | Ending]:
    """The pieces have no text. The ending has all that the command printed."""
    command = import_module("mlx_lm.generate")
    arguments = _arguments(weights, setup, request)
    _require_flags(command, arguments)
    watcher = _LoopWatcher(request)
    with (
        patch.object(sys, "argv", ["mlx_lm.generate", *arguments]),
        patch.object(watcher.home, "stream_generate", watcher),
        redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            command.main()
        except SystemExit as error:
            if error.code:
                raise RuntimeError(f"mlx_lm.generate exits with {error.code}.") from None
    for response in watcher.responses:
        from_draft = getattr(response, "from_draft", False)
        yield make_piece(index, request, int(response.token), response.logprobs, "", from_draft)
    last = watcher.responses[-1] if watcher.responses else None
    yield Ending(
        request=index,
        reason=getattr(last, "finish_reason", None),
        text=printed.getvalue().removesuffix("\n"),
        prompt=watcher.prompt,
        prompt_tokens=getattr(last, "prompt_tokens", None),
        output_tokens=getattr(last, "generation_tokens", None),
    )


def _arguments(weights: Path, setup: EngineSetup, request: CompletionRequest) -> list[str]:
    settings = request.sampling.given() | setup.given()
    del settings["entry"]
    if request.sampling.xtc_probability:  # the command's default threshold is not ours
        settings["xtc_threshold"] = request.sampling.xtc_threshold
    lacking = (settings.keys() - _FLAGS.keys()) | (request.given().keys() & _NOT_OFFERED)
    if lacking:
        raise DeclinedError(f"its command has no flag for {min(lacking)}")
    arguments = [f"--model={weights}", "--verbose=False", f"--max-tokens={request.max_tokens}"]
    arguments += _prompt_arguments(request)
    arguments += [f"{_FLAGS[name]}={value}" for name, value in settings.items()]
    if setup.draft_tokens:
        arguments.append(f"--draft-model={weights}")
    if request.extra_end_tokens:
        arguments += ["--extra-eos-token", *map(str, request.extra_end_tokens)]
    return arguments


def _prompt_arguments(request: CompletionRequest) -> list[str]:
    if not request.messages:
        return [f"--prompt={request.text}", "--ignore-chat-template"]
    roles = [message["role"] for message in request.messages]
    if roles != [role for role in _ROLE_FLAGS if role in roles]:
        raise DeclinedError("its command takes one turn")
    arguments = [f"{_ROLE_FLAGS[each['role']]}={each['content']}" for each in request.messages]
    if request.thinking is not None:
        config = json.dumps({"enable_thinking": request.thinking})
        arguments.append(f"--chat-template-config={config}")
    return arguments


def _require_flags(command: Any, arguments: list[str]) -> None:
    offered = re.findall(r"--[\w-]+", command.setup_arg_parser().format_help())
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag.startswith("--") and flag not in offered:
            raise DeclinedError(f"its command has no {flag}")
