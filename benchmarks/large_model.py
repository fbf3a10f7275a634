"""What a large checkpoint costs: a second run's set-up, and the disk after edits to runtime.py.

The checkpoint is random bytes, so it is verified and transformed but never loaded.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from time import monotonic

from benchmarks.bench import DENSE, at_most
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.jobs import setup, transform
from mlx_referee.contest.jobs.folder import open_run_folder
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.progress import Progress
from mlx_referee.storage import trees

SHARDS = 4
EDITS = 5
BLOCK_BYTES = 1_000_000
COPYING = """import shutil

def transform(reference, out, context):
    for file in reference.iterdir():
        shutil.copyfile(file, out / file.name)
"""


def write_challenge(folder: Path, model: Path, gigabytes: float) -> float:
    """Write the dense example around a synthetic model. Return the seconds that hashing takes."""
    model.mkdir()
    for name in ("config.json", "tokenizer.json"):
        (model / name).write_text("{}")
    blocks = max(round(gigabytes * 1e9 / SHARDS / BLOCK_BYTES), 1)
    for shard in range(SHARDS):
        block = os.urandom(BLOCK_BYTES)
        with (model / f"model-{shard}.safetensors").open("wb") as file:
            file.writelines([block] * blocks)
            os.fsync(file.fileno())
    began = monotonic()
    digest = trees.folder_digest(model)
    hashing = monotonic() - began
    trees.copy_files(DENSE, trees.list_files(DENSE, 1e9, skip=trees.LITTER), folder)
    update_settings(
        folder,
        model={"id": None, "revision": None, "path": str(model), "sha256": digest},
        limits={"weights_gb": 2 * gigabytes + 1, "transform_seconds": 3600},
    )
    for path in (folder / "public").glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"model_sha256": digest}))
    return hashing


def set_up(challenge: Path) -> float:
    """Run the setup and transform jobs, which is all that comes before the first load."""
    options = RunOptions(challenge=challenge, quick=True)
    began = monotonic()
    with open_run_folder(None) as folder:
        folder.reset()
        setup.run(options, folder, Progress())
        transform.run(options, folder, Progress())
    return monotonic() - began


def set_up_after_an_edit(challenge: Path) -> float:
    with (challenge / "submission/runtime.py").open("a") as file:
        file.write("# An edit.\n")
    return set_up(challenge)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=10, help="the checkpoint's size (default: 10)")
    parser.add_argument("--folder", help="where to work; it needs twice that size")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
        model = Path(temporary, "model")
        challenge = Path(temporary, "contest")
        cache = Path(temporary, "cache")
        os.environ["MLX_REFEREE_CACHE"] = str(cache)
        hashing = write_challenge(challenge, model, arguments.gb)
        print(f"Hashing {arguments.gb:g} GB takes {hashing:.2f} s.")
        met = []
        for kind in ("links", "copies"):
            if kind == "copies":
                (challenge / "baseline/transform.py").write_text(COPYING)
                (challenge / "submission/transform.py").write_text(COPYING)
            first = set_up(challenge)
            second = set_up(challenge)
            edited = fmean(set_up_after_an_edit(challenge) for _ in range(EDITS))
            print(
                f"A transform that {kind}: set-up takes {first:.2f} s, then {second:.2f} s,"
                f" and {edited:.2f} s after an edit."
            )
            copies = round(trees.disk_use(cache) / trees.disk_use(model), 2)
            met.append(at_most("a second set-up over hashing", second / hashing, 0.1))
            met.append(at_most(f"copies in the cache after {EDITS} edits", copies, 0))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
