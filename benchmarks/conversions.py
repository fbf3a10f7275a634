"""How right and how quick the grades of conversions are, and the verdict on speculation.

    python -m benchmarks.conversions grades [--out DIR]
    python -m benchmarks.conversions speculation [--model M] [--device cpu|gpu] [--out DIR]

grades: SmolLM2-135M at 8, 6 and 4 bits, against a direct calculation in NumPy.
speculation: a 16-bit model with all but its last layer as the draft model, in mlx-lm as it is and
with a rewind that is off by one.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import psutil
from tests.support.direct_grade import direct_grade

from benchmarks.bench import REFEREE, at_least, at_most
from benchmarks.checks import MLX_LM, Edit
from mlx_referee.compare.named_models import fetch_models, link_files
from mlx_referee.compare.quality.passages import LEAST_LEAD, Passages, cut_passages, excerpts_of
from mlx_referee.formats.corpus import Corpus, read_material
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import GRADED_TEXTS
from mlx_referee.worker.tokenizer import TokenizerHost

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 8192
BITS = (8, 6, 4)
MOST_ERROR_PERCENT = 2
MOST_MINUTES = 15
OFF_BY_ONE = Edit(
    file="generate.py",
    old="trim_prompt_cache(model_cache, num_draft - num_accept)",
    new="trim_prompt_cache(model_cache, max(num_draft - num_accept - 1, 0))",
)


def compare(out: Path, *arguments: object) -> tuple[dict[str, Any], float]:
    """Return compare.json and the seconds taken. Processor time is sampled, workers and all."""
    began = monotonic()
    command = [REFEREE, "compare", *map(str, arguments), "--no-timing", "--out", str(out)]
    process = psutil.Popen(command)
    used = {}
    while process.poll() is None:
        with suppress(psutil.Error):
            for each in (process, *process.children(recursive=True)):
                times = each.cpu_times()
                used[each.pid] = times.user + times.system
        sleep(0.5)
    seconds = monotonic() - began
    print(f"It took {seconds:.0f} s, and {sum(used.values()):.0f} s of processor time.", flush=True)
    return json.loads((out / "compare.json").read_bytes()), seconds


def original_in(folder: Path, name: str = MODEL) -> Path:
    (model,) = fetch_models([name], Progress(), with_code=False)
    return link_files(model.files, folder)


def graded_passages(model: Path) -> Passages:
    tokenizer = TokenizerHost()
    tokenizer.load(str(model))
    prose = Corpus.of(read_material(GRADED_TEXTS)).prose
    prefix, *texts = tokenizer.encode_quickly(excerpts_of(prose, LEAST_LEAD))
    return cut_passages(texts, prefix, LEAST_LEAD, CONTEXT)


def grades(folder: Path, _: Namespace) -> bool:
    original = original_in(folder)
    conversions = [folder / f"SmolLM2-135M-{bits}bit" for bits in BITS]
    for bits, conversion in zip(BITS, conversions, strict=True):
        if not conversion.exists():
            flags = ["--hf-path", original, "--mlx-path", conversion, "-q", "--q-bits", str(bits)]
            subprocess.run(
                [sys.executable, "-m", "mlx_lm", "convert", *map(str, flags)], check=True
            )
    report, seconds = compare(folder / "grades", "--model", MODEL, "--head-model", *conversions)
    met = [at_most("Minutes", seconds / 60, MOST_MINUTES)]
    passages = graded_passages(original)
    for bits, conversion, quality in zip(BITS, conversions, report["quality"], strict=True):
        for name, direct in direct_grade(original, conversion, passages.texts, LEAST_LEAD).items():
            title = f"{bits} bits, {name} {quality[name]:.6g} against {direct:.6g}, error in %"
            met.append(at_most(title, 100 * abs(quality[name] / direct - 1), MOST_ERROR_PERCENT))
    return all(met)


def write_drafter(original: Path, folder: Path) -> Path:
    """Without its last layer, the model is often right and often wrong."""
    import mlx.core as mx

    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_bytes())
    last = config["num_hidden_layers"] - 1
    weights: Any = mx.load(str(original / "model.safetensors"))
    kept = {name: array for name, array in weights.items() if f".layers.{last}." not in name}
    mx.save_safetensors(str(folder / "model.safetensors"), kept)
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": last}))
    return folder


def speculation(folder: Path, options: Namespace) -> bool:
    drafter = write_drafter(original_in(folder, options.model), folder / "drafter")
    for side in ("sound", "planted"):
        shutil.copytree(MLX_LM, folder / side / "mlx_lm", dirs_exist_ok=True)
    loop = folder / "planted/mlx_lm" / OFF_BY_ONE.file
    loop.write_text(OFF_BY_ONE.applied_to(loop.read_text()))
    flags = [
        "--model",
        options.model,
        "--head-option",
        f"draft_model={drafter}",
        "--device",
        options.device,
    ]

    exact, _ = compare(folder / "exact", *flags)
    sides = (folder / "sound", folder / "planted")
    wrong, _ = compare(folder / "wrong", *sides, *flags, "--check", "decode", "--max-kl", 100)
    passed_on = [place for each in of_the_options(exact, "passed") for place in each["ran_on"]]
    met = [
        at_least("Exact speculation is the same model", exact["same_model"] is True, 1),
        at_least("The rewind fails the check `options`", len(of_the_options(wrong, "failed")), 1),
    ]
    for float_type in ("float32", "bfloat16"):
        met.append(
            at_least(f"Passed in {float_type}", f"the model in {float_type}" in passed_on, 1)
        )
    return all(met)


def of_the_options(report: dict[str, Any], verdict: str) -> list[dict[str, Any]]:
    findings = report["models"][0]["findings"]
    return [each for each in findings if each["check"] == "options" and each["verdict"] == verdict]


def main(arguments: Sequence[str]) -> bool:
    measurements = {"grades": grades, "speculation": speculation}
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=measurements)
    parser.add_argument("--model", default=MODEL, help="for speculation")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--out", type=Path, help="keep the checkpoints and the reports here")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.out or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        return measurements[options.name](folder, options)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
