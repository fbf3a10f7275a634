from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.formats.text import neutralise, read_texts

PIECES = [
    "::",
    ":",
    "##[",
    "#",
    "[",
    "\n",
    "\r",
    " ",
    "\xa0",
    "\x1b[2J",
    "\u202e",
    "\u2028",
    "error",
]


@given(st.lists(st.sampled_from(PIECES), max_size=80).map("".join))
def test_neutralised_text_is_bounded_and_holds_no_command_or_escape(text):
    safe = neutralise(text, limit=60)
    assert len(safe) <= 60
    assert not any(line.strip().startswith("::") for line in safe.splitlines())
    assert not any(piece in safe for piece in ("##[", "\x1b", "\r", "\u202e", "\u2028"))


def test_ordinary_text_stays_as_it_is():
    text = 'File "runtime.py", line 3\n  mlx::core::Error: naïve [x] 5 → 6'
    assert neutralise(text) == text


def test_a_text_gives_the_same_prompt_however_it_was_saved(tmp_path):
    (tmp_path / "a.txt").write_text("Café one\n\ntwo")
    (tmp_path / "b.TXT").write_bytes("\r\nCafe\u0301 one  \r\n\r\ntwo\r\n".encode("utf-16"))
    (tmp_path / "._b.txt").write_bytes(b"\0\5")
    assert read_texts([tmp_path]) == dict.fromkeys("ab", "Café one\n\ntwo")
