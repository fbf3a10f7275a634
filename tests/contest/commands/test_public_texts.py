import json

import pytest

from mlx_referee.contest.commands.public_texts import (
    keep_texts,
    refuse_overlap,
    without_published,
    without_shared,
)
from mlx_referee.errors import UsageError
from mlx_referee.formats.conversations import read_conversations
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.input_warnings import InputWarning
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


def book(name):
    story = " ".join(f"{name}{n}" for n in range(60))
    terms = " ".join(f"term{n}" for n in range(25))
    return story, f"Licence: {terms} for {name} {terms.upper()}.\n\n{story}\n\n{terms}."


def test_a_licence_that_a_public_book_has_too_is_shown_and_left_out():
    story, text = book("hidden")
    with pytest.warns(InputWarning, match='78 words .* here, from "Licence: term0 term1 '):
        assert without_published({"b": text}, [book("public")[1]], "here") == {"b": story}
    with pytest.raises(UsageError, match="overlaps here"):
        without_published({"b": f"A new title. {text}"}, [text], "here")


def test_a_licence_that_two_given_books_share_is_left_out_of_both():
    (one, first), (two, second) = book("one"), book("two")
    with pytest.warns(InputWarning, match='from "Licence: term0'):
        assert without_shared({"a": first, "b": second}) == {"a": one, "b": two}


def test_an_excerpt_of_a_hidden_book_is_kept_once_and_never_quoted():
    story, text = book("one")
    with pytest.warns(InputWarning) as warnings:
        kept = without_shared({"book": text, "excerpt": story})
    assert ("one7" in kept["book"], kept["excerpt"]) == (False, story)
    assert "one0" not in str(warnings[0].message)
