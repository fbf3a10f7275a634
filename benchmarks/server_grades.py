"""Our grade of SmolLM2-135M's Q8_0 and Q4_0 from a server's top tokens, beside llama-perplexity's.

    python -m benchmarks.server_grades BIN [--out DIR]

BIN is a folder with llama-server and llama-perplexity. The latter runs twice: on whole texts, as
people run it, and a token at a time, as a server decodes.
"""

import re
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path

from tests.support.gguf_files import write_gguf
from tokenizers import Tokenizer

from benchmarks.bench import at_least, at_most
from benchmarks.conversions import compare, graded_passages, original_in

TYPES = ("Q8_0", "Q4_0")
LEAST_RATIO = 0.8
MOST_RATIO = 1.25
"""llama-perplexity scores only a third of our tokens."""
_FIGURES = {
    "kl": r"Mean\s+KLD:\s+([\d.]+)",
    "kl_p99": r"99\.0%\s+KLD:\s+([\d.]+)",
    "top1_agreement": r"Same top p:\s+([\d.]+)",
    "perplexity_ratio": r"Mean PPL\(Q\)/PPL\(base\)\s*:\s+([\d.]+)",
}


def write_texts(model: Path, file: Path) -> int:
    """llama-perplexity cuts one file into equal chunks, so cut each text to the shortest.

    Return the length of a chunk. Its last token, which is not scored, keeps the texts apart.
    """
    texts = graded_passages(model).texts
    length = min(map(len, texts))
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    (separator,) = tokenizer.encode("0").ids  # a digit never joins its neighbours
    tokens = [token for text in texts for token in (*text[: length - 1], separator)]
    joined = tokenizer.decode(tokens)
    if tokenizer.encode(joined).ids != tokens:
        raise ValueError("The texts do not give the same tokens once they are joined.")
    file.write_text(joined)
    return length


def run_perplexity(programs: Path, model: Path, *flags: object) -> str:
    command = [programs / "llama-perplexity", "--model", model, "--no-escape", *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def figures_in(printed: str) -> dict[str, float]:
    figures = {name: float(re.findall(pattern, printed)[0]) for name, pattern in _FIGURES.items()}
    figures["top1_agreement"] /= 100
    return figures


def show(title: str, figures: dict[str, float]) -> None:
    print(f"{title}: {', '.join(f'{name} {figures[name]:.4g}' for name in _FIGURES)}", flush=True)


def measure(programs: Path, folder: Path) -> bool:
    original = original_in(folder)
    exact = write_gguf(original, folder / "smol-F32.gguf")
    quantised = [write_gguf(original, folder / f"smol-{each}.gguf", each) for each in TYPES]
    server = programs / "llama-server"
    report, _ = compare(
        folder / "grades", server, server, "--model", exact, "--head-model", *quantised
    )

    length = write_texts(original, folder / "texts.txt")
    usual = ("--ctx-size", length, "--batch-size", length, "--kl-divergence-base", folder / "base")
    run_perplexity(programs, exact, *usual, "--file", folder / "texts.txt")
    met = []
    for name, model, ours in zip(TYPES, quantised, report["quality"], strict=True):
        flags = (*usual, "--kl-divergence")
        decoded = figures_in(run_perplexity(programs, model, *flags, "--ubatch-size", 1))
        show(f"{name}, ours", ours)
        show(f"{name}, llama-perplexity", figures_in(run_perplexity(programs, model, *flags)))
        show(f"{name}, llama-perplexity a token at a time", decoded)
        title = f"{name}, our KL over that"
        met.append(at_least(title, ours["kl"] / decoded["kl"], LEAST_RATIO))
        met.append(at_most(title, ours["kl"] / decoded["kl"], MOST_RATIO))
    return all(met)


def main(arguments: Sequence[str]) -> bool:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, metavar="BIN")
    parser.add_argument("--out", type=Path, help="keep the models and the report here")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.out or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        return measure(options.programs.resolve(), folder)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
