"""Times free generation in paired sessions. Each worker streams tokens, and is frozen in turn."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.timings import Counters, ScenarioRun, Schedule, WorkerRun
from mlx_referee.measure.engine import Bench, Engine, blaming
from mlx_referee.measure.kernels import must_compile
from mlx_referee.measure.latency import Arrivals, reader_pace
from mlx_referee.measure.pairing import Pairing, alternating, groups, open_pairing, orders
from mlx_referee.measure.prompts import Exchange, Programme, Prompt, vocabulary_of
from mlx_referee.measure.runtime import LOAD_WORK, PREFILL_TOKEN_WORK, LoadedRuntime
from mlx_referee.measure.sessions import Session
from mlx_referee.progress import Progress
from mlx_referee.sampling import REPORTED_LOGITS
from mlx_referee.stats import significant

_TOKEN: Any = tuple[int, int, list[int], list[float | None]] | None
"""JSON has no NaN or infinity, so they arrive as None. None in a token's place ends a call."""
_INSTANT = 1e-6


@dataclass(frozen=True)
class Written:
    """What a side wrote for one request, and when on its own clock each token came."""

    scenario: str
    turn: int
    stream: int
    prompt: Prompt
    before: "Written | None"
    """The same stream's turn before."""
    ids: Sequence[int]
    top_ids: NDArray[np.int32]
    top_logits: NDArray[np.float32]
    seconds: NDArray[np.float64]

    @property
    def history(self) -> list[int]:
        return history_after(self.before)


def history_after(last: Written | None) -> list[int]:
    """Return all of a stream's tokens, up to the end of this turn."""
    return [*last.history, *last.prompt.tokens, *last.ids] if last else []


@dataclass(frozen=True)
class _Call:
    """One turn of an exchange, on one worker."""

    exchange: Exchange
    turn: int
    earlier: Sequence[Written | None]
    tokens: list[tuple[Any, float]] = field(default_factory=list)

    @property
    def prompts(self) -> Sequence[Prompt]:
        return self.exchange.turns[self.turn]

    def error(self, code: Code, detail: str) -> RunError:
        return RunError(code, f"Scenario {self.exchange.scenario}, turn {self.turn + 1}: {detail}")


class Generator:
    """A loaded runtime that generates. Its clock runs to a call's end, past the last token."""

    def __init__(self, runtime: LoadedRuntime, vocabulary: int) -> None:
        self.runtime, self._vocabulary = runtime, vocabulary
        self.written: list[Written] = []
        self.seconds: dict[str, float] = {}
        self.peaks: dict[str, int] = {}
        self.warm_up_seconds = 0.0
        self._unsent: list[dict[str, Any]] | None = None
        self.busy = False

    def begin(self, exchange: Exchange, turn: int) -> None:
        prompts = exchange.turns[turn]
        earlier = self.written[-len(prompts) :] if turn else [None] * len(prompts)
        self._call, self.busy = _Call(exchange, turn, earlier), True
        self._unsent = [p.order(history_after(e)) for p, e in zip(prompts, earlier, strict=True)]
        self._wanted = sum(len(prompt.offsets) for prompt in prompts)
        with blaming(self.runtime.engine):
            self.runtime.worker.tree.restart_peak()
        self.runtime.restart_clock()

    def work(self, seconds: float) -> None:
        """Let the worker run for this long, or until the call ends."""
        runtime, worker, tokens = self.runtime, self.runtime.worker, self._call.tokens
        with runtime.timing(), runtime.turn(more=False) as deadline:
            if self._unsent is not None:
                worker.send("generate", deadline, orders=self._unsent)
                self._unsent = None
            end = monotonic() + seconds
            while self.busy and monotonic() < end and (end > deadline or worker.has_reply(end)):
                if (token := worker.receive(_TOKEN, deadline)) is None:
                    self.busy = False
                elif len(tokens) < self._wanted:
                    tokens.append((token, runtime.now()))
                else:
                    raise self._call.error(Code.INVALID_TOKEN, "a token came after the last one.")

    def finish(self) -> None:
        """Stop the clock, once the rival has finished too, and check the tokens' form."""
        self.runtime.charge_out_of_turn()
        name = self._call.exchange.scenario
        self.seconds[name] = self.seconds.get(name, 0) + self.runtime.elapsed
        self.peaks[name] = max(self.peaks.get(name, 0), self.runtime.peak_memory_bytes())
        with blaming(self.runtime.engine):
            self.written += _sorted_out(self._call, self._vocabulary)

    def end_warm_up(self) -> float | None:
        """Forget what was done so far, and return the usual time between its first tokens."""
        pace = float(np.median(np.diff(self.written[0].seconds))) if self.written else None
        self.warm_up_seconds, self.runtime.out_of_turn_seconds = sum(self.seconds.values()), 0.0
        self.written, self.seconds, self.peaks = [], {}, {}
        return pace

    def record(self, baseline: "Generator") -> WorkerRun:
        return WorkerRun(
            load_seconds=self.runtime.load_seconds,
            warm_up_seconds=max(self.warm_up_seconds, _INSTANT),
            peak_ram_gb=significant(max(*self.peaks.values(), self.runtime.card_bytes) / 1e9, 3),
            out_of_turn_seconds=self.runtime.out_of_turn_seconds,
            counters=Counters(),
            requests=(),
            scenarios=tuple(self._scenario(name, baseline) for name in sorted(self.seconds)),
        )

    def arrivals(self, scenario: str) -> list[Arrivals]:
        """Return when each token came, for each request of this scenario."""
        return [each.seconds for each in self.written if each.scenario == scenario]

    def _scenario(self, name: str, baseline: "Generator") -> ScenarioRun:
        times = self.arrivals(name)
        gaps = np.concatenate(list(map(np.diff, times)))
        usual, slow = np.quantile(gaps, [0.5, 0.99])
        return ScenarioRun(
            name=name,
            requests=len(times),
            output_tokens=sum(map(len, times)),
            seconds=self.seconds[name],
            first_token_seconds=float(np.median([each[0] for each in times])),
            between_tokens_p50_seconds=float(usual),
            between_tokens_p99_seconds=max(float(slow), _INSTANT),
            reader_pace_seconds=fmean(map(reader_pace, times, baseline.arrivals(name))),
            longest_gap_seconds=float(gaps.max()),
            peak_ram_gb=significant(max(self.peaks[name], self.runtime.card_bytes) / 1e9, 3),
        )


