"""Fetches what a side's options name, a draft model or an adapter, and links it for the workers."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlx_referee.compare.named_models import fetch_checkpoint, link_files
from mlx_referee.compare.side_options import OptionValues
from mlx_referee.completions import ADAPTER, DRAFT_MODEL
from mlx_referee.errors import UsageError
from mlx_referee.measure.engine import Engine
from mlx_referee.progress import Progress
from mlx_referee.storage.files import expand_home

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapters.safetensors", "adapter_model.safetensors")
"""As mlx-lm and PEFT save them."""


@dataclass(frozen=True)
class LinkedOptions:
    """A side's options, in which each folder is one of ours, with links to the files."""

    values: OptionValues = field(default_factory=dict)

    @property
    def drafter(self) -> Path | None:
        return Path(self.values[DRAFT_MODEL]) if DRAFT_MODEL in self.values else None

    def given_to(self, engine: Engine) -> Engine:
        named = [Path(self.values[name]) for name in (DRAFT_MODEL, ADAPTER) if name in self.values]
        engine = replace(engine, options=self.values, option_folders=tuple(named))
        return _with_named_files(engine) if engine.server and not engine.is_at_a_url else engine


def _with_named_files(engine: Engine) -> Engine:
    """Show a server each file that one of its flags names, such as a template or a draft model."""
    files = {
        name: expand_home(value).resolve()
        for name, value in engine.options.items()
        if isinstance(value, str) and os.path.isfile(expand_home(value))  # noqa: PTH113
    }
    return replace(
        engine,
        options={**engine.options, **{name: str(path) for name, path in files.items()}},
        server_files=(*engine.server_files, *files.values()),
    )


def link_options(
    options: OptionValues, folder: Path, progress: Progress, *, with_code: bool
) -> LinkedOptions:
    """What both sides name gets one folder, so that their options are still equal."""
    values = dict(options)
    if given := options.get(DRAFT_MODEL):
        drafter = fetch_checkpoint(given, DRAFT_MODEL, progress, with_code=with_code)
        values[DRAFT_MODEL] = str(link_files(drafter.files, folder))
    if given := options.get(ADAPTER):
        values[ADAPTER] = str(link_files(_adapter_files(given), folder))
    return LinkedOptions(values)


def _adapter_files(given: str) -> dict[str, Path]:
    folder = expand_home(given)
    names = (_ADAPTER_CONFIG, *_ADAPTER_WEIGHTS)
    files = {
        name: (folder / name).resolve()
        for name in names
        if os.path.isfile(folder / name)  # noqa: PTH113 - Path raises for too long a name
    }
    if _ADAPTER_CONFIG not in files or len(files) < 2:
        raise UsageError(
            f"{ADAPTER} {given}: is not a folder with {_ADAPTER_CONFIG} and"
            f" {' or '.join(_ADAPTER_WEIGHTS)}. Name the folder that the training wrote."
        )
    return files
