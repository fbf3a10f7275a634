"""The one way to start a worker: fresh, sandboxed, capped, with an allow-list environment."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mlx_referee import protocol
from mlx_referee.errors import Code, RunError
from mlx_referee.formats import challenge
from mlx_referee.isolation import interpreter
from mlx_referee.isolation.capacity import usable_cores
from mlx_referee.isolation.caps import Caps
from mlx_referee.isolation.client import Worker
from mlx_referee.isolation.sandbox import Mounts, Sandbox
from mlx_referee.storage.cache import temporary_folder

TrustedRole = Literal["backend", "escapes", "tokenizer"]

# The machine's owner sets these for the hardware's sake. Both sides get the same values.
_PASSED_ON = (
    "CUDA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
    "MLX_REFEREE_BLAS",
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
)
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


@dataclass(frozen=True)
class Launcher:
    sandbox: Sandbox
    settings: challenge.Worker = field(default_factory=challenge.Worker)
    packages: tuple[Path, ...] = ()

    @property
    def threads(self) -> int:
        # A BLAS thread that spins beside MLX's own two adds little speed and much noise.
        return self.settings.threads or max(usable_cores() - 1, 1)

    @property
    def tuning(self) -> dict[str, str]:
        """Huge pages speed a model up, and make where its weights happen to lie matter less."""
        threads = dict.fromkeys(_THREAD_COUNTS, str(self.threads))
        return {**threads, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

    @property
    def python_paths(self) -> list[Path]:
        """What every worker reads in order to run Python at all."""
        return [*interpreter.interpreter_paths(), *self.packages, *interpreter.library_paths()]

    @contextmanager
    def trusted(self, role: TrustedRole, read_only: Sequence[Path] = ()) -> Iterator[Worker]:
        """A worker that runs only the referee's code, so its failure is never a contestant's."""
        limits = challenge.Limits(memory_gb=8)
        try:
            with self._start(role, limits, read_only, (), protocol.MAX_MESSAGE_BYTES, {}) as worker:
                yield worker
        except RunError as error:
            raise error.blamed_on(Code.ENVIRONMENT_BROKEN) from None

    @contextmanager
    def submission(
        self,
        rules: challenge.Challenge,
        code: Path,
        read_only: Sequence[Path],
        outputs: Sequence[Path] = (),
    ) -> Iterator[Worker]:
        """A worker with MLX started and `code` on its path, none of which has run yet."""
        aliases = {code: f"{code.name}/"}
        mounts, size = [code, *read_only], protocol.MAX_REPLY_BYTES
        with self._start("submission", rules.limits, mounts, outputs, size, aliases) as worker:
            try:
                worker.call(
                    "start",
                    type(None),
                    max(rules.limits.load_seconds, 120),
                    device=self.settings.device,
                    code=str(code),
                    scratch=str(worker.scratch),
                    memory_bytes=int(rules.limits.memory_gb * 1e9),
                    max_tokens=rules.max_tokens,
                    chunk_tokens=rules.workload.chunk_tokens,
                )
            except RunError as error:
                raise error.blamed_on(Code.ENVIRONMENT_BROKEN) from None
            yield worker

    @contextmanager
    def relay(self, limits: challenge.Limits, code: Path, port: int) -> Iterator[Worker]:
        """A worker that can start the server in `code`, and carry HTTP to it over the pipe."""
        size, aliases = protocol.MAX_REPLY_BYTES, {code: f"{code.name}/"}
        with self._start("relay", limits, [code], (), size, aliases, port) as worker:
            yield worker

    @contextmanager
    def _start(
        self,
        role: str,
        limits: challenge.Limits,
        read_only: Sequence[Path],
        outputs: Sequence[Path],
        max_reply_bytes: int,
        aliases: dict[Path, str],
        port: int | None = None,
    ) -> Iterator[Worker]:
        with temporary_folder() as scratch:
            gpu = self.settings.device != "cpu"
            readable, children = (*self.python_paths, *read_only), role != "submission"
            mounts = Mounts(readable, scratch, tuple(outputs), gpu, children, port)
            disk = dict.fromkeys(outputs, limits.weights_gb * 1e9)
            disk[scratch] = limits.scratch_gb * 1e9
            caps = Caps(limits.memory_gb * 1e9, limits.processes, limits.output_mb * 1e6, disk)
            argv = interpreter.module_command("mlx_referee.worker", role, first=self.packages)
            tree = self.sandbox.start(argv, mounts, self._environment(scratch), caps)
            try:
                libraries = dict.fromkeys(reversed(self.python_paths), "")
                aliases = {**aliases, scratch: "scratch/", **libraries}
                yield Worker(tree, scratch, max_reply_bytes, aliases)
            finally:
                tree.kill()

    def _environment(self, scratch: Path) -> dict[str, str]:
        return {
            **{name: os.environ[name] for name in _PASSED_ON if name in os.environ},
            **self.tuning,
            "PATH": f"{interpreter.EXECUTABLE.parent}:/usr/local/bin:/usr/bin:/bin",
            "PYTHONPATH": ":".join(map(str, [*self.packages, *interpreter.library_paths()])),
            "LANG": "C.UTF-8",
            "USER": "worker",  # there is no password file to look a name up in
            "HOME": str(scratch),
            "TMPDIR": str(scratch),  # mx.compile's cache lives here, so no two workers share one
            "HF_HUB_OFFLINE": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "TRANSFORMERS_VERBOSITY": "error",
        }
