"""Spares each worker the reading of transformers' source, which is much of an mlx-lm worker's start.

On every import, transformers reads all its models' files twice, to list what each one exports. The
list depends only on those files, so here transformers makes it once. A side that brings another
copy is not affected, and nor is a referee that has an interpreter of its own.
"""

import marshal
from importlib.util import find_spec
from pathlib import Path

from mlx_referee.isolation import interpreter
from mlx_referee.isolation.launcher import Launcher

_MODELS = Path(find_spec("transformers").origin).resolve().with_name("models")
_INDEX = "index"
# It runs before every worker, so it imports nothing until transformers is asked for.
_HOOK = """
import marshal, sys

class IndexedTransformers:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "transformers.utils.import_utils":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_index(module):
            execute(module)
            scan = module.create_import_structure_from_path

            def look_up(place):
                if str(place).removesuffix("/__init__.py") != {models!r}:
                    return scan(place)
                with open({index!r}, "rb") as file:
                    return marshal.loads(file.read())

            module.create_import_structure_from_path = look_up

        if spec.origin.startswith({package!r}):
            spec.loader.exec_module = execute_and_index
        return spec

sys.meta_path.insert(0, IndexedTransformers)
"""


def write_index(folder):
    from transformers.utils.import_utils import create_import_structure_from_path

    (folder / _INDEX).write_bytes(marshal.dumps(create_import_structure_from_path(_MODELS)))


def give_workers_the_index(folder):
    """`folder` is one that `write_index` has filled. Every worker may then read it."""
    places = {"models": _MODELS, "package": f"{_MODELS.parent}/", "index": folder / _INDEX}
    hook = _HOOK.format(**{name: str(place) for name, place in places.items()})
    command = interpreter.module_command
    paths = Launcher.python_paths.fget

    def hooked_command(module, *arguments, **options):
        words = command(module, *arguments, **options)
        if module == "mlx_referee.worker":
            words[words.index("-c") + 1] = hook + interpreter._BOOT
        return words

    interpreter.module_command = hooked_command
    Launcher.python_paths = property(lambda launcher: [*paths(launcher), folder])
