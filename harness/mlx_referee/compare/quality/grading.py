"""Has BASE write its logits for some texts to disk, and then has HEAD decode the same tokens.

So the two are never loaded together, and no worker holds more than one text's logits.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

from msgspec import structs

from mlx_referee.compare.quality.figures import make_grade
from mlx_referee.compare.quality.graded_workers import (
    GRADED_MODEL,
    grading_bench,
    load_graded,
    start_graded,
)
from mlx_referee.compare.quality.passages import Passages
from mlx_referee.compare.side_options import lossy_options
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.completions import EngineSetup, TokenGrade
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.grades import Grade
from mlx_referee.isolation.caps import usable_cores
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.completions.client import CompletionsClient
from mlx_referee.measure.engine import Contenders, Engine, blaming
from mlx_referee.measure.runtime import threads_for
from mlx_referee.storage.cache import require_room

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

_BYTES_A_LOGIT = 4
_MOST_WORKERS = 4
_SECONDS_WORTH_A_WORKER = 20


def grade(model: ModelBench, engines: Contenders, passages: Passages) -> Grade:
    """Raises RunError for a crash, and DeclinedError if an engine gives no logits."""
    grader = _Grader(model, passages)
    grader.write_reference(engines.baseline)
    return make_grade(
        grader.decode(engines.candidate),
        passages.lead,
        base_bytes=model.size.stored_bytes,
        head_bytes=model.head_size.stored_bytes,
    )


def decoding_seconds(model: ModelBench, tokens: int) -> float:
    """Estimate one worker's time."""
    return tokens * model.head_size.token_seconds(not model.bench.on_gpu).decode


@dataclass(frozen=True)
class _Grader:
    model: ModelBench
    passages: Passages

    def write_reference(self, base: Engine) -> None:
        """The files stay in the workshop, for the model's other conversions."""
        if self._folder.exists():
            return
        bench = self.model.bench
        bench.progress.stage("Reading the texts on BASE", len(self.passages.texts))
        unfinished = self._folder.with_suffix(".unfinished")
        unfinished.mkdir(exist_ok=True)
        require_room(unfinished, self._reference_bytes, "Grading")
        with blaming(base), start_graded(base, self._bench(1), outputs=[unfinished]) as worker:
            client = self._load(worker, base)
            for number, tokens in enumerate(self.passages.texts):
                client.write_logits(
                    GRADED_MODEL, tokens, self.passages.lead, unfinished / str(number)
                )
                bench.progress.advance(1)
        unfinished.rename(self._folder)

    def decode(self, head: Engine) -> list[list[TokenGrade]]:
        progress = self.model.bench.progress
        progress.stage("Grading HEAD", len(self.passages.texts))
        count = self._worker_count
        idle = SimpleQueue[CompletionsClient]()

        def grade_text(number: int) -> list[TokenGrade]:
            client = idle.get()
            try:
                return self._grade_text(client, head, number)
            finally:
                idle.put(client)
                progress.advance(1)

        with ExitStack() as stack:
            starts = [start_graded(head, self._bench(count), [self._folder]) for _ in range(count)]
            workers = [stack.enter_context(each) for each in starts]
            pool = stack.enter_context(threads_for(workers))
            for client in pool.map(lambda worker: self._load(worker, head), workers):
                idle.put(client)
            return list(pool.map(grade_text, range(len(self.passages.texts))))

    def _grade_text(self, client: CompletionsClient, head: Engine, number: int) -> list[TokenGrade]:
        tokens = self.passages.texts[number]
        lead = self.passages.lead
        setup = EngineSetup(options=lossy_options(head.options))
        grades = client.grade(GRADED_MODEL, setup, tokens, lead, self._folder / str(number))
        if len(grades) != len(tokens) - lead:
            counts = f"{len(grades)} of its {len(tokens) - lead} tokens"
            raise RunError(Code.STOPPED_SHORT, f"A graded text got {counts}.")
        return grades

    @property
    def _folder(self) -> Path:
        return self.model.workshop / self.passages.digest

    @property
    def _reference_bytes(self) -> int:
        vocabulary = self.model.bench.model_setting("vocab_size") or 0
        return _BYTES_A_LOGIT * vocabulary * self.passages.graded_tokens

    @property
    def _worker_count(self) -> int:
        """On a CPU, a second thread adds little to decoding, but a second worker doubles it."""
        model = self.model
        if model.bench.on_gpu:
            return 1
        worthwhile = decoding_seconds(model, self.passages.graded_tokens) / _SECONDS_WORTH_A_WORKER
        fitting = 2 * model.pairs_that_fit(in_float32=True)
        return max(min(int(worthwhile), fitting, usable_cores(), _MOST_WORKERS), 1)

    def _bench(self, workers: int) -> Bench:
        bench = grading_bench(self.model.bench, workers)
        limits = structs.replace(bench.limits, weights_gb=1 + 2 * self._reference_bytes / 1e9)
        return replace(bench, limits=limits)

    def _load(self, worker: "Worker", engine: Engine) -> CompletionsClient:
        bench = self._bench(1)
        client = CompletionsClient(worker, bench.limits)
        load_graded(client, engine, bench)
        return client
