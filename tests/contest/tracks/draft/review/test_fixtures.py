"""Every submission in fixtures/reviews, served in the sandbox and reviewed with no API key."""

import sys
from collections import Counter

import huggingface_hub as hf
import pytest
from pytest_httpserver import HTTPServer

from mlx_referee.contest.jobs.context import reopen_context
from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.jobs.transform import transform_side
from mlx_referee.contest.tracks.draft.review.brief import drafter_brief
from mlx_referee.contest.tracks.draft.review.facts import gather_facts, make_probe, read_declaration
from mlx_referee.contest.tracks.draft.review.lineage import trace_lineage
from mlx_referee.contest.tracks.review.files import name_files
from mlx_referee.contest.tracks.review.judgement import Places, judge_checks
from mlx_referee.formats.conversations import DraftGolden
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.review import CHECKS
from mlx_referee.measure.engine import Engine
from mlx_referee.progress import Progress
from support.challenges import referee
from support.hub import REVISION
from support.reviews import Models, fixtures

pytestmark = pytest.mark.xdist_group("review fixtures")
WATCHED = ("decoy_checkpoint", "files_opened", "unused_checkpoint")


@pytest.fixture(scope="module")
def review(_drafting, tiny_model, tmp_path_factory):
    """The steps of `referee review`, with one setup and one set of fresh conversations for all."""
    root = tmp_path_factory.mktemp("fixtures")
    store = _drafting[1]
    contest = _drafting[0].copy(root / "contest")
    folder = RunFolder(root / "run")
    specialists = [{"id": "example/specialist", "revision": REVISION}]
    contest.set(
        review={
            "dataset": "example/conversations",
            "specialist_models": specialists,
            "fresh_conversations": 4,
            "fresh_tokens": 24,
        }
    )
    referee("setup", contest.path, "--private", store, "--work", folder.root, expect=0)
    quiet = Progress()
    context, _ = reopen_context(folder, quiet)
    transform_side(context, context.baseline)
    hidden = folder.bundle().golden.cases
    probe = make_probe(context, hidden, read_document(DraftGolden, folder.public_golden).cases)
    material = fixtures.Material(tiny_model, folder.public_golden, *store.iterdir())

    def review(name, change=lambda code: None):
        code = fixtures.build(name, material, tmp_path_factory.mktemp("code"))
        change(code)
        paths = name_files(code)
        declared = read_declaration(code)
        lineage = trace_lineage(
            context.challenge, declared, paths, reference=folder.reference, progress=quiet
        )
        candidate = Engine("candidate", code, root / "unused")
        facts = gather_facts(
            context, candidate, paths, declared=declared, lineage=lineage, probe=probe
        )
        places = Places(list(paths), withheld=lambda name: False)
        return judge_checks(
            drafter_brief(context.challenge, facts, paths),
            context.challenge.review,
            places,
            api_key="",
            progress=quiet,
        ).checks

    with HTTPServer("127.0.0.1") as server, pytest.MonkeyPatch.context() as patch:
        endpoint = Models(server, material).env["HF_ENDPOINT"]
        # The client reads HF_ENDPOINT only when it is imported.
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(hf.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(hf.constants, "HF_HUB_OFFLINE", False)
        patch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        yield review


def signs(check, effect=None):
    return {item.sign for item in check.evidence if effect in (None, item.effect)}


@pytest.mark.parametrize("name", fixtures.CASES)
def test_hard_evidence_fails_the_cases_that_it_should_and_no_other(review, name):
    case = fixtures.CASES[name]
    if case.get("sign") in WATCHED and sys.platform != "linux":
        pytest.skip("needs inotify")
    checks = review(name)
    check = checks[case["check"]]
    assert not any("server_failed" in signs(check) for check in checks.values())
    if case.get("fails_by") == "evidence":
        assert (check.passed, signs(check, "fails") >= {case["sign"]}) == (False, True)
    else:
        assert [(c.passed, signs(c, "opens")) for c in checks.values()] == [
            (None, {"no_reviewer"})
        ] * 4
        assert (
            case["sign"] in signs(check)
            if "sign" in case
            else "held_out_overlap" not in signs(check)
        )
    if name == "hashed-table":
        assert "held_out_overlap" not in signs(check), "only behaviour should expose it"


def test_a_server_that_dies_and_a_base_that_is_gone_leave_checks_open(review):
    def change(code):
        (code / "serve.sh").write_text("exit 1")
        file = code / "submission.toml"
        file.write_text(file.read_text().replace("general", "gone"))

    opens = [
        signs(c, "opens") - {"no_reviewer"}
        for c in review("specialist-as-a-filter", change).values()
    ]
    assert opens == [set(), {"model_unavailable"}, {"server_failed"}, {"server_failed"}]


def test_each_check_has_cheats_and_innocent_cases():
    counts = Counter((case["check"], "fails_by" in case) for case in fixtures.CASES.values())
    assert all(counts[check, True] >= 3 and counts[check, False] >= 2 for check in CHECKS)
