import io
import stat
import struct
import zipfile

import pytest

from mlx_referee.publish.archives import (
    MAX_ARCHIVE_BYTES,
    MAX_ENTRIES,
    MAX_FILE_BYTES,
    ArchiveError,
    read_archive,
)


def archive_of(files, compression=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as zipped:
        for name, data in files.items():
            zipped.writestr(name, data)
    return content.getvalue()


def refusal(archive, **options):
    with pytest.raises(ArchiveError) as raised:
        read_archive(archive, **options)
    return str(raised.value)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_sound_archive_gives_each_file_by_its_name(compression):
    files = {"a.json": b"{}", "empty": b"", "logs/build..txt": b"built"}
    assert read_archive(archive_of(files, compression)) == files


@pytest.mark.parametrize("compression", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_compression_that_cannot_be_bounded_is_refused(compression):
    assert "cannot be bounded" in refusal(archive_of({"a": b"x"}, compression))


def test_an_archive_that_is_too_large_is_refused_unopened():
    assert "is over 16,777,216 bytes" in refusal(bytes(MAX_ARCHIVE_BYTES + 1))


@pytest.mark.parametrize(
    ("count", "size"),
    [(MAX_ENTRIES + 1, 0), (1, MAX_FILE_BYTES + 1), (5, MAX_FILE_BYTES)],
    ids=["too many files", "one large file", "too much in all"],
)
def test_an_archive_that_unpacks_to_too_much_is_refused(count, size):
    files = dict.fromkeys([str(number) for number in range(count)], bytes(size))
    assert "unpacks to more" in refusal(archive_of(files))


@pytest.mark.parametrize("name", ["../a", "b/../../a", "/a", "..\\a"])
def test_a_name_that_leads_out_is_refused_with_no_allow_list(name):
    assert refusal(archive_of({name: b"x"})) == (
        "The archive holds a name that leads out of its folder."
    )


def test_a_name_off_the_allow_list_is_refused_and_not_quoted():
    archive = archive_of({"a": b"x", "hidden-answer": b"x"})
    assert refusal(archive, is_allowed=lambda name: name == "a") == (
        "The archive holds a name that is not on the allow-list."
    )


def test_a_name_that_is_there_twice_is_refused():
    archive = archive_of({"first": b"x", "other": b"y"}).replace(b"other", b"first")
    assert "a name twice" in refusal(archive)


def test_a_link_is_refused():
    link = zipfile.ZipInfo("a")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert "not an ordinary file" in refusal(archive_of({link: b"elsewhere"}))


@pytest.mark.parametrize("claimed", [0, 10])
def test_a_file_that_is_larger_than_it_claims_is_refused(claimed):
    archive = bytearray(archive_of({"a": bytes(100_000)}))
    directory = archive.rindex(b"PK\x01\x02")
    struct.pack_into("<I", archive, directory + 24, claimed)
    assert "not a sound zip file" in refusal(bytes(archive))


def test_a_file_that_claims_to_start_beyond_any_address_is_refused():
    entry = zipfile.ZipInfo("a")
    entry.extra = struct.pack("<HHQ", 0x7777, 8, 2**64 - 1)
    archive = bytearray(archive_of({entry: b"x"}))
    directory = archive.rindex(b"PK\x01\x02")
    struct.pack_into("<I", archive, directory + 42, 0xFFFFFFFF)  # its offset is in a zip64 field
    struct.pack_into("<H", archive, directory + 47, 1)  # and the extra field becomes that one
    assert "not a sound zip file" in refusal(bytes(archive))
