"""Refuses, before any work, conversions and options that the rest of the command rules out."""

from pathlib import Path

from mlx_referee.compare.environments import NamedEngine
from mlx_referee.compare.named_models import names_miniatures, one_line
from mlx_referee.compare.options import CompareOptions
from mlx_referee.compare.side_options import KNOWN_OPTIONS, lossy_options, refuse_unknown
from mlx_referee.completions import ADAPTER, DRAFT_MODEL
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import MAX_NAMED_MODELS


def refuse_impossible_setup(
    options: CompareOptions, base_engine: NamedEngine, head_engine: NamedEngine
) -> None:
    has_miniatures = any(map(names_miniatures, options.models))
    if options.head_models and (has_miniatures or len(set(options.models)) > 1):
        raise UsageError(
            "--head-model takes conversions of one real model. Name that one alone with --model."
        )
    names = {one_line(given) for given in options.head_models}
    if not len(options.head_models) == len(names) <= MAX_NAMED_MODELS:
        raise UsageError(f"--head-model takes at most {MAX_NAMED_MODELS} names that all differ.")
    given = {*options.base_options, *options.head_options}
    if has_miniatures and (of_a_real_model := given & {DRAFT_MODEL, ADAPTER}):
        raise UsageError(f"{min(of_a_real_model)} fits no miniature. Name a real --model.")
    if given and (isinstance(base_engine, Path) or isinstance(head_engine, Path)):
        raise UsageError(
            "A runtime.py has no options, and a comparison with one takes none. Only mlx-lm and"
            " transformers do. Make the setting in the runtime's own code."
        )
    sides = {
        "BASE": (base_engine, options.base_options),
        "HEAD": (head_engine, options.head_options),
    }
    for side, (engine, values) in sides.items():
        if engine == "transformers":  # mlx-lm is asked for its own, once it is built
            refuse_unknown(values, KNOWN_OPTIONS["transformers"], f"{side}'s transformers")
    if isinstance(base_engine, str):  # a server's flags are not known to be lossy
        _refuse_a_loss_on_base_alone(options)
    differ = options.head_models or options.base_options != options.head_options
    if options.bisect and (differ or options.max_kl is not None):
        raise UsageError(
            "--bisect needs sides that differ only in code. Leave out --head-model, --base-option,"
            " --head-option and --max-kl. --option is allowed."
        )


def _refuse_a_loss_on_base_alone(options: CompareOptions) -> None:
    """A grade holds HEAD to BASE's model with no lossy cache, so it would find no difference."""
    of_base = lossy_options(options.base_options).keys() - {ADAPTER}
    if of_base and not lossy_options(options.head_options).keys() - {ADAPTER}:
        raise UsageError(
            f"--base-option {min(of_base)}: BASE is the reference, so its loss would not be graded."
            " Give it with --head-option, and swap the sides if you named any."
        )
