"""The commands and their flags."""

from argparse import ArgumentParser, ArgumentTypeError

from mlx_referee import __version__

_JOBS = {
    "setup": "check the inputs, fetch the model and test the sandbox",
    "transform": "turn the checkpoint into each side's layout",
    "benchmark": "run the gates and the timed sessions",
}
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
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _init(command("init", "write a working challenge repository"))
    _run(command("run", "score a submission"), single_job=False)
    for name, summary in _JOBS.items():
        _run(command(name, f"one job: {summary}"), single_job=True)
    _golden(command("golden", "record what the baseline does on your texts"))
    command("doctor", "try the sandbox, the device and the BLAS")
    _clean(command("clean", "remove cached transforms and abandoned run folders"))
    return parser


def _challenge(parser: ArgumentParser) -> None:
    parser.add_argument(
        "dir", metavar="DIR", nargs="?", default=".", help="the challenge (default: here)"
    )


def _init(parser: ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="where to write the challenge")
    parser.add_argument("--example", choices=["dense"], default="dense", help="default: dense")
    parser.add_argument("--model", metavar="ID", help="another model: owner/name, or a folder")
    parser.add_argument("--revision", metavar="SHA", help="its commit (default: the newest)")


def _run(parser: ArgumentParser, single_job: bool) -> None:
    _challenge(parser)
    parser.add_argument("--submission", metavar="PATH", help="a folder in place of submission/")
    default = "the run folder's public/" if single_job else "DIR/results"
    parser.add_argument("--out", metavar="PATH", help=f"the public folder (default: {default})")
    parser.add_argument("--quick", action="store_true", help="a short rehearsal")
    if single_job:
        parser.add_argument("--work", metavar="DIR", required=True, help="the run folder")


def _golden(parser: ArgumentParser) -> None:
    _challenge(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--texts", metavar="PATH", nargs="+", help="files or folders (default: DIR/public/texts)"
    )
    source.add_argument("--upgrade", metavar="FILE", help="add logits to an mlxfast golden")
    parser.add_argument("--out", metavar="FILE", help="default: DIR/public/golden.json")
    parser.add_argument(
        "--cases", metavar="N", type=_at_least_one, default=2, help="full cases (default: 2)"
    )
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="for the fed tokens")


def _clean(parser: ArgumentParser) -> None:
    parser.add_argument("--work", metavar="DIR", help="also wipe this run folder's private half")
    parser.add_argument("--all", action="store_true", help="also remove models and packages")


def _at_least_one(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError("must be a whole number of at least 1")
    return int(text)
