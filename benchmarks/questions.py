"""Asking the questions and spelling out the answers, against one plain pass over them.

The two take turns, a question each, so that both see the same noise. Loading the model is left out
of both. Starting the tokenizer for the answers is counted. `gate` measures the replay of answers.
"""

import sys
import time
from dataclasses import replace

from benchmarks.bench import DENSE, at_most, dense_context
from benchmarks.overhead import Runner, plain
from mlx_referee.contest.tracks.runtimes.questions import generate
from mlx_referee.formats.challenge import PUBLIC_QUESTIONS
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.questions import ANSWER_TOKENS, QuestionSet
from mlx_referee.measure.runtime import Turn, turns_of
from mlx_referee.measure.tokenizer import open_tokenizer
from mlx_referee.progress import Progress
from mlx_referee.stats import paired_estimate

REPEATS = 3
SETTLE_SECONDS = 0.1
"""BLAS threads spin for a moment after their work, which would slow the control."""


class Control(Progress):
    """The gate reports progress after loading and after each question. The control runs then."""

    def __init__(self, run: Runner, requests: list[list[Turn]]) -> None:
        self.run, self.requests = run, iter([[], *requests])
        self.seconds = self.resumed = self.gate_seconds = 0.0

    def advance(self, units: float) -> None:
        if turns := next(self.requests):
            self.gate_seconds += time.monotonic() - self.resumed
            time.sleep(SETTLE_SECONDS)
            self.seconds += self.run(turns)
        self.resumed = time.monotonic()


def main() -> bool:
    questions, ratios = read_document(QuestionSet, DENSE / PUBLIC_QUESTIONS), []
    with dense_context() as (context, _):
        prompts, chunk = (
            [q.prompt_tokens for q in questions.cases],
            context.challenge.workload.chunk_tokens,
        )
        given = generate(context, context.baseline, prompts, questions.stop_tokens)
        requests = [
            turns_of(prompt, answer.tokens[: ANSWER_TOKENS - 1], chunk)
            for prompt, answer in zip(prompts, given, strict=True)
        ]
        for _ in range(REPEATS):
            with plain(context) as run:
                run(requests[0])
                control = Control(run, requests)
                watched = replace(context, progress=control)
                answers = generate(watched, context.baseline, prompts, questions.stop_tokens)
                with open_tokenizer(context) as tokenizer:
                    tokenizer.decode([answer.tokens for answer in answers])
                rest = time.monotonic() - control.resumed
            print(
                f"gates {control.gate_seconds:.1f} s, answers {rest:.1f} s,"
                f" plain {control.seconds:.1f} s"
            )
            ratios.append((control.gate_seconds + rest) / control.seconds)
    estimate = paired_estimate(ratios)
    print(f"95% interval {estimate.ci95[0]:.3f} to {estimate.ci95[1]:.3f}")
    return at_most("question gates and answers over a plain pass", estimate.ratio, 1.1)


if __name__ == "__main__":
    sys.exit(not main())
