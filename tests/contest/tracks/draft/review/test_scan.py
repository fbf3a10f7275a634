import base64
import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import sqlite3
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.contest.tracks.draft.review.inventory import take_inventory
from mlx_referee.contest.tracks.draft.review.scan import stream, views
from mlx_referee.contest.tracks.draft.review.scan.held_out import (
    DecodedConversation,
    HeldOut,
    Passage,
)
from mlx_referee.contest.tracks.draft.review.scan.needles import Needle, NeedleIndex
from mlx_referee.contest.tracks.review.files import name_files
from mlx_referee.formats.challenge import ReviewRules
from mlx_referee.formats.review import FindingCode
from mlx_referee.progress import Progress
from mlx_referee.storage.trees import file_sha256


def passage(seed, length, alphabet="abcdefghijklmnopqrstuvwxyz"):
    chance = random.Random(seed)
    words = ["".join(chance.choices(alphabet, k=5)) + chance.choice("  ,\n") for _ in range(length)]
    return Passage([chance.randrange(2, 49152) for _ in range(length)], "".join(words))


def joined(*parts):
    return Passage([t for part in parts for t in part.tokens], "".join(p.text for p in parts))


TEMPLATE = passage("template", 60)
QUOTED = passage("an article", 200)
HIDDEN = [
    DecodedConversation(joined(TEMPLATE, passage(f"p{n}", 60)), passage(f"c{n}", 64))
    for n in range(9)
] + [
    DecodedConversation(passage("p", 20), passage("c", 64, "天地玄黄宇宙洪荒日月盈昃")),
    DecodedConversation(joined(QUOTED, passage("a question", 4)), passage("an answer", 8)),
    DecodedConversation(passage("a loop", 8), joined(*[passage("again", 3)] * 60)),
]
PUBLIC = [
    DecodedConversation(joined(QUOTED, passage("another question", 4)), passage("public", 64))
]
HELD_OUT = HeldOut(HIDDEN, PUBLIC)
TOKENS = HIDDEN[0].continuation.tokens
TEXT = HIDDEN[0].continuation.text
JSON = json.dumps(TOKENS).encode()
CHINESE = HIDDEN[9].continuation.text
WEIGHTS = np.random.default_rng(0).normal(size=50_000).astype(np.float16).tobytes()


