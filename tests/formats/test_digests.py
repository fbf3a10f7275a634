import msgspec

from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.documents import document_digest
from support.records import CHALLENGE


class Later(Challenge, frozen=True, kw_only=True):
    added: int = 1


def test_a_key_that_a_later_release_adds_changes_no_digest_until_it_is_set():
    fields = msgspec.structs.asdict(CHALLENGE)
    assert document_digest(Later(**fields)) == document_digest(CHALLENGE)
    assert document_digest(Later(**fields, added=2)) != document_digest(CHALLENGE)
