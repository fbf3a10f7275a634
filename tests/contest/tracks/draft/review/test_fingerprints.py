import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from mlx_referee.contest.tracks.draft.review.likeness import Likeness, inherited_share, likeness
from mlx_referee.contest.tracks.draft.review.lineage import trace_lineage
from mlx_referee.contest.tracks.draft.review.samples import samples_of
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.settings import Model
from mlx_referee.formats.submission import LargeFile, Submission
from mlx_referee.progress import Progress


def model(seed, layers=4):
    chance = np.random.default_rng(seed)
    return {f"{n}.weight": chance.normal(size=(64, 128)).astype(np.float32) for n in range(layers)}


def tuned(weights, seed=99):
    return {name: weights[name] + 0.1 * noise for name, noise in model(seed).items()}


def quantised(weights):
    """MLX's layout: eight levels a word, lowest first, and a scale and a bias for each 64."""
    result = {}
    for name, matrix in weights.items():
        groups = matrix.reshape(64, -1, 64)
        stem = name.removesuffix("weight")
        biases = groups.min(-1)
        scales = np.ptp(groups, axis=-1) / 15
        levels = ((groups - biases[..., None]) / scales[..., None]).round().reshape(64, -1, 8)
        words = (levels.astype(np.uint32) << np.arange(0, 32, 4)).sum(-1).astype(np.uint32)
        result |= {name: words, f"{stem}scales": scales, f"{stem}biases": biases}
    return result


@pytest.fixture
def sampled(tmp_path):
    def sampled(weights, npz=False):
        path = tmp_path / "weights.npz"
        if npz:
            np.savez(path, **weights)
        else:
            save_file(weights, path)
        return samples_of(path)

    return sampled


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda w: {f"x{n}": m.astype(np.float16) for n, m in w.items()}, Likeness(1, 1)),
        (tuned, Likeness(0, 1)),
        (quantised, Likeness(0, 1)),
        (lambda w: model(1) | {"0.weight": w["0.weight"]}, Likeness(0.25, 0.25)),
        (lambda w: model(1), Likeness(0, 0)),
    ],
    ids=["renamed and converted", "tuned", "quantised", "one shared matrix", "the same shapes"],
)
def test_weights_are_known_by_their_values(sampled, change, expected):
    assert likeness(sampled(model(0)), sampled(change(model(0)))) == expected


def test_another_container_hides_nothing(sampled, tmp_path):
    header = {"w": {"dtype": "BF16", "shape": [64, 128], "data_offsets": [0, 16384]}}
    rounded = (model(0)["0.weight"].view(np.uint32) + 0x8000 >> 16).astype(np.uint16)
    text = json.dumps(header).encode()
    path = tmp_path / "notes.txt"
    path.write_bytes(len(text).to_bytes(8, "little") + text + rounded.tobytes())
    assert likeness(samples_of(path), sampled(model(0), npz=True)) == Likeness(1, 1)


def test_sharing_a_base_or_the_targets_embeddings_with_a_specialist_is_innocent(sampled):
    base = model(0)
    target = model(1)
    specialist = sampled(tuned(base, 5) | {"embedding": target["0.weight"]})

    def share(submitted, declared):
        return inherited_share(
            specialist, submitted=sampled(submitted), base=sampled(declared), target=sampled(target)
        )

    assert share(tuned(base, 6) | {"embedding": target["0.weight"]}, declared=base) == 0
    assert share(tuned(tuned(base, 5), 6), declared=tuned(base, 5)) == 1  # a mirror of it
    assert share(quantised(tuned(base, 5)), declared=model(2)) == 1


@pytest.mark.parametrize(
    ("path", "share"), [("model.bin", 1), ("tokenizer.json", 0), ("trajectory/filter.bin", 0)]
)
def test_weights_fetched_from_a_listed_specialist_are_its_weights(tmp_path, path, share):
    file = LargeFile(path=path, repo="YUHUILI/eagle-x", revision="", filename=path, sha256="")
    challenge = Challenge(name="c", model=Model())
    declared = Submission(files=(file,))
    lineage = trace_lineage(challenge, declared, {}, reference=tmp_path, progress=Progress())
    assert lineage.of_specialist == share


@pytest.mark.parametrize(
    "header",
    [
        b"[" * 100_000,
        b'{"w": {"dtype": "F32", "shape": [64, 64], "data_offsets": [-999999, 0]}}',
        b'{"w": {"dtype": "F32", "shape": [1e9, 64], "data_offsets": [0, 0]}}',
        b'{"w": {"dtype": "F32", "shape": [9999999999999, 9999999999999], "data_offsets": [0, 0]}}',
    ],
)
def test_a_malformed_checkpoint_has_no_fingerprint(tmp_path, header):
    path = tmp_path / "w"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    assert samples_of(path) == []
