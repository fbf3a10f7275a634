"""One error hierarchy, the exit codes, and the closed list of failure codes."""

from enum import IntEnum, StrEnum
from typing import Self


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    INCOMPLETE = 3


class Code(StrEnum):
    """Why a run has no score, whose fault that is, and what to try."""

    # Each member lists its stored value, and then these.
    exit: Exit
    meaning: str
    remedy: str

    def __new__(cls, value: str, exit: Exit, meaning: str, remedy: str) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.exit = exit
        member.meaning = meaning
        member.remedy = remedy
        return member

    SUBMISSION_INVALID = (
        "submission_invalid",
        Exit.FAILED,
        "The submission's files break a rule.",
        "Submit the files that the README names, as ordinary files, within the size limit.",
    )
    OVERLAY_REFUSED = (
        "overlay_refused",
        Exit.FAILED,
        "The commit changes something that a submission may not.",
        "Change only the editable paths, and add only ordinary files with distinct names.",
    )
    TRANSFORM_OUTPUT_INVALID = (
        "transform_output_invalid",
        Exit.FAILED,
        "The transform's output breaks a rule.",
        "Write only files, folders and links to reference files, within limits.weights_gb.",
    )
    CRASHED = (
        "crashed",
        Exit.FAILED,
        "The submission raised an exception or died.",
        "Start from the traceback in the details. Only context.scratch is writable.",
    )
    STOPPED_SHORT = (
        "stopped_short",
        Exit.FAILED,
        "The submission stopped before it had answered every step.",
        "Answer every step, and every request to its full length, even after an end-of-text token.",
    )
    TIMEOUT = (
        "timeout",
        Exit.FAILED,
        "The submission ran out of time.",
        "Look for a hang, or for work that exceeds the times under [limits] in challenge.toml.",
    )
    RUN_TIMEOUT = (
        "run_timeout",
        Exit.FAILED,
        "The submission used up its time for the whole run.",
        "Stay under limits.run_seconds, or draft.total_seconds, over all loads and requests.",
    )
    MEMORY_LIMIT = (
        "memory_limit",
        Exit.FAILED,
        "The submission used more memory than the challenge allows.",
        "Stay under context.memory_bytes, counting every process that you start.",
    )
    PROCESS_LIMIT = (
        "process_limit",
        Exit.FAILED,
        "The submission started more processes than the challenge allows.",
        "Stay under limits.processes, or use threads.",
    )
    DISK_LIMIT = (
        "disk_limit",
        Exit.FAILED,
        "The submission wrote more to disk than the challenge allows.",
        "Stay under limits.scratch_gb, and under limits.weights_gb in the transform.",
    )
    OUTPUT_LIMIT = (
        "output_limit",
        Exit.FAILED,
        "The submission printed more than the challenge allows.",
        "Remove debugging output, or stay under limits.output_mb.",
    )
    PROTOCOL_VIOLATION = (
        "protocol_violation",
        Exit.FAILED,
        "The worker sent something that is not an answer to the request.",
        "Do not write to file descriptors that you did not open.",
    )
    INVALID_LOGITS = (
        "invalid_logits",
        Exit.FAILED,
        "The runtime returned something other than usable logits.",
        "Return an array of shape (vocab,), with no NaN. A Token takes the eight best, best first.",
    )
    INVALID_TOKEN = (
        "invalid_token",
        Exit.FAILED,
        "The runtime yielded a token that is extra, out of range or malformed.",
        "Yield max_tokens Tokens for each request, each with its index in `requests`.",
    )
    WRONG_TOKEN = (
        "wrong_token",
        Exit.FAILED,
        "The submission chose another token than the reference model.",
        "Start from the details, which say where it went wrong and by how much.",
    )
    LOGIT_DRIFT = (
        "logit_drift",
        Exit.FAILED,
        "The submission's logits are further from the reference model's than the rules allow.",
        "Start from the details, which say where it went wrong and by how much.",
    )
    FIRST_TOKEN = (
        "first_token",
        Exit.FAILED,
        "The submission began an answer with a token that is not accepted.",
        "Check prompts of other lengths, a short last chunk, and sampling at temperature 0.",
    )
    SEMANTIC = (
        "semantic",
        Exit.FAILED,
        "Too few short answers match their references.",
        "Check that free generation, after the first token, follows the baseline's.",
    )
    BELOW_FLOOR = (
        "below_floor",
        Exit.FAILED,
        "A phase or a scenario is slower than the challenge's floor.",
        "Each must meet its own floor: a gain in one does not pay for a loss in another.",
    )
    UNHEALTHY = (
        "unhealthy",
        Exit.FAILED,
        "The drafter's server did not answer GET /health with 200 in time.",
        "Listen on $HOST and $PORT, with no network, and write only under $TMPDIR.",
    )
    FAILED_REQUESTS = (
        "failed_requests",
        Exit.FAILED,
        "Too many of the drafter's requests failed.",
        'Answer POST /draft in time with {"draft": [...]}, a short list of token ids.',
    )
    CPU_LIMIT = (
        "cpu_limit",
        Exit.FAILED,
        "The drafter used more processor time for each drafted token than the challenge allows.",
        "Use a smaller model or a prefix cache, to stay under draft.cpu_seconds_per_token.",
    )
    REVIEW_FAILED = (
        "review_failed",
        Exit.FAILED,
        "The submission failed one of the review's checks.",
        "Read the check and its evidence in review.json.",
    )
    DOWNLOAD_FAILED = (
        "download_failed",
        Exit.INCOMPLETE,
        "A pinned file could not be fetched intact.",
        "Check the connection and run again. Finished files are kept.",
    )
    PRIVATE_UNAVAILABLE = (
        "private_unavailable",
        Exit.INCOMPLETE,
        "The pinned private bundle could not be read or stored intact.",
        "The organiser should check the store and its secrets, with `referee private --check`.",
    )
    CHALLENGE_INVALID = (
        "challenge_invalid",
        Exit.INCOMPLETE,
        "The challenge's own files or settings have a mistake.",
        "The organiser should read the error in the run's log.",
    )
    NO_VERDICT = (
        "no_verdict",
        Exit.INCOMPLETE,
        "The semantic gate is required, but the judge did not give enough verdicts.",
        "The organiser should check ANTHROPIC_API_KEY and the questions, then run again.",
    )
    ARTIFACT_REFUSED = (
        "artifact_refused",
        Exit.INCOMPLETE,
        "The run's public files failed validation, so they were withdrawn.",
        "The organiser should read the faults in the run's log.",
    )
    NO_SANDBOX = (
        "no_sandbox",
        Exit.INCOMPLETE,
        "No sandbox that is fit for this run works on this machine.",
        "Run `referee doctor` for the cause and the remedy.",
    )
    ENVIRONMENT_BROKEN = (
        "environment_broken",
        Exit.INCOMPLETE,
        "This machine could not run the referee's own code.",
        "Run `referee doctor`, and check the free disk space.",
    )
    BASELINE_FAILED = (
        "baseline_failed",
        Exit.INCOMPLETE,
        "The challenge's own baseline failed on this machine.",
        "The organiser should check baseline/ and [limits], or rerun `referee golden` here.",
    )
    RIVAL_FAILED = (
        "rival_failed",
        Exit.INCOMPLETE,
        "The submission that this one was measured against failed.",
        "Run it again. This costs no attempt, and a holder that fails twice loses the record.",
    )
    INSUFFICIENT_EVIDENCE = (
        "insufficient_evidence",
        Exit.INCOMPLETE,
        "The records do not hold every planned session and token.",
        "Run the benchmark again.",
    )
    TOO_NOISY = (
        "too_noisy",
        Exit.INCOMPLETE,
        "The score's interval is wider than the challenge allows.",
        "Run again on a quieter machine, or raise official.sessions with `referee calibrate`.",
    )
    REFEREE_STALLED = (
        "referee_stalled",
        Exit.INCOMPLETE,
        "The referee itself stood still while it was timing, so its clock cannot be believed.",
        "Run again on a machine that is not paused, asleep or overloaded.",
    )
    AWAITING_MERGE = (
        "awaiting_merge",
        Exit.INCOMPLETE,
        "This is one finished shard of a run.",
        "Combine it with the others, with `referee merge`.",
    )
    MISSING_SHARD = (
        "missing_shard",
        Exit.INCOMPLETE,
        "A shard of the run left no result.",
        "Run that shard again, then merge every attempt at every shard.",
    )
    UNFINISHED = (
        "unfinished",
        Exit.INCOMPLETE,
        "A job has not run yet, or was killed.",
        "Run the remaining jobs with the same --work folder, or start again with `referee run`.",
    )
    INTERRUPTED = (
        "interrupted",
        Exit.INCOMPLETE,
        "The run was stopped by a signal.",
        "Run it again.",
    )
    INTERNAL_ERROR = (
        "internal_error",
        Exit.INCOMPLETE,
        "The referee itself failed.",
        "Report this to the referee's maintainers, with the log.",
    )


class RefereeWarning(UserWarning):
    """Something that the user should know of. A command shows each such text once."""


class RefereeError(Exception):
    """An error that the command explains in words, without a traceback."""

    exit = Exit.INCOMPLETE


class UsageError(RefereeError):
    """Bad arguments or bad organiser input. The message names the cause and the fix."""

    exit = Exit.USAGE


class DocumentError(UsageError):
    """A file that does not follow its format. Each fault names its key and its fix."""

    def __init__(self, source: object, *faults: str) -> None:
        super().__init__("\n".join(f"{source}: {fault}" for fault in faults))
        self.faults = faults


class RunError(RefereeError):
    """Something that ends a run without a score.

    `detail` may hold text that a submission wrote, so it is neutralised before anyone sees it.
    """

    def __init__(self, code: Code, detail: str = "") -> None:
        super().__init__(code.meaning)
        self.code = code
        self.detail = detail
        self.exit = code.exit

    def blamed_on(self, code: Code) -> "RunError":
        """Return the same event under another code, when trusted code broke a worker's rule."""
        if self.exit is not Exit.FAILED:
            return self
        return RunError(code, f"{self.code}: {self.detail}")
