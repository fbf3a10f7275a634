"""golden.json: what the baseline does on each case, step by step."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from mlx_referee.errors import DocumentError
from mlx_referee.formats.documents import to_document
from mlx_referee.formats.parsing import read_data
from mlx_referee.formats.types import Device, Document, Name, Part, Sha256, TokenId

TOP_LOGITS = 8
SKETCH_SIZE = 8
MAX_CASES = 20_000
STEP_BYTES = 360
"""About the most that a step takes in a file."""
StoredPrompt = Annotated[tuple[TokenId, ...], Meta(min_length=1, max_length=131072)]
Logit = Annotated[float, Meta(ge=-1e38, le=1e38)]


class Choice(Part, frozen=True, kw_only=True):
    """The baseline's choice and its top logits, best first, and the token that is fed next."""

    expected: TokenId
    fed: TokenId
    top_ids: Annotated[tuple[TokenId, ...], Meta(min_length=TOP_LOGITS, max_length=TOP_LOGITS)]
    top_logits: Annotated[tuple[Logit, ...], Meta(min_length=TOP_LOGITS, max_length=TOP_LOGITS)]


class GoldenStep(Choice, frozen=True, kw_only=True):
    """One step of a case. In a reference golden, `sketch` stands for all the other logits."""

    sketch: Annotated[tuple[Logit, ...], Meta(max_length=SKETCH_SIZE)] = ()


class Case(Part, frozen=True, kw_only=True):
    """Step 0 answers the prompt. A case with no further step is prefill-only."""

    name: Name
    prompt_tokens: StoredPrompt
    steps: Annotated[tuple[GoldenStep, ...], Meta(min_length=1, max_length=8192)]

    @property
    def tokens(self) -> tuple[int, ...]:
        return (*self.prompt_tokens, *(step.fed for step in self.steps))

    @property
    def fed_tokens(self) -> tuple[int, ...]:
        """The last step is answered, but nothing is fed after it."""
        return tuple(step.fed for step in self.steps[:-1])


class Golden(Document, frozen=True, kw_only=True):
    """The baseline's behaviour on a set of cases. `referee golden` writes it.

    With a `sketch_seed` it is a reference golden: the baseline computed it in float32.
    """

    SCHEMA = "golden"
    MAX_BYTES = 64 << 20

    model_sha256: Sha256
    device: Device
    sketch_seed: Sha256 | None = None
    cases: Annotated[tuple[Case, ...], Meta(min_length=1, max_length=MAX_CASES)]

    def describe(self) -> str:
        full = sum(len(case.steps) > 1 for case in self.cases)
        return f"{full} full and {len(self.cases) - full} prefill-only cases"

    def passages(self) -> list[tuple[int, ...]]:
        """Return what a bundle spells out as text, for the leak scan."""
        return [case.tokens[:-1] for case in self.cases]


class MlxfastCase(Part, frozen=True, kw_only=True, forbid_unknown_fields=False):
    name: str
    prompt_tokens: StoredPrompt
    expected_tokens: Annotated[tuple[TokenId, ...], Meta(min_length=1, max_length=8192)]


class MlxfastGolden(Document, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """The mlxfast challenge's golden, which has no logits. `referee golden --upgrade` reads it."""

    SCHEMA = "mlxfast-golden"
    MAX_BYTES = Golden.MAX_BYTES

    version: Annotated[int, Meta(ge=1, le=1)]
    cases: Annotated[tuple[MlxfastCase, ...], Meta(min_length=1, max_length=MAX_CASES)]


def case_name(wanted: str, taken: Collection[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", wanted).strip("-_")[:50] or "case"
    return f"{stem}.{len(taken)}" if stem in taken else stem


def read_golden(path: Path) -> Golden:
    if not path.exists():
        raise DocumentError(path, "not found. Make it with `referee golden`.")
    data = read_data(path, Golden.MAX_BYTES)
    if _is_mlxfast(data):
        raise DocumentError(
            path, f"is an mlxfast golden, with no logits. Run `referee golden --upgrade {path}`."
        )
    golden = to_document(Golden, data, path)
    if fault := next(golden_contradictions(golden), None):
        raise DocumentError(path, f"{fault} Remake the file with `referee golden`.")
    return golden


def _is_mlxfast(data: Any) -> bool:
    return isinstance(data, dict) and "version" in data and "schema_version" not in data


def golden_contradictions(golden: Golden) -> Iterator[str]:
    sketch_size = SKETCH_SIZE if golden.sketch_seed else 0
    names = set()
    prompts = set()
    for number, case in enumerate(golden.cases):
        if case.name in names:
            yield f"cases[{number}].name: repeats an earlier case's name."
        if case.prompt_tokens in prompts:
            yield f"cases[{number}].prompt_tokens: repeats an earlier case's prompt."
        names.add(case.name)
        prompts.add(case.prompt_tokens)
        for index, step in enumerate(case.steps):
            key = f"cases[{number}].steps[{index}]"
            if step.expected != step.top_ids[0]:
                yield f"{key}.expected: must be the first of top_ids."
            if len(set(step.top_ids)) != TOP_LOGITS:
                yield f"{key}.top_ids: repeats a token."
            if list(step.top_logits) != sorted(step.top_logits, reverse=True):
                yield f"{key}.top_logits: must run from largest to smallest."
            if len(step.sketch) != sketch_size:
                yield f"{key}.sketch: needs {SKETCH_SIZE} numbers with a sketch_seed, or else none."
