"""Chooses the architectures to check, from the files that differ between two sides' packages.

It reads the packages as text, and imports nothing from them. A "part" of a package is an entry of
its `models` folder, such as `models/llama`, or else an entry at its top, such as `generate`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path, PurePosixPath

USERS_OF_A_HELPER = 3

# Dense, windowed, experts, recurrent and latent attention. Older versions have the later names.
ONE_OF_EACH_KIND = (
    ("llama",),
    ("gemma3_text", "cohere2"),
    ("qwen3_moe", "mixtral"),
    ("qwen3_5", "qwen3_next", "lfm2"),
    ("deepseek_v3",),
)

# Llama 3's scaling, YaRN, LongRoPE, dynamic, linear and proportional.
_SCALED_ROPE = ("llama", "gpt_oss", "phi3", "internlm2", "gemma3_text", "gemma4_text")

# The users of a part that between them reach most of it.
VARIED_USERS = {
    "models/rope_utils": (*_SCALED_ROPE, "deepseek_v3"),  # it names its kind under the older key
    "models/switch_layers": ("qwen3_moe", "gpt_oss", "nemotron_h"),
    "models/ssm": ("mamba2", "falcon_h1", "plamo2"),
    "models/gated_delta": ("qwen3_5", "qwen3_next", "kimi_linear"),
    "models/mla": ("deepseek_v3", "deepseek_v32", "glm4_moe_lite"),
    "models/activations": ("llama", "qwen3_next", "apertus"),
    "models/cache": ("llama4", "step3p5", "falcon_h1"),
    "modeling_rope_utils": _SCALED_ROPE,
    "masking_utils": ("llama4_text",),
    "cache_utils": ("llama4_text",),
}

_SHARED_AMONG_MODELS = {"models/__init__", "models/auto", "models/base", "models/cache"}
_HAS_MODEL = re.compile(r"^class Model\b|^from \S+ import .*\bModel\b(?! as)", re.MULTILINE)
_IMPORT = re.compile(r"^[ \t]*from (\.*)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_TYPE_NAME = re.compile(r"[\w-]+", re.ASCII)


@dataclass(frozen=True)
class ChangedArchitectures:
    chosen: list[str]
    left_out: list[str]  # touched too, but beyond the limit


@dataclass(frozen=True)
class _PackageFiles:
    name: str
    files: Mapping[PurePosixPath, Path]

    def text(self, file: PurePosixPath) -> str:
        return self.files[file].read_text(encoding="utf-8", errors="replace")


def changed_architectures(
    base_roots: Sequence[Path], head_roots: Sequence[Path], library: str, most: int
) -> ChangedArchitectures:
    """Name at most `most` model types, the most directly changed first.

    The roots are each side's import paths, in order. `library` is mlx-lm or transformers.
    """
    base = _find_package(base_roots, library.replace("-", "_"))
    head = _find_package(head_roots, library.replace("-", "_"))
    in_base = _parts_by_type(base)
    in_head = _parts_by_type(head)
    usual = _one_of_each_kind(in_base.keys() & in_head.keys() or in_base.keys() | in_head.keys())
    changed = _changed_parts(base, head)
    if not changed:
        return ChangedArchitectures(chosen=usual[:most], left_out=[])
    touched = _touched(changed, in_base | in_head, _importers([base, head]), usual)
    return ChangedArchitectures(chosen=touched[:most], left_out=touched[most:])


def _touched(
    changed: list[str], parts: Mapping[str, str], importers: dict[str, set[str]], usual: list[str]
) -> list[str]:
    own = [part for part in changed if part in parts.values()]
    shared = [part for part in changed if _is_shared(part)]
    helpers = [part for part in changed if part not in own and part not in shared]
    touched = _types_in(own, parts)
    touched += _interleaved(_types_in(_users(part, importers), parts) for part in own)
    touched += _interleaved(_few_users(part, parts, importers) for part in helpers)
    if shared or not touched:
        touched += usual
    touched += _interleaved(_few_users(part, parts, importers) for part in shared)
    return list(dict.fromkeys(touched))


def _is_shared(part: str) -> bool:
    return part in _SHARED_AMONG_MODELS or not part.startswith("models/")


def _one_of_each_kind(types: set[str]) -> list[str]:
    present = [[name for name in kind if name in types] for kind in ONE_OF_EACH_KIND]
    return [names[0] for names in present if names]


def _few_users(part: str, parts: Mapping[str, str], importers: dict[str, set[str]]) -> list[str]:
    if varied := [name for name in VARIED_USERS.get(part, ()) if name in parts]:
        return varied
    users = _types_in(_users(part, importers), parts)
    if _is_shared(part) and len(users) > USERS_OF_A_HELPER:
        return []  # one of each kind stands for them
    return users[:USERS_OF_A_HELPER]


def _users(part: str, importers: dict[str, set[str]]) -> list[str]:
    """List the parts that import this one, the nearest first."""
    found = [part]
    for each in found:
        found += sorted(importers.get(each, set()).difference(found))
    return found[1:]


def _types_in(some: Iterable[str], parts: Mapping[str, str]) -> list[str]:
    return [name for part in some for name in sorted(parts) if parts[name] == part]


def _interleaved(lists: Iterable[list[str]]) -> list[str]:
    """Take from each list in turn, so that a limit leaves something of each."""
    return [name for name in chain.from_iterable(zip_longest(*lists)) if name is not None]


def _find_package(roots: Sequence[Path], name: str) -> _PackageFiles:
    for root in roots:
        folder = root / name
        if (folder / "__init__.py").is_file():
            paths = [path for path in folder.rglob("*") if _can_matter(path)]
            files = {PurePosixPath(path.relative_to(folder)): path for path in paths}
            return _PackageFiles(name, files)
    return _PackageFiles(name, {})


def _can_matter(path: Path) -> bool:
    return path.suffix not in (".md", ".pyc") and path.is_file()


def _changed_parts(base: _PackageFiles, head: _PackageFiles) -> list[str]:
    changed = base.files.keys() ^ head.files.keys()
    for file in base.files.keys() & head.files.keys():
        before = base.files[file]
        after = head.files[file]
        if before != after and before.read_bytes() != after.read_bytes():
            changed.add(file)
    return sorted({_part_of(file.parts) for file in changed})


def _part_of(names: Sequence[str]) -> str:
    depth = 2 if names[0] == "models" else 1
    return "/".join(names[:depth]).removesuffix(".py")


def _parts_by_type(package: _PackageFiles) -> dict[str, str]:
    if package.name == "transformers":
        folders = _causal_language_models(package)
    else:
        models = [file for file in package.files if str(file) == f"models/{file.stem}.py"]
        folders = {file.stem: file.stem for file in models if _HAS_MODEL.search(package.text(file))}
    return {name: f"models/{each}" for name, each in folders.items() if _TYPE_NAME.fullmatch(name)}


def _causal_language_models(package: _PackageFiles) -> dict[str, str]:
    """Give the folder of each of transformers' types that AutoModelForCausalLM can build."""
    files = [file for file in package.files if str(file.parent) == "models/auto"]
    source = "\n".join(package.text(file) for file in files)
    folders = _table(source, "SPECIAL_MODEL_TYPE_TO_MODULE_NAME")
    types = _table(source, "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")
    return {name: folders.get(name, name.replace("-", "_")) for name in types}


def _table(source: str, name: str) -> dict[str, str]:
    statements = re.findall(rf"^{name}\b.*?^\)", source, re.MULTILINE | re.DOTALL)
    return dict(re.findall(r'"([^"]+)"[,:]\s*"([^"]+)"', "\n".join(statements)))


def _importers(packages: Iterable[_PackageFiles]) -> dict[str, set[str]]:
    importers: dict[str, set[str]] = {}
    for package in packages:
        for file in package.files:
            part = _part_of(file.parts)
            # A modular_ file of transformers is only the source from which others are generated.
            if file.suffix != ".py" or file.name.startswith("modular_") or _is_shared(part):
                continue
            for imported in _imported_parts(package, file):
                importers.setdefault(imported, set()).add(part)
    return importers


def _imported_parts(package: _PackageFiles, file: PurePosixPath) -> Iterator[str]:
    for dots, module, names in _IMPORT.findall(package.text(file)):
        path = [name for name in module.split(".") if name]
        if dots:
            path = [*file.parts[: -len(dots)], *path]
        elif path[:1] == [package.name]:
            path = path[1:]
        else:
            continue
        for name in re.findall(r"\w+", names):
            yield _part_of([*path, name])
