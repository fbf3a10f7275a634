import json
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.errors import UsageError
from mlx_referee.formats import versions
from mlx_referee.formats.challenge import Challenge, read_challenge
from mlx_referee.formats.documents import document_digest, encode, to_document, write_document
from mlx_referee.formats.engine_file import EngineFile
from mlx_referee.formats.golden import Golden, read_golden
from mlx_referee.formats.records import SetupRecord
from mlx_referee.formats.schemas import DOCUMENTS
from mlx_referee.formats.submission import Submission
from support.records import CHALLENGE

SAMPLES = Path(__file__).parent / "samples"
REQUIRED = {
    Challenge: {"name": "least", "model": {"path": "model"}},
    Submission: {},
    EngineFile: {"api": "openai"},
}


@pytest.mark.parametrize("kind", [kind for kind in DOCUMENTS if kind.TYPED])
def test_each_versions_defaults_are_frozen(kind):
    """samples/N/defaults holds what the least file of that version meant when it was released."""
    for version in range(1, versions.latest(kind.SCHEMA) + 1):
        frozen = json.loads((SAMPLES / f"{version}/defaults/{kind.SCHEMA}.json").read_text())
        least = to_document(kind, {"schema_version": version, **REQUIRED[kind]}, "least")
        assert json.loads(encode(least)) == frozen["content"]
        assert document_digest(least) == frozen["digest"]


def test_two_versions_with_the_same_text_have_different_digests():
    old, new = (
        to_document(Challenge, {"schema_version": n, **REQUIRED[Challenge]}, "") for n in (1, 2)
    )
    assert (old.fidelity.rule, new.fidelity.rule) == ("tolerance", "budget")
    assert document_digest(old) != document_digest(new)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scoring_version": 1}, "scoring_version: needs schema_version = 2."),
        ({"schema_version": 2}, "scoring_version: is missing."),
        ({"schema_version": 99}, "is newer than this referee"),
        ({"challenge": {"schema_version": 99}}, "is newer than this referee"),
        ({"schema_version": 0}, "schema_version: must be 1 or 2"),
    ],
)
def test_a_file_holds_the_keys_of_its_own_version_and_no_others(change, message):
    stored = json.loads((SAMPLES / "1/quick/setup.json").read_text())
    with pytest.raises(UsageError, match=message):
        to_document(SetupRecord, stored | change, "setup.json")


def test_a_value_that_its_version_cannot_hold_is_never_dropped(monkeypatch):
    monkeypatch.setitem(versions.HISTORY, "challenge", [(versions.Added("track", "speed"),)])
    assert "track" not in msgspec.json.decode(encode(replace(CHALLENGE, schema_version=1)))
    with pytest.raises(versions.VersionError):
        encode(replace(CHALLENGE, schema_version=1, track="draft"))


def test_a_document_over_its_size_limit_leaves_the_old_file(tmp_path, monkeypatch):
    golden = read_golden(SAMPLES / "1/golden.json")
    write_document(tmp_path / "golden.json", golden)
    monkeypatch.setattr(Golden, "MAX_BYTES", len(encode(golden)))
    longer = replace(golden, cases=(*golden.cases, replace(golden.cases[0], name="more")))
    with pytest.raises(UsageError, match="the limit is"):
        write_document(tmp_path / "golden.json", longer)
    assert read_golden(tmp_path / "golden.json") == golden


def test_a_changed_setting_never_makes_the_challenge_unreadable(tmp_path):
    typed = 'schema_version = 1\nname = "a"\n[Model]\npath = "m"\n[Official]\nSessions = 4\n'
    (tmp_path / "challenge.toml").write_text(typed)
    update_settings(tmp_path, official={"sessions": 6})
    with pytest.raises(UsageError, match="must be at least 2"):
        update_settings(tmp_path, official={"sessions": 1})
    assert read_challenge(tmp_path).official.sessions == 6
