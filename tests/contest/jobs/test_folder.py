import pytest
from msgspec.structs import replace

from mlx_referee.contest.decide import failure_of
from mlx_referee.contest.jobs.folder import LeakError, RunFolder
from mlx_referee.contest.validation.validate import validate
from mlx_referee.errors import Code
from mlx_referee.formats.documents import read_document, write_document
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.private import Bundle
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.records import TransformRecord
from mlx_referee.storage.bundled import EXAMPLES
from support.records import HASH, run_with


@pytest.fixture
def folder(tmp_path):
    (folder := RunFolder(tmp_path)).reset()
    questions = read_document(QuestionSet, EXAMPLES / "dense/public/questions.json")
    answers = ("Apple silicon", "Sodium chloride")
    cases = (replace(questions.cases[0], accepted_responses=answers),)
    golden = read_golden(EXAMPLES / "dense/public/golden.json")
    bundle = Bundle(golden=golden, texts=(), questions=replace(questions, cases=cases))
    write_document(folder.private / f"{HASH}.json", bundle)
    folder.checkpoint(replace(run_with([(1, 1)] * 2)[1].setup, runner="Apple silicon", hidden=True))
    return folder


def test_an_answer_that_equals_the_runners_label_is_no_leak(folder):
    findings = validate(folder.public, private=str(folder.private)).findings
    assert {finding.outcome for finding in findings if finding.rule == "no leak"} == {"passed"}


def test_a_record_is_scanned_before_it_reaches_the_public_folder(folder):
    leak = TransformRecord(failure=failure_of(Code.CRASHED, "transform", "sodium chloride"))
    with pytest.raises(LeakError):
        folder.checkpoint(leak)
    assert not any("sodium" in path.read_text() for path in folder.public.iterdir())


def test_a_sides_paths_have_one_shape_and_are_new_in_every_run(tmp_path):
    folder, names = RunFolder(tmp_path), []
    for _ in range(2):
        folder.reset()
        engines = folder.engine("baseline"), folder.engine("candidate"), folder.rival
        names += [(engine.code.name, engine.weights.name) for engine in engines]
    assert len(set(names)) == 6
    assert {(len(code), weights.removeprefix(code)) for code, weights in names} == {
        (16, "-weights")
    }
