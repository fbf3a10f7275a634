"""The answers job: the candidate's continuations become texts, which stay private."""

from msgspec.structs import replace

from mlx_referee.formats.private import Answers
from mlx_referee.formats.records import AnswersRecord
from mlx_referee.jobs.arena import reopen_arena
from mlx_referee.jobs.folder import RunFolder
from mlx_referee.jobs.options import Options
from mlx_referee.progress import Progress
from mlx_referee.tracks.tokenizer import open_tokenizer


def run(options: Options, folder: RunFolder, progress: Progress) -> None:
    answers = folder.answers()
    if answers:
        progress.stage("Spelling out the short answers")
        arena, _ = reopen_arena(folder, progress)
        with open_tokenizer(arena) as tokenizer:
            texts = tokenizer.decode([answer.tokens for answer in answers])
        spelled = [replace(a, text=text.strip()) for a, text in zip(answers, texts, strict=True)]
        folder.write(Answers(answers=tuple(spelled)))
    folder.write(AnswersRecord(answer_count=len(answers)))
