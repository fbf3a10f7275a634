"""Official runs that never happened: as lines of a board's log, and as valid public folders."""

import hashlib
import shutil
from datetime import UTC, datetime, timedelta
from functools import cache

from msgspec.structs import replace

from mlx_referee.contest.data import read_public_data
from mlx_referee.contest.decide import decide, failure_of
from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.errors import Code, Exit
from mlx_referee.formats.board import BoardRuling, BoardRun, Conditions, Origin
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.documents import document_digest
from mlx_referee.formats.score import DraftMetrics, HeadToHead
from mlx_referee.leaderboard.ledger import replay
from mlx_referee.storage.bundled import EXAMPLES
from mlx_referee.storage.trees import folder_digest
from support.challenges import ChallengeFolder
from support.records import DIGESTS, HASH, MACHINE, run_with, worker_run

SEASON = Conditions(baseline=HASH, bundle=HASH, runner="timing")
WOBBLE = (1.004, 0.995, 1.008, 0.993, 1.001, 0.997, 1.006, 0.996)


def digest(code):
    return hashlib.sha256(code.encode()).hexdigest()


def at(hours):
    return f"{datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=hours):%Y-%m-%dT%H:%M:%SZ}"


@cache
def _passed():
    return decide(*run_with([(1.2 * w, 1.1 / w) for w in WOBBLE], "official"))


def as_draft(score):
    metrics = DraftMetrics(
        timestamp=score.metrics.timestamp,
        tau=2.5,
        tau_ci95=(2.4, 2.6),
        tau_floor=1,
        tau_ceiling=5,
        acceptance=(0.7, 0.4, 0.25, 0.15),
        conversation_count=10,
        token_count=2500,
        step_count=1000,
        failed_request_count=0,
        latency_p50_seconds=0.1,
        latency_p95_seconds=0.2,
        latency_max_seconds=0.3,
        cpu_seconds_per_token=0.01,
        peak_ram_gb=1,
    )
    return replace(score, track="draft", change=None, estimates=None, metrics=metrics)


class Log(list):
    """Each method appends an event. `code` stands for a submission's files, and names its author."""

    def __init__(self, track="speed", **defaults):
        self.track, self.defaults = track, defaults

    def run(self, code, value=None, half=0.01, rival=None, fault=None, hold=None, **fields):
        """With `rival`, the value is the head-to-head ratio. With `fault`, there is none."""
        interval = value and (value - half, value + half)
        score = replace(
            _passed(),
            score=value,
            score_ci95=interval,
            hold=hold,
            counts_as_attempt=True,
            digests=replace(DIGESTS, submission=digest(code), rival=rival and digest(rival)),
            head_to_head=value
            and rival
            and HeadToHead(rival=digest(rival), ratio=value, ci95=interval),
        )
        score = as_draft(score) if self.track == "draft" else score
        return self._append(code, self._ended(score, fault) if fault else score, fields)

    def lost(self, code, **fields):
        return self._append(code, None, {"conditions": replace(SEASON, runner=None), **fields})

    def record(self, code, value, rival=None, **fields):
        """An entry and a clear confirmation."""
        entry = self.run(code, value, **fields)
        self.run(code, 1.2 if rival else value, rival=rival, **fields)
        return entry

    def revise(self, run, fault=None, **changes):
        earlier = next(event for event in self if event.id == run)
        score = replace(earlier.score, **changes)
        self.append(replace(earlier, score=self._ended(score, fault) if fault else score))

    def ruling(self, ruling, run, reason="As agreed.", by="maintainer-1"):
        return BoardRuling(id=run, action=ruling, reason=reason, by=by, time=at(len(self)))

    def rule(self, *arguments, **options):
        self.append(self.ruling(*arguments, **options))

    def __call__(self, run):
        return replay(self).season_of(run).listings[run]

    @property
    def holder(self):
        holder = replay(self).current.holder
        return holder and holder.run.id

    @staticmethod
    def _ended(score, fault: Code):
        return replace(
            score,
            passed=False,
            status="failed" if fault.exit is Exit.FAILED else "incomplete",
            failure=failure_of(fault, "benchmark"),
            score=None,
            score_ci95=None,
            change=None,
        )

    def _append(self, code, score, fields):
        number = len(self) + 1
        usual = {
            "id": str(number),
            "started": at(number),
            "commit": digest(code)[:40],
            "origin": Origin(author=f"author-{code}"),
            "conditions": SEASON,
            "attempts": 20,
            "season": "",
            "fingerprint": score and digest(str(number)),
        }
        self.append(BoardRun(**usual | self.defaults | fields, score=score))
        return self[-1].id


class Contest(ChallengeFolder):
    """The dense example, named "contest" and with a pinned bundle. It needs no model."""

    @classmethod
    def at(cls, path):
        shutil.copytree(EXAMPLES / "dense", path)
        file = path / "challenge.toml"
        file.write_text(file.read_text().replace('name = "dense"', 'name = "contest"'))
        contest = cls(path)
        contest.set(private={"sha256": HASH})
        contest.runs = 0
        return contest

    def result(self, code, speedup, mode="official", rival=None):
        """A public folder that passes validation against this challenge, of the commit `sha(code)`."""
        self.runs += 1
        challenge, official = read_challenge(self.path), mode == "official"
        public, plan = read_public_data(challenge, self.path), challenge.plan(mode)
        digests = replace(
            DIGESTS,
            challenge=document_digest(challenge),
            model=public.golden.model_sha256,
            golden=document_digest(public.golden),
            questions=document_digest(public.questions),
            bundle=challenge.private.sha256 if official else None,
            baseline=folder_digest(self.path / "baseline"),
            submission=digest(code),
            rival=rival and digest(rival),
        )
        _, usual = run_with([(1, 1)] * plan.sessions, mode)
        setup = replace(
            usual.setup,
            hidden=official,
            question_count=0 if official else len(public.questions.cases),
            timestamp=at(self.runs),
            runner="timing",
            challenge=challenge,
            commit=sha(code),
            digests=digests,
            machine=MACHINE,
        )
        sessions = [
            replace(session, digests=digests, candidate=worker_run(plan, *[speedup * w] * 2))
            for session, w in zip(usual.sessions, WOBBLE, strict=False)
        ]
        steps = sum(len(case.steps) for case in public.golden.cases)
        gate = replace(usual.benchmark.public_gate, checked_steps=steps)
        benchmark = replace(usual.benchmark, public_gate=gate)
        folder = RunFolder(self.path.parent / f"run-{self.runs}")
        folder.checkpoint(setup, usual.transform, benchmark, usual.answers, usual.judge, *sessions)
        return folder.public


def sha(code):
    return digest(code)[:40]