def _sorted_out(call: _Call, vocabulary: int) -> list[Written]:
    """Give each token to its request. Raises RunError unless each has its own full count."""
    streams: list[list[Any]] = [[] for _ in call.prompts]
    for (stream, chosen, ids, logits), seconds in call.tokens:
        if not 0 <= stream < len(streams):
            raise call.error(Code.INVALID_TOKEN, f"there is no request {stream}.")
        where = f"request {stream}, position {len(streams[stream])}"
        if len(streams[stream]) == len(call.prompts[stream].offsets):
            raise call.error(Code.INVALID_TOKEN, f"{where} is past the request's end.")
        if not all(0 <= token < vocabulary for token in (chosen, *ids)):
            raise call.error(Code.INVALID_TOKEN, f"{where} has an id outside the vocabulary.")
        if not _is_a_top(ids, logits):
            wanted = f"{REPORTED_LOGITS} different ids with finite logits, best first"
            raise call.error(Code.INVALID_LOGITS, f"{where} does not report {wanted}.")
        streams[stream].append((chosen, ids, logits, seconds))
    written = []
    for stream, (prompt, rows) in enumerate(zip(call.prompts, streams, strict=True)):
        if len(rows) < len(prompt.offsets):
            counts = f"{len(rows)} of its {len(prompt.offsets)} tokens"
            raise call.error(Code.STOPPED_SHORT, f"request {stream} got {counts}.")
        chosen, ids, logits, times = zip(*rows, strict=True)
        tops = np.array(ids, np.int32), np.array(logits, np.float32)
        place = call.exchange.scenario, call.turn, stream, prompt, call.earlier[stream]
        written.append(Written(*place, array("i", chosen), *tops, np.array(times)))
    return written


def _is_a_top(ids: Sequence[int], logits: Sequence[Any]) -> bool:
    return (
        len(ids) == len(set(ids)) == len(logits) == REPORTED_LOGITS
        and all(logit is not None and abs(logit) < 1e30 for logit in logits)
        and list(logits) == sorted(logits, reverse=True)
    )


def give_noise(bench: Bench, runtime: LoadedRuntime, seed: str) -> None:
    runtime.restart_clock()
    with runtime.turn(more=False) as deadline:
        runtime.worker.send("noise", deadline, seed=seed, vocabulary=vocabulary_of(bench))
        runtime.worker.receive(type(None), deadline)


def work_of(exchanges: Sequence[Exchange]) -> float:
    """Return the rough cost in decode steps, for the progress bar alone."""
    return sum(
        sum(len(p.tokens) for p in turn) * PREFILL_TOKEN_WORK + max(len(p.offsets) for p in turn)
        for exchange in exchanges
        for turn in exchange.turns
    )


