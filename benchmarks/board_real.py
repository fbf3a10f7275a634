"""A board of real official runs, checked and photographed in Chromium at two widths.

    python -m benchmarks.board_real FOLDER generate dense draft [--model FOLDER] [--set KEY=VALUE]

Each example gets hidden texts, and then a commit and an official run for each entry. A challenger
gets its confirming run. The first example's ranking is saved as FOLDER/leaderboard.png, which is
how docs/images/leaderboard.png is made: with a tiny model, six sessions and looser limits.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from benchmarks.bench import DENSE, ROOT, at_most
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.tracks import track_of
from mlx_referee.formats.challenge import PUBLIC_TEXTS, read_challenge
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.review import Review
from mlx_referee.formats.text import read_texts
from mlx_referee.formats.unused_keys import unused_key_faults, written_keys
from mlx_referee.isolation.git import run_git
from mlx_referee.leaderboard.backends import BoardFolder
from mlx_referee.leaderboard.ledger import replay

WIDTHS = {"desktop": 1200, "phone": 360}
ENTRIES = {
    "dense": ["submissions/slow", "submissions/faster", "submissions/wrong"],
    "generate": ["submissions/lean-turns", "submissions/prompt-lookup"],
    "moe": ["submissions/moe-prefetch"],
    "draft": ["drafters/empty"],
}
"""The folders in fixtures/ that enter after an example's own submission."""
AUTHOR = "benchmark"
_IDENTITY = (
    ("user.name", AUTHOR),
    ("user.email", "benchmark@invalid"),
    ("commit.gpgSign", "false"),
)
LAYOUT_FAULTS = (ROOT / "tests/support/layout_faults.js").read_text()


def referee(*arguments: object, allowed: Sequence[int] = (0,)) -> None:
    words = [str(argument) for argument in arguments]
    code = subprocess.run([sys.executable, "-m", "mlx_referee", *words], check=False).returncode
    if code not in allowed:
        raise SystemExit(f"referee {arguments[0]} exited with {code}.")


@dataclass(frozen=True)
class Contest:
    root: Path
    name: str

    @property
    def source(self) -> Path:
        return self.root / self.name

    @property
    def private(self) -> tuple[str, Path]:
        return "--private", self.root / f"{self.name}-store"

    def create(self, model: str | None, settings: Sequence[str]) -> None:
        flags = ["--model", model, "--defer"] if model else []
        referee("init", self.source, "--example", self.name, *flags)
        for setting in settings:
            change = tomllib.loads(setting)
            track = read_challenge(self.source).track
            if not any(unused_key_faults(track, written_keys(change))):
                update_settings(self.source, **change)
        if model or settings:
            referee("golden", self.source)
        referee("private", self.source, *self.private, "--texts", self._hidden_texts())
        run_git(self.source, "init", "--quiet", "--initial-branch=main")
        self._commit("Start the challenge")

    def enter(self, folder: Path | None) -> None:
        """Commit a submission on a branch and run it. Run it again if it challenges the record."""
        title = f"The {folder.name} fixture" if folder else "The example's own submission"
        run_git(self.source, "checkout", "--quiet", "--detach")
        if folder:
            shutil.rmtree(self.source / "submission")
            shutil.copytree(folder, self.source / "submission")
        commit = self._commit(title)
        run_git(self.source, "checkout", "--quiet", "main")
        self._run(title, commit)
        season = replay(BoardFolder(self.root / "board", self.name).read()).current
        if season and any(listing.run.commit == commit for listing in season.challengers):
            rival = season.holder.run.commit if season.holder else None
            self._run(title, commit, rival)

    def _run(self, title: str, commit: str, rival: str | None = None) -> None:
        earlier_runs = list(self.root.glob("runs/*"))
        out = self.root / "runs" / f"{self.name}-{len(earlier_runs) + 1}"
        flags = [self.source, *self.private, "--ref", commit, "--out", out]
        against = ["--against", rival] if rival else []
        referee("run", *flags, *against, allowed=(0, 1, 3))
        if json.loads((out / "score.json").read_text())["hold"] == "awaiting_review":
            referee("review", *flags, allowed=(0, 1, 3))
            self._pass_open_checks(out)
        origin = ["--author", AUTHOR, "--title", title]
        referee("board", "add", self.source, "--data", self.root / "board", "--from", out, *origin)

    def _pass_open_checks(self, out: Path) -> None:
        """Act as the maintainer: the entries are this repository's own."""
        review = read_document(Review, out / "review.json")
        checks = review.checks.by_name().items() if review.checks else ()
        verdicts = ",".join(f"{name}=pass" for name, check in checks if check.passed is None)
        if verdicts:
            flags = ["--verdicts", verdicts, "--by", AUTHOR, "--digest", review.submission]
            referee("review", self.source, "--out", out, *flags, allowed=(0, 1))

    def _commit(self, subject: str) -> str:
        run_git(self.source, "add", "--all")
        message = f"--message={subject}"
        run_git(self.source, "commit", "--quiet", "--allow-empty", message, settings=_IDENTITY)
        return run_git(self.source, "rev-parse", "HEAD")

    def _hidden_texts(self) -> Path:
        """Draw the public texts' words in a new order, in the form that the track reads."""
        words = " ".join(read_texts([DENSE / PUBLIC_TEXTS]).values()).split()
        draw = random.Random(0).choices
        suffix = Path(track_of(read_challenge(self.source)).public_texts).suffix
        path = self.root / f"{self.name}-hidden{suffix or '.txt'}"
        if suffix:
            rows = [
                {"id": f"held-out-{n}", "prompt": " ".join(draw(words, k=40))} for n in range(32)
            ]
            path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        else:
            path.write_text(" ".join(draw(words, k=30_000)))
        return path


