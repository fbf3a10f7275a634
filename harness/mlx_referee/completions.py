"""A completion, the one thing that an engine does for its users: what is asked, and what comes.

The referee and a worker share these types. They cross the pipe as JSON.
"""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct, field, to_builtins

TOP_LOGPROBS = 8
FAR = 1e9
"""In the place of infinity, which JSON lacks."""

TIMED_MODEL = "timed"
"""The name of the one model in a worker that is timed."""

DRAFT_MODEL = "draft_model"
ADAPTER = "adapter_path"
"""The two options of a side whose values are folders."""
LOAD_OPTIONS = (ADAPTER, "attn_implementation", "experts_implementation")
"""The options that count as a model is loaded. The others count for each request."""

FinishReason = Literal["length", "stop", "cancelled"]


def speculates(options: Mapping[str, Any]) -> bool:
    return DRAFT_MODEL in options or "prompt_lookup_num_tokens" in options


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A group of settings, each of which does nothing at its default."""

    def given(self) -> dict[str, Any]:
        """Return those that are not at their defaults."""
        return dict(to_builtins(self))

    def describe(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.given().items())


class SamplerSettings(Settings, frozen=True, kw_only=True):
    """How a token is chosen. A context size of None is the engine's own."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    min_tokens_to_keep: int = 1
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.0
    xtc_special_tokens: tuple[int, ...] = ()

    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    repetition_context_size: int | None = None
    presence_penalty: float = 0.0
    presence_context_size: int | None = None
    frequency_penalty: float = 0.0
    frequency_context_size: int | None = None
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()


class CompletionRequest(Settings, frozen=True, kw_only=True):
    """The prompt is one of `tokens`, `text` and `messages`."""

    tokens: tuple[int, ...] = ()
    text: str = ""
    messages: tuple[dict[str, Any], ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    thinking: bool | None = None
    """What the chat template gets as `enable_thinking`, if anything."""

    max_tokens: int
    sampling: SamplerSettings = SamplerSettings()
    script: tuple[int, ...] = ()
    """Tokens that the engine's loop is made to write, whatever the model would have."""
    stops_at_end: bool = False
    """Whether the model's end tokens end it."""
    extra_end_tokens: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    parses: bool = False
    """Whether reasoning and tool calls are taken out of the text."""
    logprobs: bool = False
    top_tokens: int = TOP_LOGPROBS
    """How many of the best tokens come with `logprobs`. A server may give fewer."""

    due_seconds: float = 0.0
    """In a batch, how long after the batch's start it is sent."""
    joins_after: int = 0
    """In a batch, how many of the engine's steps pass before it is sent."""
    leaves_after: int | None = None
    """After how many of its tokens it is cancelled."""
    withdrawn_at: int | None = None
    """In a batch, the step before which it is cancelled, while it waits or is prefilled."""
    checkpoint_at: int | None = None
    """In a batch, the length of a prefix of the prompt that is cached on its own."""


class EngineSetup(Settings, frozen=True, kw_only=True):
    """How an engine is set up for some requests. None is the engine's own default."""

    entry: Literal["stream", "whole", "command"] = "stream"
    """Its streaming calls, those that return a whole reply, or its command line."""
    batched: bool = False
    batch_size: int | None = None
    prefill_batch_size: int | None = None
    prefill_step: int | None = None
    prefix_cache: Literal["none", "memory", "file"] = "none"
    cache_entries: int | None = None
    cache_bytes: int | None = None
    kv_bits: int | None = None
    kv_group_size: int | None = None
    quantized_kv_start: int | None = None
    max_kv_size: int | None = None
    draft_tokens: int = 0
    """The drafter is the model itself, with `drafter_noise` on its logits."""
    drafter_noise: float = 0.0
    embeds_prompt: bool = False
    """Whether the model gets the prompt's embeddings in place of its tokens."""
    is_timed: bool = False
    """Whether each token has to be sent as soon as it is chosen. Its text is then not needed."""
    options: dict[str, Any] = field(default_factory=dict)
    """Those that the user gave the side, by the engine's own names."""
    counts_passes: bool = False
    seeded: bool = False
    """Whether a greedy request has a seed too, for which mlx_lm.server uses another loop."""


class Piece(Struct, frozen=True, tag=True, array_like=True):
    """A token, with the text that became final with it. `request` is an index.

    Log-probabilities are those after penalties and biases, and before filters and temperature.
    """

    request: int
    token: int
    text: str = ""
    logprob: float | None = None
    top_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()
    from_draft: bool = False


class Ending(Struct, frozen=True, kw_only=True, tag=True, array_like=True):
    """The end of a reply. What is None is not reported by that engine, or by that entry."""

    request: int
    reason: FinishReason | None
    text: str = ""
    """Any text that no piece had."""
    prompt: tuple[int, ...] | None = None
    """The tokens that the model was given for a text or for messages."""
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    """Both counts are the engine's own."""
    cached_tokens: int = 0
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    """Each has a `name` and its `arguments`."""
    passes: tuple[int, ...] = ()
    """How many tokens the model was fed at each call, if the setup `counts_passes`."""


class Declined(Struct, frozen=True, tag=True, array_like=True):
    """An engine cannot do what was asked. If it `raised`, it has the feature, but not here."""

    reason: str
    raised: bool = False


class DeclinedError(Exception):
    """Carries a `Declined`, on either side of the pipe."""

    def __init__(self, reason: str, *, raised: bool = False) -> None:
        super().__init__(reason)
        self.declined = Declined(reason, raised)


class EngineTraits(Struct, frozen=True, kw_only=True):
    """What the checks need to know of an engine that has loaded a model."""

    float_type: str
    prefill_step: int | None = None
    sampler_order: tuple[str, ...] = ()
    """The names in `SamplerSettings`, in the order in which the engine applies them."""
    penalty_context: int | None = None
    """How many tokens a penalty sees by default, if not all."""
    normalises: bool = True
    """If not, what it reports are log-probabilities only up to a constant."""


class PlainRow(Struct, frozen=True, tag=True, array_like=True):
    """One position of a plain pass: the log-probabilities that were asked for, and the best."""

    logprobs: tuple[float, ...]
    top_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]


class TokenGrade(Struct, frozen=True, kw_only=True, tag=True, array_like=True):
    """One position of a graded text. A loss is minus the log-probability of the text's token."""

    kl: float
    agrees: bool
    base_loss: float
    head_loss: float
