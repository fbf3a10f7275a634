"""The checks, through the whole command, on copies of mlx-lm with faults planted."""

import shlex
import shutil

import pytest

from support.challenges import referee
from support.comparing import compare
from support.installed_mlx_lm import copy_mlx_lm

pytestmark = pytest.mark.slow

CACHE = "models/cache.py"


def leak(share):
    return (
        CACHE,
        f"""
def _update(self, keys, values, _sound=BatchKVCache.update_and_fetch):
    return _sound(self, keys, values + {share} * (mx.roll(values, 1, axis=0) - values))
BatchKVCache.update_and_fetch = _update
""",
    )


TOP_K = (
    "sample_utils.py",
    "def apply_top_k(scores, k, _sound=apply_top_k):\n    return _sound(scores, max(k - 1, 1))",
)
NO_REUSE = (CACHE, "LRUPromptCache.fetch_nearest_cache = lambda self, _, tokens: (None, tokens)")
DIES = (CACHE, "import os\nsave_prompt_cache = lambda *_: os._exit(7)")
HOARDS = (
    CACHE,
    """
_KEPT = []
def _init(self, _sound=KVCache.__init__):
    _sound(self)
    _KEPT.append(self)
KVCache.__init__ = _init
""",
)
ROUGH_16_BITS = (
    "models/llama.py",
    """
def _call(self, x, _sound=MLP.__call__):
    return _sound(self, x) * (1 if x.dtype == mx.float32 else 1.25)
MLP.__call__ = _call
""",
)
OTHER_MODEL = (
    "models/llama.py",
    "MLP.__call__ = lambda self, x, _sound=MLP.__call__: 1.1 * _sound(self, x)",
)
WIDE_MASK = (
    "models/base.py",
    """
def create_causal_mask(N, offset=0, window_size=None, _sound=create_causal_mask, **more):
    return _sound(N, offset, window_size and window_size + 1, **more)
""",
)
NO_BATCH = (CACHE, "BatchKVCache.merge = None")


@pytest.fixture
def run(tmp_path):
    def side(name, plants):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
        copy_mlx_lm(tmp_path / name, plants)
        return f"./{name}"

    def run(base, head, *flags, model="mini:llama", expect):
        sides = (side("base", base), side("head", head))
        result = compare(
            *sides, "--model", model, *flags, out=tmp_path / "out", expect=expect, cwd=tmp_path
        )
        result.findings = result.report["models"][0]["findings"]
        return result

    return run


def test_each_fault_is_found_by_its_own_check_and_only_some_can_be_accepted(run, tmp_path):
    plants = [leak(0.02), TOP_K, NO_REUSE, DIES, HOARDS, ROUGH_16_BITS]
    verdicts = {"batch": "failed", "saved-cache": "failed", "speculation": "passed"}
    verdicts |= dict.fromkeys(("sampler", "reuse", "memory", "own-type"), "changed")
    result = run([], plants, "--accept-change", "--check", *verdicts, expect=1)

    assert {name: result.verdicts[name] for name in verdicts} == verdicts
    assert "Failed: HEAD is another model. It fails batch and saved-cache." in result.stdout
    assert "sampler: change accepted" in result.stdout
    assert "its miniature" not in result.stdout
    assert "the miniature in bfloat16" in result.stdout
    assert "text, stopping, tool-calls, command (not asked for)" in result.stdout

    (batch,) = [each for each in result.findings if each["check"] == "batch" and each["command"]]
    assert batch["request"].count("greedy out") == 2
    assert batch["base_error"] < batch["allowed_error"] < batch["error"]
    again = referee(*shlex.split(batch["command"])[1:], cwd=tmp_path, expect=1)
    assert "Failed: HEAD is another model. It fails batch." in again.stdout


def test_a_fix_is_called_a_fix_even_if_it_changes_the_plain_pass(run):
    flags = ("--check", "plain-pass", "sampler")
    result = run([WIDE_MASK, TOP_K], [], *flags, model="mini:gemma3_text", expect=0)
    assert "Passed: HEAD has fixed plain-pass and sampler," in result.stdout


