"""Each kind of change, on a made-up format whose first and latest classes are both at hand."""

import json
from copy import deepcopy

import jsonschema
import pytest
from msgspec.structs import replace

from mlx_referee.errors import DocumentError
from mlx_referee.formats import faults, schemas, versions
from mlx_referee.formats.documents import document_digest, encode, to_document
from mlx_referee.formats.types import Document, Part
from mlx_referee.formats.versions import Added, NewDefault, Removed, Renamed, VersionError


class FirstLap(Part, frozen=True, kw_only=True):
    time: float = 1.0
    wind: int = 0


class FirstRace(Document, frozen=True, kw_only=True):
    SCHEMA = "race"

    limit: int = 10
    judge: str = "anyone"
    laps: tuple[FirstLap, ...] = ()


class Clock(Part, frozen=True, kw_only=True):
    seconds: float = 1.0
    unit: str = "s"


class Lap(Part, frozen=True, kw_only=True):
    clock: Clock = Clock()
    wind: int | None = None
    lane: int = 4


class Rules(Part, frozen=True, kw_only=True):
    most: int = 30
    strict: bool = True


class Race(Document, frozen=True, kw_only=True):
    SCHEMA = "race"

    rules: Rules = Rules()
    judge: str | None = None
    flag: str | None = None
    rounds: tuple[Lap, ...] = ()


HISTORY = [
    (
        Added("laps.*.lane", 1),
        Added("flag", "red"),
        NewDefault("limit", 10),
        Renamed("limit", "cap"),
    ),
    (
        Renamed("laps.*.time", "laps.*.clock.seconds"),
        Added("laps.*.clock.unit", "ms"),
        NewDefault("laps.*.wind", 0),
        Removed("laps.*.wind"),
        NewDefault("flag", "red"),
        Removed("flag"),
    ),
    (
        Renamed("laps", "rounds"),
        Renamed("cap", "rules.most"),
        Added("rules.strict", False),
        NewDefault("judge", "anyone"),
        Removed("judge"),
    ),
]
NEW_LAP = {"clock": {"seconds": 2.5, "unit": "min"}, "lane": 2}
STORED = {
    1: {"limit": 7, "judge": "Ada", "laps": [{"time": 2.5, "wind": 3}]},
    2: {"cap": 7, "judge": "Ada", "flag": "blue", "laps": [{"time": 2.5, "wind": 3, "lane": 2}]},
    3: {"cap": 7, "judge": "Ada", "laps": [NEW_LAP]},
    4: {"rules": {"most": 7, "strict": True}, "rounds": [NEW_LAP]},
}


@pytest.fixture(params=[True, False], ids=["typed", "written"])
def typed(request):
    return request.param


@pytest.fixture
def release(monkeypatch, tmp_path):
    """Return a function that makes a class and its history those of the format."""

    def forget_schemas():
        faults.load_schema.cache_clear()
        faults._validator.cache_clear()

    def publish(kind, history, typed):
        monkeypatch.setattr(kind, "TYPED", typed)
        monkeypatch.setitem(versions.HISTORY, "race", history)
        monkeypatch.setattr(schemas, "DOCUMENTS", (kind,))
        monkeypatch.setattr(faults, "SCHEMAS", tmp_path)
        (tmp_path / "race.schema.json").write_text(json.dumps(schemas.schema_of(kind)))
        forget_schemas()

    yield publish
    forget_schemas()


def read(kind, version, content):
    return to_document(kind, {"schema_version": version, **deepcopy(content)}, "race.json")


@pytest.mark.parametrize("version", STORED)
def test_each_version_fits_the_schema_and_is_written_back_as_it_was(release, typed, version):
    release(Race, HISTORY, typed)
    stored = {"schema_version": version, **STORED[version]}
    jsonschema.validate(stored, faults.load_schema("race"))
    assert json.loads(encode(read(Race, version, STORED[version]))) == stored


def test_the_first_version_opens_with_every_value_under_todays_name(release, typed):
    release(Race, HISTORY, typed)
    assert read(Race, 1, STORED[1]) == Race(
        schema_version=1,
        rules=Rules(most=7, strict=False),
        judge="Ada",
        flag="red",
        rounds=(Lap(clock=Clock(seconds=2.5, unit="ms"), wind=3, lane=1),),
    )


@pytest.mark.parametrize(
    ("typed", "content"),
    [
        (False, STORED[1]),
        (True, STORED[1]),
        (True, {}),
        (True, {"limit": 10, "judge": "anyone"}),
        (True, {"limit": 30}),
        (True, {"laps": [{}, {"time": 4}]}),
    ],
)
def test_a_file_keeps_the_digest_and_the_content_that_its_release_gave_it(release, typed, content):
    release(FirstRace, [], typed)
    first = read(FirstRace, 1, content)
    digest = document_digest(first)
    written = json.loads(encode(first))

    release(Race, HISTORY, typed)
    latest = read(Race, 1, content)
    assert document_digest(latest) == digest
    assert json.loads(encode(latest)) == written


@pytest.mark.parametrize(
    ("version", "keys", "message"),
    [
        (1, {"cap": 7}, "cap: needs schema_version = 2."),
        (1, {"rounds": []}, "rounds: needs schema_version = 4."),
        (3, {"rules": {"most": 7}}, "rules.most: needs schema_version = 4."),
        (2, {"limit": 7}, "limit: is cap from schema_version = 2 on. Rename it."),
        (4, {"limit": 7}, "limit: is rules.most from schema_version = 2 on. Rename it."),
        (4, {"judge": "Ada"}, "judge: is gone from schema_version = 4 on. Remove it."),
        (4, {"rounds": [NEW_LAP | {"wind": 3}]}, "rounds.*.wind: is gone from schema_version = 3"),
        (4, {"rounds": [NEW_LAP | {"time": 3}]}, "rounds.*.time: is rounds.*.clock.seconds from"),
        (1, {"limit": "7"}, "limit: must be a whole number"),
    ],
)
def test_a_key_of_another_version_is_refused_by_name(release, typed, version, keys, message):
    release(Race, HISTORY, typed)
    with pytest.raises(DocumentError) as raised:
        read(Race, version, STORED[version] | keys)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("version", "key"), [(version, key) for version in STORED for key in STORED[version]]
)
def test_a_written_file_may_not_leave_out_a_key_of_its_version(release, version, key):
    release(Race, HISTORY, typed=False)
    content = {name: value for name, value in STORED[version].items() if name != key}
    with pytest.raises(DocumentError, match="is missing"):
        read(Race, version, content)


def test_a_key_that_was_added_under_an_old_name_is_required_under_the_new_one(release):
    release(Race, HISTORY, typed=False)
    with pytest.raises(DocumentError, match=r"rounds\.\*\.lane: is missing"):
        read(Race, 4, STORED[4] | {"rounds": [{"clock": NEW_LAP["clock"]}]})


def test_a_value_for_a_removed_key_is_never_dropped(release, typed):
    release(Race, HISTORY, typed)
    with pytest.raises(VersionError, match="judge"):
        encode(replace(read(Race, 4, STORED[4]), judge="Ada"))


def test_an_old_name_cannot_be_given_to_another_key(release):
    with pytest.raises(ValueError, match="no other key may have that name"):
        release(Race, [(Renamed("judge", "rounds"),)], typed=False)
