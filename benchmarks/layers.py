"""How well `referee compare` finds the layer at which two sides part.

    python -m benchmarks.layers faults [--only NAME...]
    python -m benchmarks.layers honest [--only NAME...]
    python -m benchmarks.layers architectures [--only TYPE...]

faults: those of benchmarks/plants/layers.toml, each in a model of six layers.
honest: ports that only round otherwise. The search is made to run on them in bfloat16.
architectures: the plain pass of transformers against mlx-lm's, on each miniature that both have.
"""

import json
import shutil
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.bench import ROOT, at_least, at_most
from benchmarks.checks import Edit, read_plants, require_known
from benchmarks.layers_rig import LayerRig, open_rig
from mlx_referee.compare.checks.checked_side import CheckSubject
from mlx_referee.compare.checks.small_tokenizers import VOCABULARY, write_small_tokenizer
from mlx_referee.compare.checks.verdicts import Crash
from mlx_referee.compare.layers.slight import those_that_matter
from mlx_referee.formats.divergence import LayerSearch

PLANTS = ROOT / "benchmarks/plants"
LAYERS = 6
MODULES_WANTED = 10 / 12
ROUNDING_PLANTS = (
    "fused-projections",
    "reordered-residual",
    "rope-by-hand",
    "attention-by-hand",
    "norm-by-hand",
    "scale-moved",
    "experts-gathered-in-turn",
    "router-in-float32",
    "reordered-recurrence",
    "convolution-by-hand",
)
"""Those of honest.toml that touch the model."""
HONEST_TYPES = ("llama", "gemma3_text", "qwen3_moe", "qwen3_next")
PLANTING = """
def load_model(*arguments, _sound=load_model, **keywords):
    model, config = _sound(*arguments, **keywords)
    if fault := config.get("planted"):
        names = vars(importlib.import_module(type(model).__module__))
        exec(fault["code"], names | {"layer": model.layers[fault["layer"]]})
    return model, config
"""
"""HEAD plants the fault that a model's config names, so that one worker serves for all of them."""