@pytest.mark.parametrize(("share", "code"), [(0.1, 0), (0.09, 1)])
def test_a_fault_in_base_is_reported_and_widens_nothing(run, share, code):
    result = run([leak(0.1)], [leak(share)], "--check", "batch", expect=code)
    assert result.verdicts["batch"] == ("failed" if code else "already broken")
    assert code or "BASE is already broken in batch, and so is HEAD." in result.stdout


def test_an_accepted_change_is_timed_and_a_crash_in_base_costs_no_other_scenario(run, tiny_model):
    flags = ("--accept-change", "--check", "plain-pass", "batch")
    result = run([NO_BATCH], [OTHER_MODEL], *flags, model=tiny_model, expect=0)
    assert (result.verdicts["plain-pass"], result.verdicts["batch"]) == ("changed", "fixed")
    assert result.report["same_model"] is False
    timed = [name for name, row in result.rows.items() if row["speedup"]]
    assert timed == ["chat", "long", "turns"]
    assert result.checks["overall"] == "skipped"


def test_changed_holds_a_new_architecture_to_itself_and_names_one_with_no_miniature(run):
    ports = [("models/newcomer.py", "from .qwen3 import Model, ModelArgs")]
    ports += [("models/bitnet.py", "# It has no miniature.")]
    result = run([], ports, "--check", "plain-pass", "decode", model="changed", expect=0)
    assert [model["model"] for model in result.report["models"]] == ["mini:newcomer"]
    assert "Passed: HEAD agrees with itself." in result.stdout
    assert "Not every architecture that it touches was checked." in result.stdout
    assert "the change also touches bitnet" in result.stdout


def test_quantised_weights_are_tried_and_a_rough_base_is_no_yardstick(run):
    rougher = (ROUGH_16_BITS[0], ROUGH_16_BITS[1].replace("1.25", "1.6"))
    no_4_bits = ("utils.py", "nn.quantize = None")
    result = run([ROUGH_16_BITS], [rougher, no_4_bits], "--check", "decode", "own-type", expect=1)
    assert (result.verdicts["decode"], result.verdicts["own-type"]) == ("failed", "changed")
    assert "On a 4-bit miniature" in result.stdout


def test_a_model_that_only_head_loads_passes_untimed_unless_base_loads_nothing(run, tiny_model):
    refuses = "def load_config(path, _sound=load_config):\n    assert {}\n    return _sound(path)"
    of_this_size = ("utils.py", refuses.format("_sound(path)['vocab_size'] != 512"))
    result = run([of_this_size], [], "--check", "saved-cache", model=tiny_model, expect=0)
    assert "timing (BASE cannot load the model)" in result.stdout
    result = run([("utils.py", refuses.format(False))], [], model=tiny_model, expect=3)
    assert "Incomplete: BASE could not load the model." in result.stdout


@pytest.mark.parametrize(("is_a_type", "verdict"), [(True, "changed"), (False, "skipped")])
def test_other_models_tool_formats_count_only_for_a_type(run, tiny_model, is_a_type, verdict):
    renames = (
        "tool_parsers/json_tools.py",
        "parse_tool_call = lambda *_: dict(name='f', arguments={})",
    )
    model = "mini:llama" if is_a_type else tiny_model
    result = run(
        [],
        [renames],
        "--no-timing",
        "--check",
        "tool-calls",
        "saved-cache",
        model=model,
        expect=int(is_a_type),
    )
    assert result.verdicts["tool-calls"] == verdict


def test_with_no_sides_any_fault_fails():
    checks = ("--check", "speculation", "own-type")
    result = referee("compare", "--model", "mini:gemma3_text", *checks, expect=1)
    assert "Failed: the installed engine has a fault in speculation." in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "MINI:lama"], "llama"),
        (["--model", "mini:llama", "--check", "speed"], "invalid choice"),
        (["--model", "mini:llama", "--seed", "-1"], "whole number from 0"),
        (["--model", "mini:llama", "--no-timing", "--scenario", "chat"], "times nothing"),
        (["--model", "mini:llama", "--reference", "mlx-lm"], "must be a third engine"),
        (["--model", "mini:llama", "--reference", "transformers"], "needs PyTorch"),
    ],
)
def test_a_mistake_names_its_remedy(words, message):
    assert message in referee("compare", *words, expect=2).stderr
