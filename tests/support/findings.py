"""Lets runs share what would be the same in each: facts about this machine, and tokenized text.

The real part answers each new question, in its sandbox. A failure is never kept.
"""

import hashlib
import os
import pickle
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mlx_referee.compare import testbed
from mlx_referee.contest.jobs import context
from mlx_referee.isolation import selftest
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.storage.trees import file_sha256


def _recall(folder, question, find):
    file = folder / hashlib.sha256(repr(question).encode()).hexdigest()
    if file.exists():
        return pickle.loads(file.read_bytes())
    found = find()
    if getattr(found, "error", None) is None:
        (draft := file.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(found))
        draft.replace(file)
    return found


def remember_the_machine(folder):
    """Keep each sandbox's self-test and the backend's description in `folder`."""

    def remembered(find, describe):
        def remembering(subject):
            names = "MLX_REFEREE_BLAS", "MLX_REFEREE_CGROUP", "MLX_DISABLE_COMPILE"
            settings = list(map(os.environ.get, names))
            question = find.__name__, describe(subject), settings
            return _recall(folder, question, lambda: find(subject))

        return remembering

    selftest.self_test = remembered(selftest.self_test, lambda sandbox: sandbox.name)
    testbed.describe_machine = context.describe_machine = remembered(
        context.describe_machine, lambda it: (it.sandbox.name, it.settings, it.packages)
    )


class _TokenizerWorker:
    """Starts the real worker, which takes seconds to import transformers, only for a new question."""

    def __init__(self, folder, start):
        self._folder, self._start, self._worker = folder, start, None

    def call(self, op, kind, seconds, **arguments):
        if op == "load":
            files = sorted(Path(arguments["reference"]).iterdir())
            content = [(f.name, file_sha256(f)) for f in files if f.suffix != ".safetensors"]
            self._model = repr([content, {**arguments, "reference": None}])
            self._load = op, kind, seconds, arguments
            return None
        question = self._model, op, arguments
        return _recall(
            self._folder, question, lambda: self._loaded().call(op, kind, seconds, **arguments)
        )

    def _loaded(self):
        if self._worker is None:
            *call, arguments = self._load
            self._worker = self._start()
            self._worker.call(*call, **arguments)
        return self._worker


def remember_tokens(folder):
    """Keep a tokenizer's answers in `folder`, by its files, its settings and the question."""
    honest = Launcher._start

    @contextmanager
    def start(self, role, *rest, **options):
        with ExitStack() as stack:

            def real():
                return stack.enter_context(honest(self, role, *rest, **options))

            yield _TokenizerWorker(folder, real) if role == "tokenizer" else real()

    Launcher._start = start