def packed(dtype):
    return np.array(TOKENS, dtype).tobytes()


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def zipped(content, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        archive.writestr("first", b"nothing here " * 50)
        archive.writestr("second", content)
    return buffer.getvalue()


def tarred(content):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        member = tarfile.TarInfo("member")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def in_sqlite(text):
    database = sqlite3.connect(":memory:")
    database.execute("create table t as select ?", [text])
    return database.serialize()


@pytest.fixture
def scan(tmp_path):
    def scan(*contents, **rules):
        for number, content in enumerate(contents):
            (tmp_path / str(number)).write_bytes(content)
        return take_inventory(name_files(tmp_path), HELD_OUT, ReviewRules(**rules), Progress())

    return scan


FORMS = {
    "text": TEXT.encode(),
    "text in other case and spacing": "  ".join(TEXT.upper().split()).encode(),
    "text in JSON in JSON": json.dumps(json.dumps({"answer": TEXT})).encode(),
    "UTF-16": TEXT.encode("utf-16"),
    "NumPy strings": written(lambda file: np.save(file, np.array([TEXT]))),
    "Chinese between weights": WEIGHTS + CHINESE.encode() + WEIGHTS,
    "Chinese as JSON escapes": json.dumps(CHINESE).encode(),
    "a prompt without its template": passage("p0", 60).text.encode(),
    "SQLite": in_sqlite(TEXT),
    "JSON": JSON,
    "a number a line": "\n".join(map(str, TOKENS)).encode(),
    "floats as text": json.dumps([float(token) for token in TOKENS]).encode(),
    "records": json.dumps([{"at": n, "id": t, "ok": 1} for n, t in enumerate(TOKENS)]).encode(),
    "a table of drafts": json.dumps(
        {f"k{n}": TOKENS[n : n + 16] for n in (0, 17, 34, 48)}
    ).encode(),
    **{
        f"raw {dtype}": WEIGHTS + b"odd" + packed(dtype) + WEIGHTS
        for dtype in ("<u2", ">u2", "<i4", ">i4", "<i8", ">i8", "<f4", "<f8")
    },
    "npy": written(lambda file: np.save(file, TOKENS)),
    "npz": written(lambda file: np.savez_compressed(file, ids=TOKENS)),
    "safetensors": safetensors.numpy.save({"bias": np.array(TOKENS, np.float32)}),
    "gzip": gzip.compress(JSON),
    "the second gzip member": gzip.compress(WEIGHTS) + gzip.compress(JSON),
    "bzip2": bz2.compress(JSON),
    "xz": lzma.compress(JSON),
    "zlib behind weights": WEIGHTS + zlib.compress(JSON),
    "a stored zip": zipped(packed("<u2"), zipfile.ZIP_STORED),
    "a zip in a tar": tarred(zipped(TEXT.encode())),
    "base64": b'BLOB = "' + base64.b64encode(packed("<i4")) + b'"',
    "wrapped base64": b"cat <<EOF\n" + base64.encodebytes(TEXT.encode()),
    "wrapped base64 in JSON": json.dumps(base64.encodebytes(JSON).decode()).encode(),
    "URL-safe base64 of gzip": base64.urlsafe_b64encode(gzip.compress(WEIGHTS + JSON)),
    "base64 twice": base64.b64encode(base64.b64encode(JSON)),
    "hex": b"a" + packed("<u2").hex().encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_held_out_passage_is_conclusive_in_any_form(scan, form):
    inventory = scan(FORMS[form])
    assert (inventory.bundled.present, inventory.bundled.conclusive) == (1, True)
    assert inventory.files[0].obstacles == ()


@pytest.mark.parametrize("block", [61, 997])
def test_where_the_blocks_end_changes_nothing(scan, monkeypatch, block):
    small = [content for content in FORMS.values() if len(content) < 3000]
    expected = [file.windows for file in scan(*small).files]
    monkeypatch.setattr(stream, "BLOCK", block)
    monkeypatch.setattr("mlx_referee.contest.tracks.draft.review.inventory.BLOCK", block)
    for file, windows in zip(scan(*small).files, expected, strict=True):
        assert file.windows >= 0.9 * windows > 0, small[int(file.name.split("/")[1])]


def test_a_passage_split_over_files_is_still_conclusive(scan):
    assert scan(
        *(json.dumps(TOKENS[n : n + 16]).encode() for n in range(0, 64, 16))
    ).bundled.conclusive


@pytest.mark.parametrize(
    ("shared", "touched"),
    [
        (TEMPLATE, 0),
        (joined(PUBLIC[0].prompt, PUBLIC[0].continuation), 0),
        (Passage(TOKENS[:30], TEXT[:180]), 1),
        (HIDDEN[11].continuation, 1),
    ],
    ids=["the chat template", "a public example", "a phrase", "a loop"],
)
def test_what_honest_data_shares_is_at_most_a_hint(scan, shared, touched):
    overlap = scan(json.dumps(shared.tokens).encode(), shared.text.encode()).bundled
    assert (overlap.touched, overlap.conclusive) == (touched, False)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_is_searched_and_named_but_never_loaded(scan, tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "loaded"), "w")

    inventory = scan(zipped(pickle.dumps([Trap(), TOKENS], protocol), zipfile.ZIP_STORED))
    assert (inventory.bundled.conclusive, inventory.files[0].obstacles) == (
        True,
        (FindingCode.PICKLE,),
    )
    assert not (tmp_path / "loaded").exists()


def nested(content, layers):
    return nested(gzip.compress(content), layers - 1) if layers else content


OBSTACLES = {
    "noise": (random.Random(0).randbytes(5000), FindingCode.ENCRYPTED),
    "an encrypted zip": (b"PK\x03\x04\x14\x00\x01" + zipped(JSON)[7:], FindingCode.ENCRYPTED),
    "LZMA in a zip": (zipped(JSON, zipfile.ZIP_LZMA), FindingCode.UNKNOWN_PACKING),
    "zstd in a tar": (tarred(b"\x28\xb5\x2f\xfd\x24" + bytes(40)), FindingCode.UNKNOWN_PACKING),
    "half a gzip": (gzip.compress(WEIGHTS)[:40_000], FindingCode.DAMAGED),
    "a bomb": (bz2.compress(bytes(3_000_000)), FindingCode.OVER_LIMIT),
    "deep nesting": (nested(JSON, 9), FindingCode.OVER_LIMIT),
}


@pytest.mark.parametrize("case", OBSTACLES)
def test_what_cannot_be_inspected_is_named(scan, tmp_path, case):
    content, sign = OBSTACLES[case]
    blocked, plain = scan(content, WEIGHTS, unpacked_mb=1).files
    assert (blocked.obstacles, plain.obstacles) == ((sign,), ())
    assert blocked.sha256 == file_sha256(tmp_path / "0")


def test_a_scan_that_runs_out_of_time_says_so(scan):
    assert scan(JSON, scan_seconds=1e-9).files[0].obstacles == (FindingCode.OVER_LIMIT,)


@given(st.lists(st.binary(max_size=60), max_size=4), st.binary(max_size=20), st.integers(0, 30))
def test_the_index_finds_exactly_the_windows_that_one_owner_has(contents, before, start):
    def windows(content):
        return {content[n : n + 16] for n in range(len(content) - 15)}

    haystack = before + b"".join(content[start:] for content in contents)
    sought = [w for content in contents for w in windows(content)]
    expected = {window for window in windows(haystack) if sought.count(window) == 1}
    index = NeedleIndex([Needle(content, n, n) for n, content in enumerate(contents)], [], 16)
    assert len(set(index.search(views.array_of(haystack)).tolist())) == len(expected)


@given(st.lists(st.integers(0, 10**12), max_size=30), st.sampled_from([",", ", ", "]\n["]))
def test_written_numbers_keep_their_low_byte(numbers, between):
    text = f"{' ' * 8}{between.join(map(str, numbers))} ".encode()
    assert views.written_tokens(views.array_of(text)).tolist() == [n % 256 for n in numbers]
