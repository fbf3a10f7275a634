"""`--option`, `--base-option` and `--head-option`."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from mlx_referee.compare.option_files import link_options
from mlx_referee.compare.option_trials import try_options
from mlx_referee.compare.side_options import exact_options, lossy_options, read_options
from mlx_referee.compare.wording import headline, sections
from mlx_referee.completions import CompletionRequest, Ending, EngineSetup, Piece
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import CheckFinding, ModelRecord
from mlx_referee.measure.drivers.completions.client import Reply
from mlx_referee.progress import Progress
from support import tiny
from support.challenges import referee
from support.comparing import compare, comparison_of
from support.installed_mlx_lm import completer_of, copy_mlx_lm, replace_once


class LocalSide:
    """mlx-lm in this process, in the place of a side's worker."""

    def __init__(self, model, scratch, **options):
        self.options = options
        self.completer = completer_of(model, scratch, **options)

    def complete(self, subject, setup, requests):
        if setup:
            self.completer.set_up(setup)
        events = list(self.completer.complete(requests))
        endings = [event for event in events if isinstance(event, Ending)]
        pieces = [event for event in events if isinstance(event, Piece)]
        return [
            Reply(request, [piece for piece in pieces if piece.request == ending.request], ending)
            for request, ending in zip(requests, endings, strict=True)
        ]


def report_of(side):
    trials = try_options(side, "candidate", 40, tiny.VOCABULARY, [[5, 6, 7]])
    decodes = CheckFinding(check="decode", verdict="passed", cases=1)
    record = ModelRecord(
        model="m", timed=False, findings=(decodes,), option_uses=trials.uses, drafts=trials.drafts
    )
    return comparison_of(record)


def test_options_are_read_as_people_type_them():
    shared = ["--KV-Bits=8", "max_kv_size=512", " use_cache = False "]
    own = ["kv_bits=4", "max_kv_size=None", "adapter=007", 'cache_config={"nbits": 4}']
    assert read_options(shared, own, "--head-option") == {
        "kv_bits": 4,
        "use_cache": False,
        "adapter_path": "007",
        "cache_config": {"nbits": 4},
    }


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("kv_bits", "NAME=VALUE"),
        ("kv_bits=", "NAME=VALUE"),
        ("kv_bits=7", "one of 2, 3, 4, 5, 6, 8"),
        ("kv_bits=8,max_kv_size=9", "one of 2"),
        ("max_kv_size=1,024", "in plain digits"),
        ("prefill_step_size=true", "a whole number"),
        ("a=" + "9" * 400, "300 characters"),
    ],
)
def test_a_malformed_option_is_refused_with_its_remedy(word, message):
    with pytest.raises(UsageError, match=message):
        read_options([], [word], "--head-option")


def test_an_option_that_we_do_not_know_is_graded_and_not_trusted():
    options = {"draft_model": "d", "cache_implementation": "quantized", "new_thing": 1}
    assert list(exact_options(options)) == ["draft_model"]
    assert list(lossy_options(options)) == ["cache_implementation", "new_thing"]


def test_an_unknown_option_is_refused_with_those_that_the_engine_has(tiny_model):
    flags = ("compare", "--model", tiny_model, "--head-option", "kv_bit=8")
    of_mlx_lm = " ".join(referee(*flags, expect=2).text.split())
    assert "HEAD's mlx-lm has no option kv_bit. Did you mean kv_bits? It has" in of_mlx_lm
    assert "prompt_lookup_num_tokens" in referee(*flags, "--engine", "transformers", expect=2).text


def test_an_option_that_did_nothing_is_named(tiny_model, tmp_path):
    options = {"kv_bits": 8, "prefill_step_size": 16, "num_draft_tokens": 3}
    report = report_of(LocalSide(tiny_model, tmp_path, **options))
    assert "HEAD's kv_bits and num_draft_tokens had no effect" in headline(report)
    assert "Add quantized_kv_start=0." in sections(report)[0].difference_lines[0]


def test_options_that_the_engine_refuses_together_are_the_users_mistake(tiny_model, tmp_path):
    side = LocalSide(tiny_model, tmp_path, draft_model=str(tiny_model), max_kv_size=20)
    with pytest.raises(UsageError, match="has no max_kv_size"):
        report_of(side)


def test_the_acceptance_rate_is_of_the_tokens_that_were_drafted(tiny_model, tmp_path):
    stranger = tiny.write_model(tmp_path / "stranger", seed=1)
    itself, wrong = (
        report_of(LocalSide(tiny_model, tmp_path, draft_model=str(each), num_draft_tokens=3))
        for each in (tiny_model, stranger)
    )
    assert "Its acceptance rate is 100%." in headline(itself)
    assert [(each.drafted, each.accepted) for each in itself.models[0].drafts] == [(24, 24)]
    assert [(each.drafted, each.accepted) for each in wrong.models[0].drafts] == [(93, 0)]


@pytest.mark.parametrize("length", [5, 6, 7])
def test_a_conversation_goes_on_rightly_after_speculation(tiny_model, tmp_path, length):
    side = LocalSide(tiny_model, tmp_path)
    setup = EngineSetup(prefix_cache="memory", options={"draft_model": str(tiny_model)})
    (first,) = side.complete(None, setup, [CompletionRequest(tokens=(5, 6, 7), max_tokens=length)])
    request = CompletionRequest(tokens=(5, 6, 7, *first.tokens, 9), max_tokens=3, logprobs=True)
    (cached,) = side.complete(None, None, [request])
    (fresh,) = side.complete(None, EngineSetup(), [request])
    assert cached.ending.cached_tokens > length
    assert cached.pieces[0].top_logprobs == pytest.approx(fresh.pieces[0].top_logprobs, abs=1e-4)


def test_an_adapter_changes_the_model_that_is_loaded(tiny_model, tmp_path):
    with pytest.raises(UsageError, match=r"adapter_config\.json"):
        link_options({"adapter_path": str(tmp_path)}, tmp_path, Progress(), with_code=False)
    lora = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["self_attn.q_proj"]}
    settings = {"num_layers": 1, "lora_parameters": lora}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    matrix = np.random.default_rng(0).normal(size=(2, tiny.WIDTH)).astype(np.float32)
    module = "model.layers.1.self_attn.q_proj"
    weights = {f"{module}.lora_a": matrix.T.copy(), f"{module}.lora_b": matrix}
    save_file(weights, tmp_path / "adapters.safetensors")
    linked = link_options({"adapter_path": str(tmp_path)}, tmp_path, Progress(), with_code=False)
    plain, adapted = (
        LocalSide(tiny_model, tmp_path, **options).completer.plain_logits(range(9), [8])
        for options in ({}, linked.values)
    )
    assert np.abs(plain - adapted).max() > 0.1


def test_no_flag_passes_a_rewind_that_is_off_by_one(tiny_model, tmp_path):
    side = copy_mlx_lm(tmp_path / "planted")
    right = "trim_prompt_cache(model_cache, num_draft - num_accept)"
    replace_once(side / "mlx_lm/generate.py", right, f"{right[:-1]} - 1)")
    drafter = tiny.write_model(tmp_path / "drafter", seed=1)
    flags = ("--model", tiny_model, "--head-option", f"draft_model={drafter}", "--no-timing")
    excuses = ("--check", "decode", "--max-kl", 100, "--accept-change")
    result = compare(side, side, *flags, *excuses, out=tmp_path / "o", expect=1)
    assert (result.verdicts["decode"], result.verdicts["options"]) == ("passed", "failed")
    assert "HEAD is another model. It fails options." in result.text
