"""The name of each check, with what it covers, in the order of the report. Pure."""

PLAIN_PASS = "plain-pass"
DECODE = "decode"
LONG_PROMPT = "long-prompt"
BATCH = "batch"
PREFIX = "prefix"
REUSE = "reuse"
SAVED_CACHE = "saved-cache"
BOUNDED_CACHE = "bounded-cache"
SPECULATION = "speculation"
OWN_TYPE = "own-type"
QUANTISED_CACHE = "quantised-cache"
SAMPLER = "sampler"
PENALTIES = "penalties"
MEMORY = "memory"
TOOL_CALLS = "tool-calls"
TEXT_CHECKS = ("prompt", "text", "stopping", TOOL_CALLS, "command")

CHECKS = {
    PLAIN_PASS: "the model's logits",
    DECODE: "one token after another",
    LONG_PROMPT: "prompts past the prefill step and the window",
    BATCH: "uneven batches that requests join and leave",
    PREFIX: "whole and partial prefixes from the cache",
    REUSE: "whether cached prefixes and drafts are used",
    SAVED_CACHE: "a cache that was saved and loaded",
    BOUNDED_CACHE: "a cache with a size limit",
    SPECULATION: "a drafter that is often wrong",
    OWN_TYPE: "accuracy in the model's own type",
    QUANTISED_CACHE: "accuracy with a quantised cache",
    SAMPLER: "temperature and each filter",
    PENALTIES: "each penalty and bias",
    "prompt": "the tokens of a text or a chat",
    "text": "streamed text",
    "stopping": "end tokens, stop strings and the length limit",
    TOOL_CALLS: "parsed tool calls and reasoning",
    "command": "the engine's command line",
    MEMORY: "memory over many requests",
}
TEMPLATE = "template"
SPECIAL_TOKENS = "special-tokens"
STOP_TOKENS = "stop-tokens"
OPTIONS = "options"
REPORTED = CHECKS | {
    TEMPLATE: "a conversion's chat template",
    SPECIAL_TOKENS: "its special tokens, and how it encodes text",
    STOP_TOKENS: "the tokens that end its replies",
    OPTIONS: "generating with the exact options that were given",
}
"""The last four run whenever a side has a conversion or options, whatever `--check` says."""
ESSENTIAL = (PLAIN_PASS, DECODE, BATCH, PREFIX)
"""The first case of each of these runs on every model, whatever it costs."""
OF_THE_ENGINE = (SAMPLER, PENALTIES, *TEXT_CHECKS)
"""These run on stand-ins, and do not depend on a model's architecture."""
OF_A_RUNTIME = (PLAIN_PASS, DECODE, LONG_PROMPT, BATCH, PREFIX, SAMPLER)
"""Those that the members of a user's runtime.py allow."""

# These are no checks, but a report says under their names that something was missing.
MINIATURE = "miniature"
REFERENCE = "reference"
ARCHITECTURES = "architectures"
TIMING = "timing"
GRADE = "grade"
