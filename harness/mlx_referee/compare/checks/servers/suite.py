"""Checks two sides of which one or both are servers, as deeply as both of them allow."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import THE_MODEL, CheckedSide, CheckedSides, LaneTerms
from mlx_referee.compare.checks.examination import Examination, on_both
from mlx_referee.compare.checks.findings import findings_from, skipped
from mlx_referee.compare.checks.graded_cases import mark_graded
from mlx_referee.compare.checks.model_cases import AnyCase
from mlx_referee.compare.checks.model_shape import read_shape
from mlx_referee.compare.checks.servers.behaviour import TemplateCase
from mlx_referee.compare.checks.servers.cases import ServerCases
from mlx_referee.compare.checks.servers.prompts import LONG_PROMPT, read_prompts
from mlx_referee.compare.checks.servers.replies import ReplyLimits
from mlx_referee.compare.checks.servers.yardstick import WITH_OTHER_OPTIONS, Rounding, rounding_of
from mlx_referee.compare.checks.suite import CheckedModel, open_sides
from mlx_referee.compare.checks.verdicts import Crash, JudgedCase, SideResult, in_the_light_of
from mlx_referee.compare.option_trials import OptionTrials
from mlx_referee.compare.plan import Work
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.completions import CompletionRequest, Declined, DeclinedError, EngineSetup
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.comparison import CheckFinding, CheckVerdict
from mlx_referee.measure.engine import Contenders, Engine, blaming

_SHORT_PROMPTS = (8, 24, 48, 96)
_LEAST_LONG_PROMPT = 300
_LONG_PROMPT_SHARE = 1 / 15
_LONG_PROMPT_SECONDS = 120
"""Without timing, or a limit on the time. Else the long prompt gets its share of that limit."""
_CPU_ATTENTION = 3
"""On a CPU, a long prompt takes about this many times as long as its products of matrices."""
_RUNNING_SECONDS = 6
_MOST_RUNNING_TOKENS = 256
_FIRST_PROMPT = "One, two, three,"
_WHY_NOT = {
    names.TOOL_CALLS: "a server cannot be made to write a call",
    names.DECODE: "a side gives no log-probabilities",
    names.SAMPLER: "a side gives no log-probabilities",
    names.MEMORY: "a server at a URL does not show its memory",
    names.LONG_PROMPT: "plain-pass has the long prompt, so that a grade can excuse it",
}
_NOT_OF_A_REQUEST = "a server has no such request; give it flags with --option"


class ServerChecks:
    def __init__(
        self,
        model: ModelBench,
        sides: CheckedSides,
        engines: Contenders,
        work: Work,
        cases: ServerCases,
    ) -> None:
        self._model = model
        self._sides = sides
        self._engines = engines
        self._work = work
        self._cases = cases
        share_options = engines.baseline.options == engines.candidate.options
        self._share_a_setup = sides.share_weights and share_options and sides.share_an_engine
        self._base_rounding = rounding_of(model.size.bits)
        self._head_rounding = rounding_of(model.head_size.bits)
        if not share_options:
            self._head_rounding = replace(self._head_rounding, cap=WITH_OTHER_OPTIONS)

    def run(self) -> CheckedModel:
        sides = self._sides
        shrunk: list[CheckVerdict] = ["failed", "changed"] if self._work.shrinks else []
        examination = Examination(sides, shrunk, self._model.bench.progress)
        in_base, in_head = on_both(sides, self._gives_logprobs)
        by_text = not (in_base and in_head)
        judged: list[JudgedCase] = []
        if not by_text:
            yardstick = self._cases.yardstick(
                self._base_rounding, self._head_rounding, share_a_setup=self._share_a_setup
            )
            judged = examination.judge_all([yardstick])
        judged += examination.judge_all(self._asked_cases(self._limits(judged)))
        judged = list(map(self._allowing_for_urls, judged))
        judged = [in_the_light_of(judged, each) for each in judged]
        judged = mark_graded(judged, THE_MODEL, share_weights=sides.share_weights)
        findings = findings_from(judged, sides, examination.smallest)
        if in_base and not in_head and sides.share_an_engine and not self._engines.has_a_url:
            findings.insert(0, _lost_logprobs())
        checked = {finding.check for finding in findings}
        findings += [
            skipped(name, self._why_not(name)) for name in names.CHECKS if name not in checked
        ]
        if self._is_asked(names.LONG_PROMPT) and (longest := self._longest_prompt()) < LONG_PROMPT:
            reason = f"a prompt of over {longest:,} tokens would take too long here"
            findings.append(skipped(names.LONG_PROMPT, reason))
        return CheckedModel(
            judged=judged,
            findings=findings,
            imports={"baseline": sides.base.imports, "candidate": sides.head.imports},
            is_new=False,
            option_trials=OptionTrials(),
            checked_by="text" if by_text else "top tokens",
        )

    def _gives_logprobs(self, side: CheckedSide) -> bool:
        """A side that fails on this is of no use for any check."""
        request = CompletionRequest(
            text=_FIRST_PROMPT, max_tokens=3, stops_at_end=True, logprobs=True
        )
        is_base = side is self._sides.base
        with blaming(self._engines.baseline if is_base else self._engines.candidate):
            try:
                (reply,) = side.complete(THE_MODEL, EngineSetup(), [request])
            except DeclinedError:
                return False
        return any(piece.top_ids for piece in reply.pieces)

    def _limits(self, yardstick: Sequence[JudgedCase]) -> ReplyLimits:
        base = self._base_rounding
        head = self._head_rounding
        if not yardstick:
            return ReplyLimits(
                base=base.partings,
                head=head.partings,
                by_text=True,
                share_a_setup=self._share_a_setup,
            )
        of_base = _limit(base, yardstick[0].base)
        of_head = of_base if self._share_a_setup else _limit(head, yardstick[0].head)
        return ReplyLimits(base=of_base, head=of_head, share_a_setup=self._share_a_setup)

    def _asked_cases(self, limits: ReplyLimits) -> list[AnyCase]:
        model = self._model
        longest = self._longest_prompt()
        may_be_graded = model.conversion is not None or self._work.grading == "always"
        prompts = _SHORT_PROMPTS * (3 if limits.by_text else 1)
        long_check = names.PLAIN_PASS if may_be_graded else names.LONG_PROMPT
        source = self._cases
        cases = [
            source.against_base(limits, names.PLAIN_PASS, *prompts),
            source.against_base(limits, long_check, longest),
            *source.of_paths(limits, longest, self._running_reply()),
            *source.of_templates(limits),
            *source.of_text(by_text=limits.by_text),
        ]
        if self._may_have_mlx_lms_server:
            cases += source.of_seeded_requests(limits, long_check, longest)
        if not limits.by_text:
            cases += source.of_filters()
        if not self._engines.has_a_url:
            cases.append(source.of_memory())
        return [case for case in cases if self._is_asked(case.check)]

    @property
    def _may_have_mlx_lms_server(self) -> bool:
        servers = (self._engines.baseline.server, self._engines.candidate.server)
        return any(each and each.api in ("mlx-lm-server", "openai") for each in servers)

    def _running_reply(self) -> int:
        """mlx_lm.server lets a request join only twice a second, so a reply must last longer."""
        if not self._may_have_mlx_lms_server:
            return 0
        pace = self._model.size.token_seconds(on_cpu=not self._model.bench.on_gpu).decode
        return min(int(_RUNNING_SECONDS / pace), _MOST_RUNNING_TOKENS)

    def _longest_prompt(self) -> int:
        """It goes by the model's size, and not by a pace, so that a failure can be repeated."""
        on_cpu = not self._model.bench.on_gpu
        pace = self._model.size.token_seconds(on_cpu).prefill * (_CPU_ATTENTION if on_cpu else 1)
        seconds: float = _LONG_PROMPT_SECONDS
        if self._work.timed and self._work.stop.seconds:
            seconds = _LONG_PROMPT_SHARE * self._work.stop.seconds
        return min(max(int(seconds / pace), _LEAST_LONG_PROMPT), LONG_PROMPT)

    def _allowing_for_urls(self, judged: JudgedCase) -> JudgedCase:
        """An error at a URL may have any cause, and two URLs may be different programs."""
        base = self._engines.baseline
        head = self._engines.candidate
        for engine, result in ((base, judged.base), (head, judged.head)):
            if engine.is_at_a_url and isinstance(result, Crash):
                raise engine.blame(RunError(Code.CRASHED, result.detail))
        is_a_plain_chat = isinstance(judged.case, TemplateCase) and bool(judged.case.our_text)
        if self._engines.has_a_url and isinstance(judged.head, Declined) and not is_a_plain_chat:
            return replace(judged, verdict="skipped")
        return judged

    def _is_asked(self, check: str) -> bool:
        """The check of the timed text has to know whether the plain pass has changed."""
        asked = self._work.checks
        return asked is None or check in asked or (self._work.timed and check == names.PLAIN_PASS)

    def _why_not(self, check: str) -> str:
        return _WHY_NOT.get(check, _NOT_OF_A_REQUEST) if self._is_asked(check) else "not asked for"


def _limit(rounding: Rounding, own: SideResult) -> float:
    return rounding.limit(own.error or 0) if isinstance(own, SideReading) else rounding.floor


def _lost_logprobs() -> CheckFinding:
    return CheckFinding(
        check=names.DECODE,
        verdict="changed",
        cases=1,
        request="A reply with log-probabilities",
        base="gives them",
        head="gives none",
    )


@contextmanager
def open_server_checks(
    model: ModelBench, engines: Contenders, reference: Engine | None, work: Work
) -> Iterator[ServerChecks]:
    """Start both sides. Raises RunError for one that cannot load the model."""
    bench = model.bench
    bench.progress.stage("Starting both sides")
    shape = replace(read_shape(bench.model_folder), context=bench.max_tokens)

    def start(side: CheckedSide) -> None:
        with blaming(engines.baseline if side is sides.base else engines.candidate):
            side.traits(THE_MODEL)

    with open_sides(model, engines, reference, work, LaneTerms()) as sides:
        with ThreadPoolExecutor(1) as pool:
            prompts = pool.submit(read_prompts, bench, model.graded_texts.prose)
            on_both(sides, start)
        cases = ServerCases(prompts.result(), shape, work.seed)
        yield ServerChecks(model, sides, engines, work, cases)