def inspect(root: Path, first: str) -> list[str]:
    """Open every page at both widths, save its picture, and return what is wrong."""
    board = root / "board"
    faults: list[str] = []
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_context(offline=True).new_page()
        page.on("console", lambda message: faults.append(message.text))
        for path in sorted(board.rglob("*.html")):
            name = "-".join(path.relative_to(board).with_suffix("").parts)
            for kind, width in WIDTHS.items():
                page.set_viewport_size({"width": width, "height": 800})
                page.goto(path.as_uri())
                faults += [f"{name}, {kind}: {fault}" for fault in page.evaluate(LAYOUT_FAULTS)]
                page.screenshot(path=root / "pictures" / f"{name}-{kind}.png", full_page=True)
            faults += [f"{name}: {link} is dead" for link in _dead_links(page, path.parent)]
        page.set_viewport_size({"width": WIDTHS["desktop"], "height": 1000})
        page.goto((board / first / "index.html").as_uri())
        page.screenshot(path=root / "leaderboard.png")
    return faults


def _dead_links(page: Page, folder: Path) -> list[str]:
    links = page.evaluate("[...document.links].map(a => a.getAttribute('href'))")
    local = [link for link in links if not link.startswith(("#", "http"))]
    return [link for link in local if not (folder / link).exists()]


def _submissions(example: str, given: str) -> list[Path]:
    if given:
        return [Path(folder) for folder in given.split(",")]
    return [ROOT / "fixtures" / folder for folder in ENTRIES.get(example, [])]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="an example that it already holds is not run again"
    )
    parser.add_argument("examples", nargs="+", metavar="EXAMPLE[=SUBMISSION,...]")
    parser.add_argument("--model", help="a model in place of each example's own")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a line of challenge.toml"
    )
    arguments = parser.parse_args()
    root = arguments.folder.resolve()
    root.mkdir(parents=True, exist_ok=True)
    names = []
    for example in arguments.examples:
        name, _, given = example.partition("=")
        names.append(name)
        contest = Contest(root, name)
        if not contest.source.exists():
            contest.create(arguments.model, arguments.set)
            contest.enter(folder=None)
            for folder in _submissions(name, given):
                contest.enter(folder)
        referee("board", "build", contest.source, "--data", root / "board")
    faults = inspect(root, first=names[0])
    print(*faults, f"The pictures are in {root / 'pictures'}.", sep="\n")
    return at_most("faults on the pages", len(faults), 0)


if __name__ == "__main__":
    sys.exit(not main())
