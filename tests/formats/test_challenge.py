import pytest

from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge, read_challenge
from mlx_referee.storage.bundled import EXAMPLES

CLEAN = (EXAMPLES / "dense/challenge.toml").read_text()


def read(folder, content):
    (folder / "challenge.toml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return read_challenge(folder)


def test_the_example_spells_out_exactly_the_defaults(tmp_path):
    example = read(tmp_path, CLEAN)
    assert example == Challenge(name="dense", model=example.model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_it_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    saved = f"# Café rules\n\n{CLEAN}".replace("\n", newline).encode(encoding)
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be"])
def test_another_encoding_is_refused_with_a_remedy_that_needs_no_flag(tmp_path, encoding):
    with pytest.raises(UsageError, match=r"toml: line 2: .* save the file as UTF-8\.$"):
        read(tmp_path, f"\n# Café rules\n{CLEAN}".encode(encoding))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sessions = 8", "sesions = 8", 'official.sesions: unknown key. Did you mean "sessions"?'),
        ("[limits]", "[limit]", 'limit: unknown key. Did you mean "limits"?'),
        (
            "threads = 0",
            "memory_gb = 4",
            "worker.memory_gb: unknown key. It belongs under [limits]",
        ),
        ("sessions = 8", "sessions = 1", "official.sessions: must be at least 2, but is 1."),
        ("sessions = 8", 'sessions = "8"', "official.sessions: must be a whole number, without"),
        ("sessions = 8", "sessions = true", "official.sessions: must be a whole number"),
        ("memory_gb = 3", "memory_gb = nan", "limits.memory_gb: is a number that is not finite"),
        ('name = "dense"', "name = 2026-01-01", "name: is a date or a time"),
        ('name = "dense"', "", "name: is missing. Add it."),
        ('device = "auto"', 'device = "tpu"', 'worker.device: must be "auto" or "cpu" or "gpu"'),
        ('revision = "12fd', 'revision = "main" # ', "model.revision: must be a full commit hash"),
        ('revision = "12fd', "# ", "model.revision: is missing."),
        ("[worker]", 'path = "here"\n[worker]', "Give exactly one of id and path."),
        ("packages = []", 'packages = ["--pre"]', "worker.packages[0]: must be a package with its"),
        ("decode_weight = 0.75", "decode_weight = 0.5", "must add up to 1, not 0.75."),
        ("schema_version = 3", "schema_version = 99", "is newer than this referee. Upgrade it."),
        ("schema_version = 3", "schema_version = 1", "fidelity.budget: needs schema_version = 2."),
        ("schema_version = 3", "", "schema_version: is missing."),
        ('name = "dense"', "name = dense", "is not valid TOML: Invalid value (at line 2"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, old, new, message):
    with pytest.raises(UsageError) as raised:
        read(tmp_path, CLEAN.replace(old, new, 1))
    assert str(raised.value).startswith(f"{tmp_path / 'challenge.toml'}: ")
    assert message in str(raised.value)


def test_every_mistake_is_reported_at_once(tmp_path):
    with pytest.raises(UsageError) as raised:
        read(tmp_path, CLEAN.replace("sessions =", "session ="))
    assert len(str(raised.value).splitlines()) == 3


def test_an_oversized_file_is_refused(tmp_path):
    with pytest.raises(UsageError, match="over the limit of 1,048,576 bytes"):
        read(tmp_path, CLEAN + "#" * 2**20)


def test_letter_case_and_no_break_spaces_make_no_difference(tmp_path):
    typed = (
        CLEAN.replace("[limits]", "[Limits]")
        .replace('track = "speed"', 'Track =\xa0"SPEED"')
        .replace("12fd25f", "12FD25F")
    )
    assert read(tmp_path, typed.replace("schema_version = 1", "schema_version = 1.0")) == read(
        tmp_path, CLEAN
    )
