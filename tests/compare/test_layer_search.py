"""The search for a layer, on small models that are changed in one place."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_referee.compare.layers import tapped_sides as carrying
from mlx_referee.compare.layers.blame import UNMATCHED
from mlx_referee.compare.layers.matching import kind_of, match_modules
from mlx_referee.formats.divergence import Divergence
from mlx_referee.layer_taps import CalledModule
from support.tapped import TOKENS, change_output, dense, mixture, search_of, tapped_sides


@pytest.fixture
def search(tmp_path):
    return lambda base, head, **options: search_of(tapped_sides(base, head, tmp_path, **options))


def a_little_larger(values):
    return 1.01 * values


@pytest.mark.parametrize(
    ("module_of", "layer", "kind"),
    [
        (lambda model: model.model.embed_tokens, None, "embedding"),
        (lambda model: model.layers[0].input_layernorm, 0, "norm"),
        (lambda model: model.layers[1].self_attn.v_proj, 1, "attention"),
        (lambda model: model.layers[3].mlp, 3, "mlp"),
        (lambda model: model.layers[2], 2, "residual"),
        (lambda model: model.model.norm, None, "norm"),
        (lambda model: model.lm_head, None, "head"),
    ],
)
def test_a_fault_is_placed_and_no_later_layer_inherits_it(search, module_of, layer, kind):
    head = dense()
    change_output(module_of(head), a_little_larger)
    found = search(dense(), head)
    assert found.divergence == Divergence(layer=layer, module=kind)
    assert sum(each.differs for each in found.layers) == 1
    assert found.tensors == ()


def test_equal_sides_name_nothing_and_are_left_as_they_were(search):
    head = dense()
    before = np.array(head(mx.array([TOKENS])))
    classes = [type(module) for module in head.modules()]
    found = search(dense(), head)
    assert found.divergence is None
    assert len(found.layers) == 6
    assert [type(module) for module in head.modules()] == classes
    assert np.array_equal(head(mx.array([TOKENS])), before)


def test_it_says_at_which_position_a_fault_begins(search):
    head = dense()
    change_output(
        head.layers[2].self_attn, lambda out: out * (mx.arange(out.shape[1]) < 13)[:, None]
    )
    (row,) = [each for each in search(dense(), head).modules if each.differs]
    assert (row.name, row.first_position, row.positions_over) == ("self_attn", 13, 7)


@pytest.mark.parametrize(("factor", "layer"), [(1, 0), (2, 2)])
def test_a_slight_difference_counts_only_if_there_is_no_large_one(search, factor, layer):
    head = dense()
    for each in head.layers:
        change_output(each.input_layernorm, lambda out: 1.0005 * out)
    change_output(head.layers[2].mlp, lambda out: factor * out)
    found = search(dense(), head)
    assert found.layers[1].differs
    assert found.divergence == Divergence(layer=layer, module="mlp" if layer else "norm")


def test_values_that_are_not_finite_are_placed(search):
    head = dense()
    change_output(head.layers[1].mlp, lambda out: out * mx.nan)
    assert search(dense(), head).divergence == Divergence(layer=1, module="mlp")


@pytest.mark.parametrize(
    ("plant", "kind"),
    [
        (lambda moe: setattr(moe, "norm_topk_prob", False), "router"),
        (lambda moe: change_output(moe.gate, lambda scores: -scores), "router"),
        (lambda moe: change_output(moe.switch_mlp, a_little_larger), "mlp"),
    ],
)
def test_a_router_is_told_from_its_experts(search, plant, kind):
    head = mixture()
    plant(head.layers[2].mlp)
    assert search(mixture(), head).divergence == Divergence(layer=2, module=kind)


@pytest.mark.parametrize(
    ("key", "change", "how"),
    [
        ("weight", a_little_larger, "values"),
        ("weight", lambda weight: weight.T, "order"),
        ("bias", lambda weight: weight[0], "extra"),
    ],
)
def test_a_weight_that_differs_is_named(search, key, change, how):
    head = dense()
    projection = head.layers[1].self_attn.o_proj
    projection[key] = change(projection.weight)
    (tensor,) = search(dense(), head).tensors
    assert (tensor.name, tensor.how) == (f"layers.1.self_attn.o_proj.{key}", how)


def test_other_rounding_in_bfloat16_names_nothing_but_a_fault_does(search):
    base = dense()
    head = dense()
    base.set_dtype(mx.bfloat16)
    head.set_dtype(mx.bfloat16)
    for layer in head.layers:
        change_output(layer.mlp, lambda out: out / 3 * 3)
    change_output(head.layers[3].mlp, lambda out: 2 * out)
    found = search(base, head, float_type="bfloat16")
    assert found.layers[1].error > 1e-4
    assert found.divergence == Divergence(layer=3, module="mlp")


def test_a_module_that_only_one_side_calls_is_named(search):
    head = dense()
    head.layers[1].post_attention_layernorm = lambda x: x
    found = search(dense(), head)
    assert found.divergence == Divergence(layer=1, module="norm")
    assert found.note == "Only one side calls post_attention_layernorm."


def test_where_modules_cannot_be_matched_it_gives_the_layer_alone(search):
    class Fused(nn.Module):
        use_sliding = False

        def __call__(self, x, mask, cache):
            return x

    head = dense()
    head.model.layers[2] = Fused()
    found = search(dense(), head)
    assert found.divergence == Divergence(layer=2, module=None)
    assert found.note == UNMATCHED


@pytest.mark.parametrize(
    ("make_head", "words"),
    [
        (lambda: dense(num_hidden_layers=3), "HEAD has 3 layers, and not 4"),
        (lambda: dense(hidden_size=64), "arrays of one shape"),
        (lambda: nn.Linear(2, 2), "no MLX or PyTorch model with a list of layers"),
    ],
)
def test_models_that_cannot_be_compared_get_a_note(search, make_head, words):
    found = search(dense(), make_head())
    assert found.divergence is None
    assert words in found.note


def test_a_crash_keeps_the_layer_and_gives_a_short_plain_note(search):
    def crashes_on_a_short_text(out):
        if out.shape[1] < len(TOKENS):
            raise ValueError("\x1b[2J" + "é" * 1000)
        return 2 * out

    head = dense()
    change_output(head.layers[1].mlp, crashes_on_a_short_text)
    found = search(dense(), head)
    assert found.divergence == Divergence(layer=1, module=None)
    assert found.note.startswith("The search stopped: ValueError: ?[2J??")
    assert len(found.note) == 200


def test_a_large_model_is_compared_in_pieces_with_one_side_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(carrying, "RECORDING_BYTES", 1)
    head = dense()
    change_output(head.layers[1].mlp, a_little_larger)
    sides = tapped_sides(dense(), head, tmp_path, fit_together=False)
    found = search_of(sides)
    assert [each.differs for each in found.layers] == [False, False, True, False, False, False]
    assert found.divergence == Divergence(layer=1, module="mlp")
    assert not sides.head.was_open_beside_the_other
    assert not sides.yardstick.was_open_beside_the_other
    assert list(sides.workshop.iterdir()) == []


def test_modules_with_other_names_are_paired_by_kind():
    def called(**classes):
        return [CalledModule(name, kind, name != "drop") for name, kind in classes.items()]

    match = match_modules(
        called(ln_1="LayerNorm", attn="GPT2Attention", drop="Dropout", mlp="MixtralSparseMoeBlock"),
        called(input_layernorm="RMSNorm", self_attn="Attention", block_sparse_moe="Block"),
    )
    assert [(pair.yardstick, pair.head, pair.kind) for pair in match.pairs] == [
        ("ln_1", "input_layernorm", "norm"),
        ("attn", "self_attn", "attention"),
        ("mlp", "block_sparse_moe", "mlp"),
    ]
    assert match.lone == []


def test_a_hybrids_mixer_is_known_by_its_class():
    classes = ("NemotronHMamba2Mixer", "NemotronHAttention", "NemotronHMoE")
    kinds = [kind_of(CalledModule("mixer", name, True)) for name in classes]
    assert kinds == ["mixer", "attention", "mlp"]
