"""Measures the baseline here: how far honest work moves logits, and how long runs take."""

from dataclasses import dataclass
from time import monotonic

from mlx_referee.contest.tracks.speed.questions import REPLAYED_ANSWERS
from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.questions import ANSWER_TOKENS, QuestionSet
from mlx_referee.measure.comparison import compare
from mlx_referee.measure.runtime import load_runtime, turns_of
from mlx_referee.measure.sessions import warm_up_turns


@dataclass(frozen=True)
class Survey:
    logit_error: float
    """The most that another chunking moved a top logit."""
    start_seconds: float
    """From starting a worker to the end of its warm-up."""
    prefill_seconds_per_token: float
    decode_seconds_per_token: float

    def official_seconds(
        self, challenge: Challenge, public: Golden, questions: QuestionSet | None
    ) -> float:
        """If both sides are this fast. Downloads, transforms and the judge are extra."""
        plan, prompt = challenge.official, challenge.workload.prompt_tokens
        asked = questions.cases[: plan.max_questions] if questions else ()
        workers = 2 * plan.sessions
        # Both sides take the public gate, whose other lengths come to about twice the longest.
        prefilled = prompt * (2 * len(public.cases) + workers * plan.prefills)
        prefilled += 4 * challenge.max_tokens
        asked = (*asked, *asked[:REPLAYED_ANSWERS])
        prefilled += sum(len(question.prompt_tokens) for question in asked)
        decoded = 2 * sum(len(case.steps) for case in public.cases) + workers * plan.decode_tokens
        decoded += ANSWER_TOKENS * len(asked)
        return (
            (workers + 2 + 2 * bool(asked)) * self.start_seconds
            + prefilled * self.prefill_seconds_per_token
            + decoded * self.decode_seconds_per_token
        )


def survey(context: RunContext, golden: Golden) -> Survey:
    """Replays a full case in smaller chunks, which sums in another order as an honest port does."""
    case = max(golden.cases, key=lambda case: len(case.steps))
    chunk = max(min(context.challenge.workload.chunk_tokens, len(case.prompt_tokens)) * 3 // 4, 1)
    chunks = turns_of(case.prompt_tokens, (), chunk)
    context.progress.stage("Measuring the baseline's speed and its rounding")
    began = monotonic()
    with load_runtime(context, context.baseline) as runtime:
        for turn in warm_up_turns(context, case):
            runtime.take(turn)
        start = monotonic() - began
        # Timed in the challenge's own chunks: a GPU compiles anew for each other size.
        for turn in turns_of(case.prompt_tokens, (), context.challenge.workload.chunk_tokens):
            runtime.take(turn)
        prefill = runtime.elapsed
        readings = [runtime.take(turn) for turn in chunks]
        first_token = runtime.elapsed
        readings += [runtime.take(turn) for turn in turns_of((), case.fed_tokens, chunk)]
        decode = runtime.elapsed - first_token
    error = float(compare(case, chunk, readings, readings).candidate["absolute"].max())
    return Survey(error, start, prefill / len(case.prompt_tokens), decode / (len(case.steps) - 1))
