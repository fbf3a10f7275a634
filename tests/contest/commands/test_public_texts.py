import json

import pytest

from mlx_referee.contest.commands.public_texts import keep_texts, refuse_overlap
from mlx_referee.errors import UsageError
from mlx_referee.formats.conversations import read_conversations
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.text import read_texts
from support import hidden
from support.challenges import referee


def test_a_goldens_texts_are_kept_and_are_never_taken_as_hidden(challenge, tmp_path):
    public, stock = challenge.path / "public", read_texts([challenge.path / "public/texts"])
    (own := tmp_path / "own.txt").write_text(
        " ".join("abcdefghijklmnopq"[n * n % 17] + " " + "stuvwxyz"[n % 7] for n in range(400))
    )
    referee("golden", challenge.path, "--texts", own, expect=0)
    assert read_texts([public / "texts"]) == read_texts([own])
    assert read_texts([public / "texts.before"]) == stock
    first = read_golden(public / "golden.json")
    referee("golden", challenge.path, expect=0)
    assert read_golden(public / "golden.json") == first

    def refusal(texts):
        flags = ["--private", tmp_path / "store", "--texts", texts]
        return referee("private", challenge.path, *flags, expect=2).stderr

    assert "overlaps public/texts." in refusal(own)
    assert "overlaps public/texts.before" in refusal(public / "texts.before")
    (public / "texts/own.txt").unlink()  # as the first release left a challenge
    assert "overlaps public/golden.json" in refusal(own)


def test_kept_texts_read_back_in_their_order_and_no_earlier_ones_are_lost(tmp_path):
    for texts in ({"a": "1", "b": "2"}, {"z": "3", "a": "4"}, {"A": "5", "a": "6"}):
        keep_texts(texts, tmp_path / "texts")
        assert list(read_texts([tmp_path / "texts"]).items()) == list(texts.items())
    assert read_texts([tmp_path / "texts.before-2"]) == {"z": "3", "a": "4"}
    conversations = {"z": json.dumps([{"role": "user", "content": "Hello"}])}
    keep_texts(conversations, tmp_path / "conversations.jsonl")
    assert read_conversations([tmp_path / "conversations.jsonl"]) == conversations


def test_an_overlap_is_found_in_any_case_and_in_a_script_without_spaces():
    words, unspaced = hidden.sentence(0, 30), "".join(map(chr, range(0x4E00, 0x4E40)))
    for public, copy in ((words, words.upper().replace(" ", ", ")), (unspaced, unspaced[5:])):
        with pytest.raises(UsageError, match="overlaps"):
            refuse_overlap({"copy": copy}, [public], "here")
    refuse_overlap({"quotation": " ".join(words.split()[:19]) + " and so on"}, [words], "here")
