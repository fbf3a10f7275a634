"""Reads the question files that organisers have: GPQA's CSV, tables, JSON and JSON Lines."""

import re
from pathlib import Path

from mlx_referee.errors import DocumentError
from mlx_referee.formats.faults import MAX_FAULTS
from mlx_referee.formats.json_rows import json_rows
from mlx_referee.formats.question_rows import RowError, field_of, question_from
from mlx_referee.formats.questions import MAX_QUESTIONS, Question, QuestionList, QuestionSet
from mlx_referee.formats.tables import read_table
from mlx_referee.formats.text import read_text


def read_questions(path: Path) -> QuestionList:
    """No fault quotes a cell, so a log never holds a hidden question."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DocumentError(path, 'is a workbook. Save the sheet as "CSV UTF-8", and name that.')
    text = read_text(path, QuestionSet.MAX_BYTES)
    is_json = re.match(r'\s*(\{\s*["}]|\[\s*[]{])', text) or ".json" in path.suffix.lower()
    rows = (
        json_rows(text, path, "question", ("cases", "questions"))
        if is_json
        else read_table(text, path, field_of, "question")
    )

    questions: list[Question] = []
    faults: list[str] = []
    places: dict[tuple[str, str], str] = {}
    for number, (place, row) in enumerate(rows, start=1):
        if number > MAX_QUESTIONS:
            raise DocumentError(path, f"has over {MAX_QUESTIONS:,} questions. Use fewer.")
        try:
            question = question_from(row, number, tabular=not is_json)
        except RowError as error:
            faults.append(f"{place}: {error}")
            continue
        for key in (("question", question.prompt), ("id", question.id)):
            if places.setdefault(key, place) != place:
                faults.append(
                    f"{place}: has the same {key[0]} as {places[key]}. Change or remove one."
                )
        questions.append(question)
    if faults or not questions:
        raise DocumentError(path, *faults[:MAX_FAULTS] or ["holds no question. Add some."])
    return QuestionList(cases=tuple(questions))