class LayerFault(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    model_type: str
    layer: int
    module: str
    code: str


def describe(search: LayerSearch | None) -> str:
    if search is None:
        return "no search"
    parts = ["no layer"]
    if place := search.divergence:
        first = (those_that_matter(search.modules) or those_that_matter(search.layers))[0]
        parts = [
            f"layer {place.layer}, {place.module}",
            f"{first.name} adds {first.error:.2g}".strip(),
            f"from position {first.first_position} of {search.tokens}",
        ]
    parts += [f"{tensor.name} ({tensor.how})" for tensor in search.tensors]
    return " | ".join(filter(None, [*parts, search.note]))


def write_deeper_miniature(model_type: str, folder: Path) -> None:
    """A miniature has two layers, which would leave too few wrong ones to name."""
    # Only this measurement needs the code that runs in a worker.
    from mlx_referee.worker.miniatures import tables, with_mlx_lm, write_miniature

    write_miniature(
        library="mlx-lm",
        model_type=model_type,
        config=None,
        vocabulary=VOCABULARY,
        out=folder,
        seed=0,
    )
    config: dict[str, Any] = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if kinds := text.get("layer_types"):
        text["layer_types"] = (kinds * LAYERS)[:LAYERS]
    text["num_hidden_layers"] = LAYERS
    with_mlx_lm.write(config, tables.facts_of(model_type, model_type), folder, 0)
    write_small_tokenizer(folder)


def search_with(fault: LayerFault, sound_model: Path, rig: LayerRig) -> LayerSearch | None:
    folder = shutil.copytree(sound_model, rig.workshop / fault.name)
    config = json.loads((folder / "config.json").read_text())
    config["planted"] = {"layer": fault.layer, "code": fault.code}
    (folder / "config.json").write_text(json.dumps(config))
    judged = rig.plain_passes(CheckSubject("the model", folder), most_cases=1)
    if isinstance(judged, Crash):
        print(f"{fault.name} | {judged.last_line}")
        return None
    return rig.search(judged)


def faults(only: Sequence[str]) -> bool:
    content = (PLANTS / "layers.toml").read_bytes()
    known = msgspec.toml.decode(content, type=dict[str, list[LayerFault]])["fault"]
    require_known(only, [fault.name for fault in known])
    chosen = [fault for fault in known if not only or fault.name in only]
    right_layers = 0
    right_modules = 0
    planting = [Edit(file="utils.py", append=PLANTING)]
    with open_rig("mlx-lm") as rig, rig.with_edited_head(planting) as edited:
        for fault in chosen:
            sound_model = rig.workshop / fault.model_type
            if not sound_model.exists():
                sound_model.mkdir()
                write_deeper_miniature(fault.model_type, sound_model)
            search = search_with(fault, sound_model, edited)
            planted = f"{fault.model_type}, layer {fault.layer}, {fault.module}"
            print(f"{fault.name} ({planted}) | {describe(search)}", flush=True)
            place = search.divergence if search else None
            if place and place.layer == fault.layer:
                right_layers += 1
                right_modules += place.module == fault.module
    layers_met = at_least("Faults in the right layer", right_layers, len(chosen))
    modules_wanted = round(MODULES_WANTED * len(chosen))
    return at_least("Faults in the right module", right_modules, modules_wanted) and layers_met


def is_cleared(rig: LayerRig, model_type: str, name: str) -> bool:
    """It must also have been compared, or any trouble would count as naming no layer."""
    subject = rig.miniature(model_type)
    if isinstance(subject, Crash):
        print(f"{name} | {subject.last_line}")
        return False
    search = rig.search_in_16_bits(subject)
    shares = [each.error / each.limit for each in search.layers]
    worst = f"the worst position has {max(shares, default=0):.2f} of its limit"
    print(f"{name} | {search.ran_on} | {describe(search)} | {worst}", flush=True)
    return bool(search.layers) and search.divergence is None and "bfloat16" in search.ran_on


def honest(only: Sequence[str]) -> bool:
    require_known(only, [*ROUNDING_PLANTS, *HONEST_TYPES])
    cleared = []
    plants = read_plants(PLANTS / "honest.toml").plants
    with open_rig("mlx-lm") as rig:
        for plant in plants:
            if plant.name in (only or ROUNDING_PLANTS):
                model_type = plant.model.removeprefix("mini:")
                with rig.with_edited_head(plant.edits) as edited:
                    cleared.append(is_cleared(edited, model_type, plant.name))
    if types := [each for each in HONEST_TYPES if not only or each in only]:
        with open_rig("transformers") as rig:
            cleared += [is_cleared(rig, each, f"transformers, {each}") for each in types]
    return at_most(f"Of {len(cleared)} honest ports, not cleared", cleared.count(False), 0)


def shared_types() -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from mlx_referee.worker.miniatures import with_mlx_lm

    of_mlx_lm = with_mlx_lm.architectures()
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return sorted(name for name in names if with_mlx_lm.resolve(name) in of_mlx_lm)


def compare_libraries(rig: LayerRig, model_type: str) -> tuple[str, str]:
    """Return the outcome, and its details."""
    subject = rig.miniature(model_type)
    if isinstance(subject, Crash):
        return "no miniature", subject.last_line
    judged = rig.plain_passes(subject)
    if isinstance(judged, Crash):
        return "not run by both", judged.last_line
    if all(each.verdict == "passed" for each in judged):
        return "agree", ""
    search = rig.search(judged)
    is_placed = search is not None and search.divergence is not None
    return "differ" if is_placed else "differ, at no known place", describe(search)


def architectures(only: Sequence[str]) -> bool:
    known = shared_types()
    require_known(only, known)
    counts = Counter[str]()
    with open_rig("transformers") as rig:
        for model_type in only or known:
            outcome, details = compare_libraries(rig, model_type)
            print(f"{model_type} | {outcome} | {details[:300]}", flush=True)
            counts[outcome] += 1
    print(f"Of {counts.total()}:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    return at_most("Differences at no known place", counts["differ, at no known place"], 0)


def main(arguments: Sequence[str]) -> bool:
    measurements = {"faults": faults, "honest": honest, "architectures": architectures}
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=measurements)
    parser.add_argument("--only", nargs="+", default=[])
    options = parser.parse_args(arguments)
    return measurements[options.name](options.only)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
