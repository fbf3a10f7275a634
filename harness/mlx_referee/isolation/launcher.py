"""The one way to start a worker: fresh, sandboxed, capped, with an allow-list environment."""

import logging
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, get_args

import msgspec

from mlx_referee import protocol
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.settings import Limits, WorkerSettings
from mlx_referee.formats.types import Device
from mlx_referee.isolation import interpreter
from mlx_referee.isolation.caps import Caps, reserved_cores, usable_cores
from mlx_referee.isolation.client import Worker
from mlx_referee.isolation.sandbox import Mounts, Sandbox, Unconfined
from mlx_referee.isolation.toolchains import BuildTools
from mlx_referee.storage.cache import temporary_folder

_log = logging.getLogger(__name__)

TrustedRole = Literal["answers", "backend", "card", "escapes", "tokenizer", "toolchain"]
EngineRole = Literal["submission", "completions"]
GPU_CORES = 2

# The machine's owner sets these for the hardware's sake. Both sides get the same values.
_PASSED_ON = (
    "CUDA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
    "MLX_DISABLE_COMPILE",
    "MLX_REFEREE_BLAS",
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "OPENBLAS_THREAD_TIMEOUT",
)
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


@dataclass(frozen=True)
class Launcher:
    sandbox: Sandbox
    settings: WorkerSettings = field(default_factory=WorkerSettings)
    packages: tuple[Path, ...] = ()
    cores: tuple[int, ...] = ()
    """The cores that both sides' workers are held to, if not all."""
    build_tools: BuildTools | None = None
    """The toolchains. They are never set for a worker that loads a runtime."""

    @property
    def threads(self) -> int:
        if self.settings.threads:
            return self.settings.threads
        cores = len(self.cores) or usable_cores()
        # A BLAS thread that spins beside MLX's own two adds little speed and much noise.
        return max(cores - 1, 1)

    def on_device(self, device: Device) -> "Launcher":
        """Pin the workers. A GPU's step is mostly host time, and the host's cores differ."""
        count = self.settings.cores
        if count == "auto":
            count = 0 if device == "cpu" else GPU_CORES
        return replace(self, cores=reserved_cores(count))

    def with_packages(self, first: Sequence[Path]) -> "Launcher":
        return replace(self, packages=(*first, *self.packages))

    def with_threads(self, threads: int) -> "Launcher":
        return replace(self, settings=msgspec.structs.replace(self.settings, threads=threads))

    @property
    def tuning(self) -> dict[str, str]:
        """The settings for threads and for huge pages, which make a model faster and steadier."""
        threads = dict.fromkeys(_THREAD_COUNTS, str(self.threads))
        return {**threads, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

    @property
    def python_paths(self) -> list[Path]:
        """What every worker reads in order to run Python at all."""
        return [*interpreter.interpreter_paths(), *self.packages, *interpreter.library_paths()]

    @contextmanager
    def trusted(self, role: TrustedRole, read_only: Sequence[Path] = ()) -> Iterator[Worker]:
        """Start a worker that runs only the referee's code. Its failure is never a contestant's."""
        try:
            with self._start(role, Limits(memory_gb=8), read_only) as worker:
                yield worker
        except RunError as error:
            raise error.blamed_on(Code.ENVIRONMENT_BROKEN) from None

    def submission(
        self,
        limits: Limits,
        code: Path,
        read_only: Sequence[Path],
        outputs: Sequence[Path] = (),
        name: str = "submission",
        role: EngineRole = "submission",
    ) -> AbstractContextManager[Worker]:
        """Start a worker for the transform or the runtime in `code`, which errors call `name`."""
        return self._start(role, limits, read_only, code=code, outputs=outputs, name=name)

    def relay(self, limits: Limits, code: Path, port: int) -> AbstractContextManager[Worker]:
        """Start a worker that can run the server in `code`, and carry HTTP to it over the pipe."""
        return self._start("relay", limits, read_only=(), code=code, port=port)

    def server(
        self, limits: Limits, code: Path, read_only: Sequence[Path], port: int
    ) -> AbstractContextManager[Worker]:
        """Start a worker that can run a compared server on `port`, and do completions with it."""
        if not self.sandbox.serves:
            raise UsageError(
                f"A server needs a network of its own, which {self.sandbox.name} cannot give it."
                " Install bubblewrap, or start the server yourself and name its URL."
            )
        shown = [*self.sandbox.system_paths(), *self.python_paths]
        for path in sorted(read_only):  # a folder comes before what is in it
            if not any(path.is_relative_to(folder) for folder in shown):
                shown.append(path)
        needed = [path for path in shown if path in read_only]
        return self._start("server", limits, needed, code=code, port=port, name="engine")

    def client(self, limits: Limits, model: Sequence[Path]) -> AbstractContextManager[Worker]:
        """Start a worker that does completions with a server at a URL. It runs no other code."""
        return replace(self, sandbox=Unconfined())._start("server", limits, model)

    @contextmanager
    def _start(
        self,
        role: str,
        limits: Limits,
        read_only: Sequence[Path],
        code: Path | None = None,
        outputs: Sequence[Path] = (),
        port: int | None = None,
        name: str = "submission",
    ) -> Iterator[Worker]:
        _log.debug("Starting a %s worker in %s, with %s.", role, self.sandbox.name, limits)
        is_submission = role in get_args(EngineRole)
        code_folders = [code] if code else []
        max_reply_bytes = protocol.MAX_REPLY_BYTES if code else protocol.MAX_MESSAGE_BYTES
        tool_folders = self.build_tools.read_only if self.build_tools else ()
        with temporary_folder() as scratch:
            mounts = Mounts(
                read_only=(*self.python_paths, *tool_folders, *code_folders, *read_only),
                scratch=scratch,
                outputs=tuple(outputs),
                gpu=self.settings.device != "cpu",
                children=not is_submission or self.build_tools is not None,
                port=port,
            )
            is_timed = is_submission or role == "server"
            caps = _caps(limits, mounts, cores=self.cores if is_timed else ())
            argv = interpreter.module_command("mlx_referee.worker", role, first=self.packages)
            tree = self.sandbox.start(argv, mounts, self._environment(scratch), caps)
            try:
                aliases = dict.fromkeys(code_folders, f"{name}/")
                aliases[scratch] = "scratch/"
                aliases |= dict.fromkeys(reversed(self.python_paths), "")
                yield Worker(tree, scratch, max_reply_bytes, aliases)
            finally:
                tree.kill()

    def _environment(self, scratch: Path) -> dict[str, str]:
        tools = self.build_tools or BuildTools()
        first = ":".join(map(str, [*tools.command_folders, interpreter.EXECUTABLE.parent]))
        return {
            **{name: os.environ[name] for name in _PASSED_ON if name in os.environ},
            **self.tuning,
            **tools.environment,
            "PATH": f"{first}:/usr/local/bin:/usr/bin:/bin",
            "PYTHONPATH": interpreter.import_path(first=self.packages),
            "LANG": "C.UTF-8",
            "USER": "worker",  # there is no password file to look a name up in
            "HOME": str(scratch),
            "TMPDIR": str(scratch),  # mx.compile's cache lives here, so no two workers share one
            "HF_HUB_OFFLINE": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "TRANSFORMERS_VERBOSITY": "error",
        }


def free_port() -> int:
    """Find a free port, which matters where the sandbox has no network stack of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, port = probe.getsockname()
        return int(port)


def _caps(limits: Limits, mounts: Mounts, cores: tuple[int, ...]) -> Caps:
    disk_bytes = dict.fromkeys(mounts.outputs, limits.weights_gb * 1e9)
    disk_bytes[mounts.scratch] = limits.scratch_gb * 1e9
    return Caps(
        memory_bytes=limits.memory_gb * 1e9,
        processes=limits.processes,
        output_bytes=limits.output_mb * 1e6,
        disk_bytes=disk_bytes,
        cores=cores,
    )
