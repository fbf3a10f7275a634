"""Checks a candidate against the baseline on a list of requests, with no clock."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Event

from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.golden import Case
from mlx_referee.measure.comparison import Compared, compare
from mlx_referee.measure.engine import Bench, Engine
from mlx_referee.measure.kernels import keep_kernels, must_compile
from mlx_referee.measure.logits import Reading
from mlx_referee.measure.runtime import LOAD_WORK, Script, load_runtime, turns_of
from mlx_referee.progress import Progress

Requests = Sequence[Case | Script]
_log = logging.getLogger(__name__)


@dataclass
class Answers:
    """One side's replies to each request, up to the one on which it failed."""

    readings: list[list[Reading]] = field(default_factory=list)
    failure: RunError | None = None

    def whole(self) -> list[list[Reading]]:
        if self.failure is not None:
            raise self.failure
        return self.readings


def work_of(bench: Bench, requests: Requests) -> float:
    turns = (turns_of(r.prompt_tokens, r.fed_tokens, bench.chunk_tokens) for r in requests)
    return LOAD_WORK + sum(turn.work for each in turns for turn in each)


def answer(
    bench: Bench,
    engine: Engine,
    requests: Requests,
    seed: str,
    stop: Event | None = None,
    public: bool = False,
) -> Answers:
    """Put the requests to one fresh worker, a token at a time, just as a timed session does.

    If they are `public`, the engine's later workers may be given the kernels that it compiled.
    """
    answers = Answers()
    try:
        with load_runtime(bench, engine, seed) as runtime:
            for request in requests:
                if stop is not None and stop.is_set():
                    break
                readings = runtime.answer(request)
                runtime.enforce_caps()
                answers.readings.append(readings)
                bench.progress.advance(work_of(bench, [request]) - LOAD_WORK)
            if public and must_compile(bench, engine):
                runtime.freeze_between_turns()
                keep_kernels(bench, engine, runtime.worker.scratch)
    except RunError as error:
        if error.exit is not Exit.FAILED and error.code is not Code.BASELINE_FAILED:
            raise
        answers.failure = error
    _log.debug("The %s answered %d requests.", engine.side, len(answers.readings))
    return answers


def answer_both(
    bench: Bench, baseline: Engine, candidate: Engine, requests: Requests, seed: str, together: bool
) -> tuple[Answers, Answers]:
    """Return both sides' answers to public requests. With `together`, both run at once."""
    ask = partial(answer, seed=seed, public=True)
    if not together:
        trusted = ask(bench, baseline, requests)
        done = requests[: len(trusted.readings)]
        return trusted, ask(bench, candidate, done) if done else Answers()
    with ThreadPoolExecutor(1) as pool:
        quiet, stop = replace(bench, progress=Progress()), Event()
        future = pool.submit(ask, quiet, baseline, requests, stop=stop)
        try:
            given, trusted = ask(bench, candidate, requests), future.result()
        finally:
            stop.set()
    if trusted.failure is not None:  # or a candidate could starve it, to have a request skipped
        alone = ask(quiet, baseline, requests[len(trusted.readings) :])
        trusted = Answers(trusted.readings + alone.readings, alone.failure)
    return trusted, given


def compare_answers(
    bench: Bench, requests: Requests, trusted: Answers, given: Answers
) -> list[Compared]:
    """Compare the requests that the baseline could do. Raises if the candidate failed on one.

    The baseline has to do every golden case. Any other request is left out if it cannot.
    """
    done = len(trusted.readings)
    if trusted.failure is not None and any(request.steps for request in requests[done:]):
        raise trusted.failure
    if given.failure is not None and len(given.readings) < done:
        request = requests[len(given.readings)]
        where = f"Case {request.name}, with a prompt of {len(request.prompt_tokens):,} tokens:"
        raise RunError(given.failure.code, f"{where}\n{given.failure.detail}")
    rows = zip(requests, trusted.readings, given.readings, strict=False)
    return [compare(request, bench.chunk_tokens, *readings) for request, *readings in rows]
