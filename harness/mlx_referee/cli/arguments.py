"""The commands and their flags."""

from argparse import ArgumentParser

from mlx_referee import __version__
from mlx_referee.cli import board, check_github, compare, flags, review

_JOBS = {
    "setup": "check the inputs, fetch the model and test the sandbox",
    "transform": "turn the checkpoint into each side's layout",
    "benchmark": "run the gates and the timed sessions",
    "answers": "turn the questions' continuations into private texts",
    "judge": "have Claude compare those with the references",
}
_STORE = "the folder or s3://bucket/prefix that holds the hidden bundle"
_EXIT_CODES = (
    "exit codes: 0 passed; 1 the submission failed; 2 bad usage or organiser input;"
    " 3 incomplete, through no fault of the submission"
)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="referee",
        description="Is it still the same model, and how much faster is it, give or take?",
        epilog=_EXIT_CODES,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"referee {__version__}")
    flags.add_verbose(parser)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        return flags.add_verbose(own)

    compare.add_arguments(command("compare", "judge one version of an engine against another"))
    compare.add_workflow_arguments(
        command("compare-workflows", "write the workflows that compare each pull request")
    )
    compare.add_comment_arguments(
        command("compare-comment", "publish a workflow run's comparison on its pull request")
    )
    _init(command("init", "write a working challenge repository"))
    _run(command("run", "score a submission"), single_job=False)
    _check(command("check", "run the public gates on a submission, with no timing"))
    _profile(command("profile", "show where a step's time goes, in a worker's environment"))
    for name, summary in _JOBS.items():
        _run(command(name, f"one job: {summary}"), single_job=True)
    _validate(command("validate", "check a public folder, and print what was checked"))
    _merge(command("merge", "combine the shards of a run"))
    _calibrate(command("calibrate", "measure this runner's noise, and what precision costs"))
    _mutants(command("mutants", "show which faults and which honest changes the gates let through"))
    _golden(command("golden", "record what the baseline does on your public texts and questions"))
    _private(command("private", "build, check, store and pin the hidden bundle"))
    questions = _reading(command("questions", "print a question file as JSON"))
    questions.add_argument("file", metavar="FILE", help="a table, JSON, JSON Lines or Parquet")
    _prepare(command("prepare", "make the goldens and a time estimate on this machine"))
    _upgrade(command("upgrade", "move a challenge from a tolerance to the accuracy budget"))
    _comment(command("comment", "publish a workflow run's result on its pull request"))
    review.add_arguments(command("review", "check a drafter's provenance, weights and code"))
    board.add_arguments(command("board", "keep the leaderboard, and build its site"))
    check_github.add_arguments(command("check-github", "check the repository's settings on GitHub"))
    doctor = command("doctor", "try the sandbox, the device, the BLAS and a tiny model")
    doctor.add_argument("--report", action="store_true", help="print what a bug report needs")
    _clean(command("clean", "remove cached transforms and abandoned run folders"))
    return parser


def _init(parser: ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="where to write the challenge")
    parser.add_argument(
        "--example",
        choices=["dense", "moe", "draft", "generate"],
        default="dense",
        help="default: dense",
    )
    parser.add_argument("--model", metavar="ID", help="another model: owner/name, or a folder")
    parser.add_argument("--revision", metavar="SHA", help="its commit (default: the newest)")
    parser.add_argument("--defer", action="store_true", help="leave the model to `referee prepare`")
    parser.add_argument("--device", choices=["cpu", "gpu"], help="what workers must run on")
    for kind, means in (("prompt", "a prompt's length"), ("decode", "the most tokens out")):
        parser.add_argument(f"--{kind}-tokens", metavar="N", type=flags.at_least_one, help=means)
    parser.add_argument(
        "--actions",
        metavar="OWNER/REPO@SHA",
        help="where the referee's actions are (default: where pip got it, or else a copy)",
    )
    parser.add_argument("--repository", metavar="ROOT", help="gets the workflows (default: DIR)")
    for kind in ("preview", "official"):
        parser.add_argument(
            f"--{kind}-runner",
            metavar="LABELS",
            default="ubuntu-24.04",
            help="labels with commas between them, or group:NAME (default: %(default)s)",
        )
    parser.add_argument(
        "--shards",
        metavar="N",
        type=flags.at_least_one,
        default=1,
        help="machines in an official run",
    )


def _run(parser: ArgumentParser, single_job: bool) -> None:
    flags.add_challenge(parser)
    flags.add_candidate(parser)
    parser.add_argument("--private", metavar="PATH_OR_URL", help=f"for an official run: {_STORE}")
    default = "the run folder's public/" if single_job else "DIR/results"
    parser.add_argument("--out", metavar="PATH", help=f"the public folder (default: {default})")
    parser.add_argument("--quick", action="store_true", help="a short run that is never official")
    parser.add_argument(
        "--shard", metavar="I/N", type=flags.shard, help="time one share of the sessions"
    )
    parser.add_argument(
        "--against", metavar="PATH_OR_REF", help="another submission, in the baseline's place"
    )
    parser.add_argument(
        "--runner",
        metavar="LABEL",
        type=flags.label,
        default="",
        help="this kind of machine's name",
    )
    if single_job:
        parser.add_argument("--work", metavar="DIR", required=True, help="the run folder")
    else:
        parser.add_argument("--page", metavar="FILE", help="also write the run's page, as HTML")


