"""Makes a side that is a server ready to be started: builds it, and finds its program."""

import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from mlx_referee.compare.copies import LeftOut, copy_folder, copy_out
from mlx_referee.compare.environments import Recipe, build_settings, prepare_side
from mlx_referee.compare.servers.engines import ServerEngine
from mlx_referee.compare.servers.programs import files_needed
from mlx_referee.compare.sides import FolderSource, Installed, Pins, Program, Ref, Url
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.types import COMPARED_SIDES
from mlx_referee.isolation.caps import usable_cores
from mlx_referee.isolation.git import GitError
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.progress import Progress
from mlx_referee.services.packages import cached_packages, run_build
from mlx_referee.serving import PYTHON, Server
from mlx_referee.storage.trees import content_digest

_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR")


def prepare_any_side(recipe: Recipe, folder: Path, progress: Progress, left_out: LeftOut) -> Engine:
    """Raises RunError if its build fails, and UsageError if it cannot be such a side at all."""
    if not isinstance(recipe.engine, ServerEngine):
        return prepare_side(recipe, folder, progress, left_out)
    return _ServerSide(recipe, recipe.engine, folder, progress, left_out).prepare()


class _ServerSide:
    def __init__(
        self,
        recipe: Recipe,
        engine: ServerEngine,
        folder: Path,
        progress: Progress,
        left_out: LeftOut,
    ) -> None:
        self._recipe = recipe
        self._engine = engine
        self._file = engine.file
        self._folder = folder
        self._progress = progress
        self._left_out = left_out
        self._name = COMPARED_SIDES[recipe.side]

    def prepare(self) -> Engine:
        source = self._recipe.source
        file = self._file
        server = Server(
            api=file.api,
            health=file.health,
            start_seconds=file.start_seconds,
            stall_seconds=file.stall_seconds,
        )
        code = self._folder / "server"
        engine = Engine(side=self._recipe.side, code=code, weights=self._folder)
        if isinstance(source, Url):
            code.mkdir(parents=True)
            trusted = [(name, os.environ[name]) for name in _CERTIFICATES if name in os.environ]
            return engine.serving(server, url=source.address, environment=tuple(trusted))

        tree = None
        if self._is_a_python_library():
            library = replace(self._recipe, engine="mlx-lm")
            engine = prepare_side(library, self._folder, self._progress, self._left_out)
            engine = replace(engine, code=code)
        elif isinstance(source, FolderSource | Ref):
            with blaming(engine):
                tree = self._built(source)
        code.mkdir(parents=True)
        if self._engine.folder:
            copy_folder(self._engine.folder, code, self._progress, self._left_out)
        program = self._program(tree, code)
        files = [] if program == PYTHON else files_needed(Path(program))

        def placed(text: str) -> str:
            return text.replace("{engine}", str(code)).replace("{source}", str(tree or code))

        variables = [placed(line).partition("=") for line in file.environment]
        engine = replace(engine, server_files=tuple(filter(None, [tree, *files])))
        return engine.serving(
            server,
            command=(program, *map(placed, shlex.split(file.arguments))),
            folder=str(tree or code),
            environment=tuple((name, value) for name, _, value in variables),
        )

    def _is_a_python_library(self) -> bool:
        """Such a side gets its packages as one of mlx-lm does."""
        source = self._recipe.source
        if isinstance(source, Pins):
            if self._file.program != PYTHON:
                raise UsageError(
                    f"{self._name} {source.given}: pins are for Python's packages. Name"
                    f" {self._engine.name}'s program, a git ref, or a URL."
                )
            return True
        is_of_mlx_lm = self._file.api == "mlx-lm-server" and not self._file.build
        return is_of_mlx_lm and isinstance(source, FolderSource | Ref)

    def _built(self, source: FolderSource | Ref) -> Path:
        """Return the side's files, with what its build made."""
        self._folder.mkdir(exist_ok=True)
        copy = self._folder / "source"
        try:
            tree = copy_out(source, copy, self._progress, self._left_out)
        except GitError as error:  # git knows the commit, so the side is named rightly
            raise RunError(Code.ENVIRONMENT_BROKEN, f"{self._name}: {error}") from None
        if not self._file.build:
            return tree

        def build(target: Path) -> None:
            self._progress.stage(
                f"Building {self._name}. A build runs its code outside the sandbox"
            )
            for line in self._file.build:
                run_build(shlex.split(line.replace("{cores}", str(usable_cores()))), tree)
            shutil.rmtree(tree / ".git", ignore_errors=True)
            tree.rename(target)

        content = source.commit if isinstance(source, Ref) else content_digest(tree)
        place = str(tree.relative_to(self._folder))
        identity = ["server", content, place, self._file.build, build_settings()]
        return cached_packages(identity, build)

    def _program(self, tree: Path | None, code: Path) -> str:
        source = self._recipe.source
        named = self._file.program
        if isinstance(source, Program):
            return str(source.path)
        if not named:
            raise UsageError(
                f"{self._name}: --engine {self._engine.name} does not say how to start a server."
                " Name the URL of one that is running, or write an engine.toml with a program."
            )
        if named == PYTHON:
            return PYTHON
        for folder in filter(None, [tree, code]):
            if (folder / named).is_file():
                return str(folder / named)
        if tree and self._file.build:
            error = RunError(Code.CRASHED, f"Its build made no {named}.")
            raise Engine(side=self._recipe.side, code=code, weights=code).blame(error)
        is_shipped = isinstance(source, Installed) and not self._engine.folder
        found = shutil.which(Path(named).name if is_shipped else named)
        if found is None:
            raise UsageError(
                f"{self._name}: there is no program {named}, in its files or on PATH. Install it,"
                " or name its path as the side."
            )
        return str(Path(found).resolve())
