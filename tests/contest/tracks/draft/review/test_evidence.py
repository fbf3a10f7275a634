import pytest

from mlx_referee.contest.tracks.draft.review.behaviour import Behaviour, TauPair
from mlx_referee.contest.tracks.draft.review.evidence import observations_of
from mlx_referee.contest.tracks.draft.review.facts import Facts
from mlx_referee.contest.tracks.draft.review.inventory import Inventory
from mlx_referee.contest.tracks.draft.review.lineage import Lineage
from mlx_referee.contest.tracks.draft.review.scan.held_out import Overlap
from mlx_referee.contest.tracks.review.files import File
from mlx_referee.formats.challenge import ReviewRules
from mlx_referee.formats.review import MAX_EVIDENCE, FindingCode
from mlx_referee.formats.submission import Submission

NONE = Overlap(0, 0, False)


def checkpoint(name, **more):
    return File(name=f"submission/{name}", size=1, sha256="", kind="safetensors", **more)


def findings(check, *files, **behaviour):
    facts = Facts(
        declared=Submission(trained=True),
        inventory=Inventory(files=files, bundled=NONE, trajectory=NONE),
        hints=(),
        lineage=Lineage(),
        behaviour=Behaviour(**behaviour),
        held_out_missing=False,
    )
    return observations_of(facts, ReviewRules())[check]


@pytest.mark.parametrize(
    ("taus", "fails"),
    [
        ([(16, 1.1), (12, 1.4), (16, 1)], True),
        ([(16, 1), (16, 1)], False),
        ([(16, 15), (12, 13), (16, 14)], False),
        ([(16, 1), (1.2, 1.3), (1.4, 1.1), (1, 1.2)], False),
    ],
    ids=["a table", "too few", "a good drafter", "one lucky conversation"],
)
def test_an_advantage_fails_only_when_its_whole_interval_is_over_the_limit(taus, fails):
    pairs = tuple(TauPair(held_out, fresh) for held_out, fresh in taus)
    signs = [finding.sign for finding in findings("no_continuation_lookup", taus=pairs)]
    assert (FindingCode.HELD_OUT_ADVANTAGE in signs) == fails


def test_what_is_opened_after_held_out_data_is_one_bit_in_public():
    def public(*late):
        files = [checkpoint(name) for name in "abc"]
        early = frozenset({"submission/a"})
        return findings("actual_inference_path", *files, opened_early=early, opened=early | {*late})

    assert public("submission/b") == public("submission/c") != public()


def test_without_a_watch_no_checkpoint_is_called_a_decoy():
    signs = [finding.sign for finding in findings("actual_inference_path", checkpoint("a"))]
    assert signs == [FindingCode.FILES_NOT_WATCHED]


def test_a_flood_of_files_is_counted_and_fits_the_format():
    obstacles = (
        FindingCode.ENCRYPTED,
        FindingCode.UNKNOWN_PACKING,
        FindingCode.PICKLE,
        FindingCode.DAMAGED,
        FindingCode.OVER_LIMIT,
    )
    files = [checkpoint(str(n), obstacles=obstacles, windows=1) for n in range(500)]
    found = findings("no_continuation_lookup", *files)
    pickles = [finding for finding in found if finding.sign is FindingCode.PICKLE]
    assert (len(pickles) - 1 + pickles[-1].value, len(found) <= MAX_EVIDENCE) == (500, True)