def _check(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    flags.add_source(parser)
    parser.add_argument("--full", action="store_true", help="every public case and question")


def _profile(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    flags.add_source(parser)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--out", metavar="FILE", help="the trace (default: DIR/profile.json)")
    action.add_argument(
        "--exec", metavar="COMMAND", help="run this shell command instead, outside the sandbox"
    )


def _upgrade(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    parser.add_argument("--private", metavar="PATH_OR_URL", help=_STORE)


def _merge(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", help="a shard's public folder, or a folder of those"
    )
    parser.add_argument("--out", metavar="PATH", required=True, help="the run's public folder")


def _calibrate(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    parser.add_argument(
        "--sessions",
        metavar="N",
        type=flags.at_least_one,
        default=8,
        help="how many to time (default: 8)",
    )
    parser.add_argument(
        "--precision",
        metavar="PERCENT",
        type=flags.percent,
        default=0.01,
        help="the 95%% half-width that you want (default: 1)",
    )
    parser.add_argument("--plot", metavar="FILE", help="default: DIR/calibration.svg")
    parser.add_argument("--write", action="store_true", help="set official.sessions to reach it")
    parser.add_argument(
        "--shards", type=int, default=1, metavar="N", help="plan for a run on this many machines"
    )
    parser.add_argument(
        "--submission",
        metavar="PATH",
        help="time this in place of the baseline, to count a drafter's luck",
    )
    parser.add_argument(
        "--resize", action="store_true", help="lengthen the phases or scenarios that are too short"
    )


def _mutants(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    parser.add_argument(
        "--allow",
        metavar="MUTANT",
        nargs="+",
        default=[],
        help="allow these, such as arithmetic-16-bit or cache-8-bit",
    )
    parser.add_argument("--write", action="store_true", help="keep that in challenge.toml")


def _reading(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument(
        "--encoding", metavar="NAME", help="of the files that you name, if not UTF-8: cp1251, say"
    )
    parser.add_argument(
        "--answers-from",
        metavar="N",
        type=int,
        help="a numeric answer is an option's position, and the first is N (0 in MMLU)",
    )
    return parser


def _golden(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--texts", metavar="PATH", nargs="+", help="texts or conversations (default: in DIR/public)"
    )
    source.add_argument("--upgrade", metavar="FILE", help="add logits to an mlxfast golden")
    parser.add_argument("--questions", metavar="FILE", help="new public questions to calibrate")
    parser.add_argument("--out", metavar="FILE", help="default: DIR/public/golden.json")
    parser.add_argument(
        "--cases", metavar="N", type=flags.at_least_one, help="full cases (default: 2)"
    )
    parser.add_argument("--seed", metavar="N", type=int, help="for the fed tokens (default: 0)")
    _reading(parser)


def _private(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    parser.add_argument("--private", metavar="PATH_OR_URL", required=True, help=_STORE)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--texts", metavar="PATH", nargs="+", help="unpublished files or folders")
    action.add_argument("--check", action="store_true", help="only check the pinned bundle")
    parser.add_argument("--questions", metavar="FILE", help="the hidden questions")
    parser.add_argument(
        "--defer", action="store_true", help="only store them, for `referee prepare`"
    )
    parser.add_argument(
        "--cases",
        metavar="N",
        type=flags.at_least_one,
        help="full cases (default: twice the sessions)",
    )
    _reading(parser)


def _prepare(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    parser.add_argument("--private", metavar="PATH_OR_URL", help="where the deferred texts are")


def _comment(parser: ArgumentParser) -> None:
    flags.add_challenge(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--run-id", metavar="N", type=flags.at_least_one, help="a finished workflow run"
    )
    source.add_argument(
        "--from", dest="folder", metavar="PATH", help="only print a public folder's"
    )
    source.add_argument(
        "--conflicts", action="store_true", help="tell open entries of their merge conflicts"
    )
    for kind in ("preview", "official"):
        parser.add_argument(f"--{kind}-workflow", metavar="FILE", help=f"default: NAME-{kind}.yml")
    parser.add_argument(
        "--author", metavar="LOGIN", default="github-actions[bot]", help="whose token it is"
    )


def _validate(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run's public folder, or a compare.json")
    parser.add_argument("--challenge", metavar="DIR", help="hold it to this trusted challenge")
    parser.add_argument(
        "--commit", metavar="SHA", type=flags.commit, help="the commit it must be of"
    )
    parser.add_argument("--private", metavar="PATH", help=f"scan for leaks from {_STORE}")
    parser.add_argument("--page", metavar="FILE", help="if it is valid, write its page as HTML")


def _clean(parser: ArgumentParser) -> None:
    parser.add_argument("--work", metavar="DIR", help="also wipe this run folder's private half")
    parser.add_argument(
        "--all", action="store_true", help="also remove models, packages and comparisons' reports"
    )
