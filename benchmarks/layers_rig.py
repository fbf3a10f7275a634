"""Two sandboxed workers that serve many miniatures, since starting them takes most of the time."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.checks import Edit, make_side
from mlx_referee.compare.checks.checked_side import CheckedSide, CheckedSides, CheckSubject
from mlx_referee.compare.checks.examination import Examination, attempt
from mlx_referee.compare.checks.exchanges import random_tokens
from mlx_referee.compare.checks.model_cases import ModelCases
from mlx_referee.compare.checks.model_shape import read_shape
from mlx_referee.compare.checks.plain_pass import PlainPassCase
from mlx_referee.compare.checks.small_tokenizers import VOCABULARY, write_small_tokenizer
from mlx_referee.compare.checks.verdicts import Crash, JudgedCase
from mlx_referee.compare.copies import LeftOut
from mlx_referee.compare.environments import Recipe, prepare_side
from mlx_referee.compare.layers.locating import locate
from mlx_referee.compare.layers.search import TOKENS_IN_16_BITS, search_layers
from mlx_referee.compare.layers.tapped_sides import TappedSides
from mlx_referee.compare.options import CompareOptions
from mlx_referee.compare.plan import Work
from mlx_referee.compare.sides import FolderSource, Installed, Pins, Source
from mlx_referee.compare.stopping import StopRule
from mlx_referee.compare.testbed import ModelBench, Testbed
from mlx_referee.formats.divergence import LayerSearch
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import temporary_folder

TORCH = "torch==2.13.0"
PREFILL_STEP = 2048


class LayerRig:
    """BASE makes the miniatures, as it would in a comparison."""

    def __init__(self, model: ModelBench, sides: CheckedSides, library: str) -> None:
        assert model.miniature is not None
        self._model = model
        self._sides = sides
        self._library = library
        self._first_subject = CheckSubject("a first miniature", model.miniature.small)
        self.workshop = model.workshop

    @contextmanager
    def with_edited_head(self, edits: Sequence[Edit]) -> Iterator["LayerRig"]:
        """HEAD becomes a copy of mlx-lm with these edits. BASE's worker goes on."""
        with temporary_folder() as folder:
            copy = make_side(folder / "copy", edits)
            recipe = Recipe("candidate", FolderSource(copy, Path(copy)), "mlx-lm")
            engine = prepare_side(recipe, folder / "candidate", Progress(), LeftOut())
            with closing(CheckedSide(self._model.bench, engine, self.workshop, seed=0)) as head:
                yield LayerRig(self._model, replace(self._sides, head=head), self._library)

    def miniature(self, model_type: str) -> CheckSubject | Crash:
        # A worker writes only to its scratch, which is also the folder that it runs in.
        base = self._sides.base
        result = attempt(
            lambda: base.ask(
                self._first_subject,
                "write_miniature",
                type(None),
                library=self._library,
                model_type=model_type,
                config=None,
                vocabulary=VOCABULARY,
                out=".",
                seed=0,
            )
        )
        if isinstance(result, Crash):
            return result
        folder = Path(tempfile.mkdtemp(dir=self._model.workshop))
        for name in ("config.json", "model.safetensors"):
            base.move_from_scratch(name, folder / name)
        write_small_tokenizer(folder)
        return CheckSubject("the miniature", folder)

    def plain_passes(
        self, subject: CheckSubject, most_cases: int | None = None
    ) -> list[JudgedCase] | Crash:
        """Judge the cases of `plain-pass`, shortest first. A crash says whose it was."""
        assert subject.folder is not None
        cases = ModelCases(subject, read_shape(subject.folder), PREFILL_STEP, seed=0).all()
        plain = [case for case in cases if isinstance(case, PlainPassCase)]
        judged = Examination(self._sides, (), Progress()).judge_all(plain[:most_cases])
        for each in judged:
            for name, result in ((self._library, each.base), ("mlx-lm", each.head)):
                if isinstance(result, Crash):
                    return Crash(result.kind, f"{name}: {_cause_of(result)}")
        return judged

    def search(self, judged: Sequence[JudgedCase]) -> LayerSearch | None:
        return search_layers(judged, self._sides, self._model, are_shipped=True)

    def search_in_16_bits(self, subject: CheckSubject) -> LayerSearch:
        subject = subject.in_its_own_type()
        self._sides.base.traits(subject)
        sides = TappedSides(
            yardstick=self._sides.base,
            head=self._sides.head,
            subject=subject,
            workshop=self._model.workshop,
            fit_together=True,
        )
        assert subject.folder is not None
        tokens = random_tokens([0], TOKENS_IN_16_BITS, VOCABULARY)
        has_ties = read_shape(subject.folder).has_experts
        return locate(sides, tokens, against="BASE", has_ties=has_ties)


def _cause_of(crash: Crash) -> str:
    """An exception's message may have many lines."""
    _, kind, message = crash.detail.rpartition(f"{crash.kind}:")
    return " ".join(f"{kind}{message}".split()) if kind else crash.last_line


@contextmanager
def open_rig(base_engine: str) -> Iterator[LayerRig]:
    """HEAD is the installed mlx-lm."""
    base_source: Source = Installed()
    if base_engine == "transformers" and find_spec("torch") is None:
        base_source = Pins(TORCH, (TORCH,))
    recipes = [
        Recipe("baseline", base_source, base_engine),
        Recipe("candidate", Installed(), "mlx-lm"),
    ]
    testbed = Testbed(_options(), Progress())
    with ExitStack() as stack:
        folder = stack.enter_context(temporary_folder())
        engines = [
            prepare_side(each, folder / each.side, Progress(), LeftOut()) for each in recipes
        ]
        model = stack.enter_context(testbed.open(testbed.models[0], engines))
        base, head = (
            stack.enter_context(closing(CheckedSide(model.bench, engine, model.workshop, seed=0)))
            for engine in engines
        )
        yield LayerRig(model, CheckedSides(base=base, head=head), base_engine)


def _options() -> CompareOptions:
    return CompareOptions(
        base=None,
        head=None,
        models=["mini:llama"],
        repo=Path(),
        engine="mlx-lm",
        head_engine=None,
        work=Work(kinds=(), sweep=(), stop=StopRule(), quick=True, timed=False),
        texts=(),
        max_slowdown=0,
        device="cpu",
        bisect=False,
    )
