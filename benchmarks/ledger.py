"""Keeps a long measurement in short pieces, so that it can be stopped and resumed.

A piece is noted before it starts. So one that was cut off is counted, and none can be dropped.
"""

import json
from collections.abc import Callable
from typing import Any

from benchmarks.bench import ROOT
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import machine_lock

FOLDER = ROOT / ".measurements"


class Ledger:
    def __init__(self, name: str) -> None:
        FOLDER.mkdir(exist_ok=True)
        self._path = FOLDER / f"{name}.jsonl"
        self._path.touch()

    @property
    def pieces(self) -> list[Any]:
        return [line["result"] for line in self._lines() if "result" in line]

    @property
    def cut_off(self) -> int:
        return len(self._lines()) - 2 * len(self.pieces)

    def add(self, measure: Callable[[], Any]) -> None:
        with machine_lock(Progress()):
            self._append({"started": True})
            self._append({"result": measure()})

    def _lines(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._path.read_text().splitlines()]

    def _append(self, line: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            print(json.dumps(line), file=file)
