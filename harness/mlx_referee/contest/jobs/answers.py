"""The answers job: the candidate's continuations become texts, which stay private."""

from msgspec.structs import replace

from mlx_referee.contest.jobs.context import reopen_context
from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.formats.private import Answers
from mlx_referee.formats.records import AnswersRecord
from mlx_referee.measure.tokenizer import open_tokenizer
from mlx_referee.progress import Progress


def run(options: RunOptions, folder: RunFolder, progress: Progress) -> None:
    answers = folder.answers()
    if answers:
        progress.stage("Spelling out the short answers")
        context, _ = reopen_context(folder, progress)
        with open_tokenizer(context) as tokenizer:
            texts = tokenizer.decode([answer.tokens for answer in answers])
        spelled = [
            replace(answer, text=text.strip()) for answer, text in zip(answers, texts, strict=True)
        ]
        folder.write(Answers(answers=tuple(spelled)))
    folder.write(AnswersRecord(answer_count=len(answers)))
