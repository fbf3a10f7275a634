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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_is_read_with_no_warning(read, codec, mark):
    assert read(f"{mark}At 5 °C,\r\n“Ω” 🙂".encode(codec)) == "At 5 °C,\n“Ω” 🙂"


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_damaged_byte_is_named_by_its_line_and_spoils_nothing_else(read, mark):
    content = mark + "5 °C\r“λ”\r\n9 °C, ".encode() + b"\xce and \x81"
    with pytest.warns(InputWarning, match="line 3: .* Windows-1252.* --encoding"):
        assert read(content) == "5 °C\n“λ”\n9 °C, Î and \ufffd"


def test_windows_1252_is_read_with_a_warning_and_a_named_encoding_with_none(read, recwarn):
    assert read("Мост\nодин".encode("cp1251"), "cp1251") == "Мост\nодин"
    assert read("Мост".encode("utf-8-sig"), "cp1251") == "Мост"
    assert not recwarn
    with pytest.warns(InputWarning, match="lines 1, 3: "):
        assert read("“Café”\nfor\n5 €".encode("cp1252")) == "“Café”\nfor\n5 €"


def test_a_named_encoding_that_would_garble_sound_utf_8_is_warned_of(read):
    with pytest.warns(InputWarning, match="is sound UTF-8"):
        read("Мост".encode(), "cp1251")


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"one\ntwo \xce", "utf-8", "line 2: is not utf-8 text"),
        ("one\ntwo".encode("utf-16")[:-1], None, "line 2: is not utf-16 text"),
        (b"one\ntwo\0", None, "line 2: has a NUL byte"),
        (b"one", "klingon", "--encoding klingon: is not a known encoding"),
        (b"one", "hex", "--encoding hex: is not a known encoding"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", None, "git lfs pull"),
    ],
)
def test_what_cannot_be_decoded_is_refused_with_its_cause(read, content, encoding, message):
    with pytest.raises(UsageError, match=message):
        read(content, encoding)


def test_a_file_that_is_read_twice_is_warned_of_once(read):
    shown, progress = [], Progress()
    progress.warn = shown.append
    with shown_on(progress):
        read(b"caf\xe9")
        read(b"caf\xe9")
    assert len(shown) == 1
