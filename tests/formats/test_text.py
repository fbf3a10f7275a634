import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.errors import UsageError
from mlx_referee.formats.input_warnings import InputWarning, shown_on
from mlx_referee.formats.text import neutralise, read_text, read_texts
from mlx_referee.progress import Progress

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
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / ".ipynb_checkpoints/a-checkpoint.txt").write_text("An older draft")
    assert read_texts([tmp_path]) == dict.fromkeys("ab", "Café one\n\ntwo")


def test_an_empty_text_is_warned_of(tmp_path):
    (tmp_path / "cut.txt").write_text("\n")
    with pytest.warns(InputWarning, match="cut.txt: is empty"):
        read_texts([tmp_path])


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None):
        (tmp_path / "file.txt").write_bytes(content)
        return read_text(tmp_path / "file.txt", 1000, encoding)

    return read


@pytest.mark.parametrize("named", [None, "cp1251"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_decides_the_encoding(read, codec, named):
    assert read("\ufeffAt 5 °C,\r\n“Ω” 🙂".encode(codec), named) == "At 5 °C,\n“Ω” 🙂"


def test_a_file_with_no_mark_is_utf_8(read):
    assert read("At 5 °C,\r“Ω” 🙂".encode()) == "At 5 °C,\n“Ω” 🙂"


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_damaged_byte_is_refused_by_its_line(read, mark):
    content = mark + "5 °C\r“λ”\r\n".encode() + b"\xce and\nmore"
    with pytest.raises(UsageError, match=r"line 3: is not utf-8 text.* --encoding"):
        read(content)


@pytest.mark.parametrize(
    ("codec", "text", "line"),
    [
        ("cp1251", "Bridge\nМост", 2),
        ("cp1252", "One\nfor\n5 €", 3),
        ("shift_jis", "Bridge\n橋", 2),
        ("utf-16-le", "One\ntwo", 1),
        ("utf-32-be", "One\ntwo", 1),
    ],
)
def test_another_encoding_is_never_guessed_and_is_read_once_it_is_named(read, codec, text, line):
    with pytest.raises(UsageError, match=f"line {line}: .* --encoding"):
        read(text.encode(codec))
    assert read(text.encode(codec), codec) == text


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"one\ntwo \xce", "utf-8", "line 2: is not utf-8 text"),
        ("one\ntwo".encode("utf-16")[:-1], None, "line 2: is not utf-16-le text"),
        (b"one\n\x98", "cp1251", "line 2: is not cp1251 text"),
        (b"one\ntwo\0", None, "line 2: has a NUL byte"),
        (b"one", "klingon", "--encoding klingon: is not a known encoding"),
        (b"one", "hex", "--encoding hex: is not a known encoding"),
        (b"one\n\xcf\xf0", "idna", "--encoding idna: is not a known encoding"),
        (b"one\ntwo +2AA-", "utf-7", "line 2: is not utf-7 text"),
        (b"one\ntwo \\ud800", "unicode_escape", "line 2: is not unicode_escape text"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", None, "git lfs pull"),
    ],
)
def test_what_cannot_be_decoded_is_refused_with_its_cause(read, content, encoding, message):
    with pytest.raises(UsageError, match=message):
        read(content, encoding)


def test_a_file_that_is_read_twice_is_warned_of_once(tmp_path):
    (tmp_path / "empty.txt").touch()
    shown = []
    progress = Progress()
    progress.warn = shown.append
    with shown_on(progress):
        read_texts([tmp_path])
        read_texts([tmp_path])
    assert len(shown) == 1
