"""Finds what a server's program needs to read, so that the sandbox shows that and little else."""

import os
import re
import shutil
import subprocess
from pathlib import Path

_LIBRARY = re.compile(r".*\.(so(\.[0-9]+)*|dylib|metal(lib)?)")
_LISTING_SECONDS = 30


def files_needed(program: Path) -> list[Path]:
    """A program also loads libraries by name as it runs, from beside it or from a lib folder."""
    folder = program.parent
    prefix = folder.parent
    places = [folder / "lib", prefix / "lib", prefix / "lib64", prefix / "libexec"]
    if (prefix / "conda-meta").is_dir() or (prefix / "pyvenv.cfg").is_file():
        places += [folder, prefix / "pyvenv.cfg", *_python_behind(folder)]
    else:
        places += [program, *(each for each in folder.iterdir() if _LIBRARY.fullmatch(each.name))]
    for cellar in (each for each in program.parents if each.name == "Cellar"):  # Homebrew's
        places += [cellar, cellar.with_name("opt"), cellar.with_name("lib")]
    places += _linked_libraries(program)
    return [place for place in dict.fromkeys(places) if place.exists()]


def _python_behind(folder: Path) -> list[Path]:
    """A virtual environment's scripts run a Python that is installed elsewhere."""
    prefix = (folder / "python").resolve().parent.parent
    return [prefix / "bin", prefix / "lib"]


def _linked_libraries(program: Path) -> list[Path]:
    ldd = shutil.which("ldd")
    if ldd is None:
        return []
    listing = subprocess.run([ldd, program], capture_output=True, timeout=_LISTING_SECONDS).stdout
    paths = re.findall(rb"=> (/.*) \(0x", listing)
    return [Path(os.path.normpath(os.fsdecode(path))) for path in paths]