def converse(
    sides: Sequence[Generator],
    exchanges: Sequence[Exchange],
    stint_seconds: float = math.inf,
    advance: Callable[[float], None] = lambda work: None,
) -> None:
    """Have each side do these. Stints are of one length, in which no side has a say."""
    directions = alternating(sides)
    for exchange in exchanges:
        for turn in range(len(exchange.turns)):
            for side in sides:
                side.begin(exchange, turn)
            while any(side.busy for side in sides):
                for side in next(directions):
                    if side.busy:
                        alone = sum(each.busy for each in sides) == 1
                        side.work(math.inf if alone else max(stint_seconds, _SHORTEST_STINT))
            for side in sides:
                side.finish()
        advance(len(sides) * work_of([exchange]))


_SHORTEST_STINT = 0.005


def run_programme(
    pairing: Pairing,
    order: Sequence[Engine],
    programme: Programme,
    schedule: Schedule,
    stint_seconds: float,
) -> list[Generator]:
    """Run one session, with a fresh worker for each engine. Return the sides in that order."""
    done, bench = [], pairing.bench
    vocabulary = vocabulary_of(bench)

    def prime(runtime: LoadedRuntime) -> Generator:
        give_noise(bench, runtime, programme.seed)
        converse([side := Generator(runtime, vocabulary)], programme.warm_up)
        return side

    def rehearse(runtime: LoadedRuntime) -> None:
        side = prime(runtime)
        if bench.device != "cpu" and must_compile(bench, runtime.engine):
            converse([side], programme.rehearsal)

    def warm_up(runtimes: Sequence[LoadedRuntime]) -> tuple[list[Generator], float | None]:
        sides = list(map(prime, runtimes))
        paces = {side.runtime.engine.side: side.end_warm_up() for side in sides}
        return sides, paces.get("baseline")

    for group in groups(order, schedule):
        with pairing.loaded(group, "", rehearse) as runtimes:
            sides = pairing.settle(partial(warm_up, runtimes))
            bench.progress.advance(len(sides) * work_of(programme.warm_up))
            for runtime in runtimes if bench.cold_files else ():
                runtime.make_files_cold()
            converse(sides, programme.timed, stint_seconds, bench.progress.advance)
        done += sides
    return done


@dataclass(frozen=True)
class Texts:
    """What both sides wrote in one session, request by request."""

    seed: str
    baseline: Sequence[Written]
    candidate: Sequence[Written]


def time_generation(
    bench: Bench,
    baseline: Engine,
    candidate: Engine,
    programmes: Mapping[int, Programme],
    schedule: Schedule,
    stint_seconds: float,
) -> tuple[list[Session], list[Texts]]:
    """Time a session for each programme. The times count only once the texts pass their replay."""
    work = sum(LOAD_WORK + work_of([*each.warm_up, *each.timed]) for each in programmes.values())
    bench.progress.stage(f"Timing {len(programmes)} paired sessions ({schedule})", 2 * work)
    sessions, texts = [], []
    turns = orders(programmes, baseline, candidate)
    with open_pairing(bench, len(programmes)) as pairing:
        for (index, programme), order in zip(programmes.items(), turns, strict=True):
            sides = run_programme(pairing, order, programme, schedule, stint_seconds)
            control, entrant = sides if order[0] is baseline else sides[::-1]
            sessions.append(
                Session(
                    index,
                    order[0].side,
                    schedule,
                    control.record(control),
                    entrant.record(control),
                    pairing.take_settling(),
                )
            )
            texts.append(Texts(programme.seed, control.written, entrant.written))
    return sessions, texts


def write(bench: Bench, engine: Engine, programme: Programme) -> list[Written]:
    """Have one fresh worker do a programme, for its tokens and not for its times."""
    work = LOAD_WORK + work_of([*programme.warm_up, *programme.timed])
    bench.progress.stage(f"Generating with the {engine.side}", work)
    return run_programme(Pairing(bench), [engine], programme, "exclusive", math.inf)[0].written


def write_both(
    bench: Bench, baseline: Engine, candidate: Engine, programme: Programme, together: bool
) -> Texts:
    """Have each side do a programme.

    With `together`, both run at once. If both fail, the failure is the baseline's.
    """
    if not together:
        return Texts(programme.seed, *(write(bench, e, programme) for e in (baseline, candidate)))
    with ThreadPoolExecutor(1) as pool:
        trusted = pool.submit(write, replace(bench, progress=Progress()), baseline, programme)
        try:
            given = write(bench, candidate, programme)
        except RunError:
            trusted.result()
            raise
        return Texts(programme.seed, trusted.result(), given)
