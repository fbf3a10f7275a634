"""Reads a stranger's commit from git's object store. Nothing is checked out, so no filter runs."""

import base64
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from mlx_referee.errors import Code, RefereeError, RunError

MAX_LISTING_BYTES = 1 << 22
_GIT = ("git", "--no-replace-objects", "--no-optional-locks", "-c", "core.fsmonitor=false")


class GitError(RefereeError):
    pass


def git_environment(env: Mapping[str, str], *config: tuple[str, str]) -> dict[str, str]:
    """The token goes only to GitHub's own address, and never to the disk or a command line."""
    if (token := env.get("GITHUB_TOKEN")) and (server := env.get("GITHUB_SERVER_URL")):
        login = base64.b64encode(f"x-access-token:{token}".encode()).decode()
        header = f"http.{server}/.extraheader"
        # The empty value clears a header that a checkout left, which would be sent as well.
        config += ((header, ""), (header, f"Authorization: basic {login}"))
    # Inside a git hook, these would point every command at the caller's own repository.
    result = {
        name: env[name] for name in env.keys() - {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}
    }
    for index, (key, value) in enumerate(config):
        result |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return result | {"GIT_TERMINAL_PROMPT": "0", "GIT_CONFIG_COUNT": str(len(config))}


@dataclass(frozen=True)
class Repository:
    root: Path
    prefix: str
    """The challenge's folder within the repository: empty, or ending in a slash."""
    env: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def holding(cls, folder: Path) -> "Repository | None":
        outside = cls(folder, "")
        root, prefix = (
            outside.ask("rev-parse", flag) for flag in ("--show-toplevel", "--show-prefix")
        )
        return None if root is None or prefix is None else cls(Path(root), prefix)

    def fetching_into(self, folder: Path) -> "Repository":
        """The same repository, but new objects go to `folder`, so that the checkout keeps none."""
        folder.mkdir()
        own = self.root / str(self.ask("rev-parse", "--git-path", "objects"))
        (folder / "info").mkdir()
        (folder / "info" / "alternates").write_bytes(os.fsencode(own) + b"\n")
        return replace(self, env={"GIT_OBJECT_DIRECTORY": str(folder)})

    def ask(self, *arguments: str) -> str | None:
        """What git prints, up to a limit, or None if it fails."""
        try:
            with self._start(*arguments) as (process, output):
                printed = output.read(MAX_LISTING_BYTES)
                worked = len(printed) == MAX_LISTING_BYTES or process.wait() == 0
        except FileNotFoundError:
            return None
        return os.fsdecode(printed).rstrip("\n") if worked else None

    def resolve(self, ref: str) -> str | None:
        return self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")

    def leads_to(self, commit: str, head: str) -> bool:
        return self.ask("merge-base", "--is-ancestor", commit, head) is not None

    def fetch_pull_request(self, number: int, env: Mapping[str, str]) -> str:
        """Returns its head."""
        if (head := self.fetch(f"refs/pull/{number}/head", env)) is None:
            raise GitError(
                f"git could not fetch pull request {number} from origin. Check the number, the"
                " connection and the token."
            )
        return head

    def fetch(self, ref: str, env: Mapping[str, str]) -> str | None:
        settings = {**git_environment(env), **self.env}
        command = [*_GIT, "-C", str(self.root), "fetch", "--quiet", "--no-tags", "--no-auto-gc"]
        command += ["--no-recurse-submodules", "origin", ref]
        fetched = subprocess.run(command, env=settings, capture_output=True).returncode == 0
        return self.resolve("FETCH_HEAD") if fetched else None

    def clean_head(self) -> str | None:
        """The checked-out commit, if the challenge's folder is exactly as that commit has it."""
        folder = f":(literal){self.prefix}" if self.prefix else "."
        untouched = self.ask("ls-files", folder) and self.ask("status", "--porcelain", folder) == ""
        return self.resolve("HEAD") if untouched else None

    @contextmanager
    def objects(self) -> Iterator["Objects"]:
        with self._start("cat-file", "--batch") as (process, output):
            assert process.stdin is not None
            yield Objects(process.stdin, output)

    @contextmanager
    def _start(self, *arguments: str) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
        command, pipe = [*_GIT, "-C", str(self.root), *arguments], subprocess.PIPE
        with subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **self.env},
        ) as git:
            assert git.stdout is not None
            try:
                yield git, git.stdout
            finally:
                git.kill()


@dataclass(frozen=True)
class TreeEntry:
    mode: bytes
    name: bytes
    id: str


class TooLargeError(Exception):
    pass


class Objects:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies

    def blocks(self, name: str, kind: str, max_bytes: float) -> Iterator[bytes]:
        """An object's content. Read it to its end, or read nothing more."""
        self._requests.write(f"{name}\n".encode())
        self._requests.flush()
        header = self._replies.readline().split()
        if len(header) == 3 and header[1].decode() != kind:
            raise RunError(Code.OVERLAY_REFUSED, f"The commit has {name} as a {kind}. It is none.")
        if len(header) != 3:
            raise GitError(f"The repository lacks the {kind} {name}. Fetch the whole commit.")
        if (left := int(header[2])) > max_bytes:
            raise TooLargeError
        while left and (block := self._replies.read(min(left, 1 << 20))):
            left -= len(block)
            yield block
        if self._replies.read(1) != b"\n":
            raise GitError(f"git could not read the {kind} {name}. Fetch the commit again.")

    def tree(self, name: str) -> list[TreeEntry]:
        """The entries as they are stored. `git ls-tree` would tidy an odd mode out of sight."""
        raw, entries, start = b"".join(self.blocks(name, "tree", MAX_LISTING_BYTES)), [], 0
        while (end := raw.find(b"\0", start)) >= 0:
            mode, _, entry = raw[start:end].partition(b" ")
            entries.append(TreeEntry(mode, entry, raw[end + 1 : end + 21].hex()))
            start = end + 21
        return entries
