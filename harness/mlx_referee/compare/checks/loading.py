"""Has the sides load a model for the checks, and says what follows if one of them cannot."""

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.checked_side import CheckedSides, CheckSubject
from mlx_referee.compare.checks.examination import attempt, on_both
from mlx_referee.compare.checks.findings import skipped
from mlx_referee.compare.checks.verdicts import Crash
from mlx_referee.compare.trouble import refuse_untrusted_code
from mlx_referee.completions import EngineTraits
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.comparison import CheckFinding
from mlx_referee.measure.reference import refuse_unless_float32

CANNOT_LOAD = "it cannot load this model"


class SubjectLoader:
    def __init__(self, sides: CheckedSides, stand_in: CheckSubject | None) -> None:
        """A BASE that can load the `stand_in` is sound, even if it lacks some other model."""
        self._sides = sides
        self._stand_in = stand_in
        self.missing: list[CheckFinding] = []
        self.only_head_loads: set[CheckSubject] = set()

    def require(self, subject: CheckSubject) -> list[EngineTraits]:
        """Load the model that was named. Raises RunError unless HEAD can, and BASE is sound."""
        base, head = self._load(subject)
        for result in (base, head):
            if isinstance(result, Crash):
                refuse_untrusted_code(result.detail)
        if isinstance(base, Crash) and (isinstance(head, Crash) or not self._base_is_sound(base)):
            raise RunError(Code.BASELINE_FAILED, base.detail)
        if isinstance(head, Crash):
            raise RunError(Code.CRASHED, head.detail)
        if isinstance(base, EngineTraits) and base.float_type:
            refuse_unless_float32(base.float_type)
        if head.float_type not in ("float32", ""):
            reason = f"it computes in {head.float_type}, and not in float32"
            self._sides.head.decline(subject.folder, reason)
        return self._loaded(subject, base, head)

    def try_too(self, subject: CheckSubject) -> list[EngineTraits]:
        """Load a model of ours. If only HEAD cannot, its cases will show that as a crash."""
        base, head = self._load(subject)
        if isinstance(base, Crash) and isinstance(head, Crash):
            self.missing.append(skipped(names.MINIATURE, f"neither side loads {subject.title}"))
        return self._loaded(subject, base, head)

    def load_on_the_reference(self, subject: CheckSubject) -> None:
        reference = self._sides.reference
        if reference is None:
            return
        result = attempt(lambda: reference.traits(subject))
        if isinstance(result, EngineTraits):
            refuse_unless_float32(result.float_type)
        elif isinstance(result, Crash):
            reference.decline(subject.folder, CANNOT_LOAD)
            reason = f"it cannot load {subject.title}: {result.last_line}"
            self.missing.append(skipped(names.REFERENCE, reason))

    def _load(self, subject: CheckSubject) -> tuple[EngineTraits | Crash, EngineTraits | Crash]:
        base, head = on_both(self._sides, lambda side: attempt(lambda: side.traits(subject)))
        assert isinstance(base, EngineTraits | Crash)
        assert isinstance(head, EngineTraits | Crash)
        return base, head

    def _loaded(
        self, subject: CheckSubject, base: EngineTraits | Crash, head: EngineTraits | Crash
    ) -> list[EngineTraits]:
        if isinstance(base, Crash) and isinstance(head, EngineTraits):
            self._sides.base.decline(subject.folder, CANNOT_LOAD)
            self.only_head_loads.add(subject)
        return [each for each in (base, head) if isinstance(each, EngineTraits)]

    def _base_is_sound(self, crash: Crash) -> bool:
        """Running out of time or memory says nothing about what it supports."""
        stand_in = self._stand_in
        if stand_in is None or isinstance(crash.kind, Code):
            return False
        return isinstance(attempt(lambda: self._sides.base.traits(stand_in)), EngineTraits)
