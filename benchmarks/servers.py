"""What `referee compare` says of real servers, on SmolLM2-135M. Other flags go to that command.

default: two builds of llama-server at the defaults. How much of the time is timed?
builds: an older llama-server, two Ollamas, and mlx-lm against llama-server.
equal: one llama-server against itself, with ten seeds, in float32 and in Q8_0.
rounding: the errors of two honest builds for each type of weights, beside the limits.
faults: a 4-bit cache, a wrong RoPE base and a wrong template.
slower: a llama-server that takes 5% longer. It has to fail.
plants: the faults in plants/known.toml, through mlx-lm-server, mostly on miniatures.
"""

import shutil
import sys
import tempfile
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from benchmarks.bench import ROOT, at_least, at_most
from benchmarks.checks import make_side, read_plants
from benchmarks.server_rig import (
    compare,
    gguf,
    llama_server,
    model_folder,
    ollama,
    slower_engine,
    summary,
)
from mlx_referee.compare.conclusion import failing_findings
from mlx_referee.formats.comparison import MINIATURE_PREFIX, Comparison

SEEDS = 10
NOT_SHOWN_BY_A_SERVER = {
    "position-in-16-bits": "on a CPU the server computes in float32",
    "lost-batching": "the server then takes requests in turn, which shows in the timing",
}
ON_THE_REAL_MODEL = {"penalty-skips-prompt": "a miniature's best token is not in its prompt"}
_NUMERIC_CHECKS = ("plain-pass", "batch", "prefix")
_NO_SYSTEM_TURN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)

Flags = Sequence[str]


def _shown(title: str, comparison: Comparison) -> Comparison:
    print(f"{title}: {summary(comparison)}", flush=True)
    return comparison


def default(flags: Flags) -> bool:
    sides = (llama_server("7880"), llama_server())
    comparison = compare(*sides, "--model", gguf("Q8_0"), *flags, shows=True)
    seconds = comparison.models[0].seconds or 0
    in_time = at_most("Seconds", seconds, comparison.time_limit_seconds or 0)
    return at_least("Share timed", (comparison.timed_seconds or 0) / seconds, 0.6) and in_time


def builds(flags: Flags) -> bool:
    q8_0 = ("--model", gguf("Q8_0"))
    converted = ("--model", model_folder(), "--head-model", gguf("F32"))
    comparisons = [
        compare(llama_server("6441"), llama_server(), *q8_0, *flags, shows=True),
        compare(ollama("0.12.11"), ollama("0.24.0"), *q8_0, *flags, shows=True),
        compare("installed", llama_server(), *converted, *flags, shows=True),
    ]
    return at_most("Incomplete", sum(each.status == "incomplete" for each in comparisons), 0)


def equal(flags: Flags) -> bool:
    met = []
    for weights in ("Q8_0", "F32"):
        command = (llama_server(), llama_server(), "--model", gguf(weights), "--no-timing", *flags)
        statuses = [
            _shown(f"{weights}, seed {seed}", compare(*command, "--seed", seed)).status
            for seed in range(SEEDS)
        ]
        met.append(at_least(f"Passes in {weights}", statuses.count("passed"), SEEDS))
    return all(met)


def rounding(flags: Flags) -> bool:
    sides = (llama_server("6441"), llama_server())
    checks = ("--no-timing", "--check", *_NUMERIC_CHECKS, *flags)
    statuses = [
        _shown(weights, compare(*sides, "--model", gguf(weights), *checks)).status
        for weights in ("F32", "F16", "Q8_0", "Q4_0")
    ]
    return at_least("Passes", statuses.count("passed"), len(statuses))


def faults(flags: Flags) -> bool:
    command = (llama_server(), llama_server(), "--model", gguf("Q8_0"), "--no-timing", *flags)
    with tempfile.NamedTemporaryFile("w", suffix=".jinja") as template:
        print(_NO_SYSTEM_TURN, end="", file=template, flush=True)
        planted = {
            "A 4-bit cache": ("plain-pass", "cache-type-k=q4_0", "cache-type-v=q4_0"),
            "A wrong RoPE base": ("plain-pass", "rope-freq-base=10000"),
            "A wrong template": ("prompt", f"chat-template-file={template.name}"),
        }
        found = []
        for title, (check, *options) in planted.items():
            comparison = compare(*command, "--check", check, "--head-option", *options)
            found.append(_is_caught(_shown(title, comparison)))
    return at_least("Faults found", sum(found), len(planted))


def slower(flags: Flags) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        planted = ("--head-engine", slower_engine(Path(folder)), "--max-slowdown", 1)
        sides = (llama_server(), llama_server())
        comparison = compare(*sides, "--model", gguf("Q8_0"), *planted, *flags, shows=True)
    too_slow = [row for row in (*comparison.results, *comparison.overall) if row.too_slow]
    return at_least("Rows that fail", len(too_slow), 1)


def plants(flags: Flags) -> bool:
    found = []
    for plant in read_plants(ROOT / "benchmarks/plants/known.toml").plants:
        if reason := NOT_SHOWN_BY_A_SERVER.get(plant.name):
            print(f"{plant.name}: left out, since {reason}")
            continue
        with tempfile.TemporaryDirectory() as folder:
            head = make_side(Path(folder, "head"), plant.edits)
            model = model_folder()
            if plant.name not in ON_THE_REAL_MODEL:
                model_type = plant.model.removeprefix(MINIATURE_PREFIX)
                model = _miniature(model_type, Path(folder, "model"))
            engine = ("--engine", "mlx-lm-server", "--no-timing")
            comparison = compare("installed", head, "--model", model, *engine, *flags)
        found.append(_is_caught(_shown(plant.name, comparison)))
    return at_least("Faults found", sum(found), len(found))


def _is_caught(comparison: Comparison) -> bool:
    return comparison.status == "failed" and bool(failing_findings(comparison.models[0]))


def _miniature(model_type: str, folder: Path) -> Path:
    """It has a real tokenizer, since a server takes text."""
    from mlx_referee.worker.miniatures import write_miniature  # it needs MLX

    folder.mkdir()
    tokenizer = Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    write_miniature(
        out=folder,
        library="mlx-lm",
        model_type=model_type,
        config=None,
        vocabulary=tokenizer.get_vocab_size(),
        seed=0,
    )
    bos = tokenizer.id_to_token(1)  # it adds none of its own, so there could be no second
    tokenizer.post_processor = TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(model_folder() / "tokenizer_config.json", folder)
    return folder


def main() -> bool:
    measurements = (default, builds, equal, rounding, faults, slower, plants)
    by_name = {each.__name__: each for each in measurements}
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=by_name)
    arguments, flags = parser.parse_known_args()
    return by_name[arguments.name](flags)


if __name__ == "__main__":
    sys.exit(not main())
