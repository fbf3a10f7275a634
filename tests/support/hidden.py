"""Private material with a marker in every part of it, and a search for any of it."""

import json
import random
import re

MARKER = "zqxmarker"
WORDS = [
    "amber",
    "basalt",
    "cedar",
    "delta",
    "ember",
    "fjord",
    "garnet",
    "heron",
    "indigo",
    "juniper",
    "kelp",
    "lichen",
    "marble",
    "nectar",
]
QUESTIONS = 6


def sentence(seed, words):
    choose = random.Random(seed).choice
    return " ".join(choose(WORDS) if n % 5 else MARKER for n in range(words))


def write_material(folder, seed=0, words=300):
    folder.mkdir()
    (texts := folder / f"{MARKER}.txt").write_text(sentence(f"text {seed}", words))
    rows = [
        f"{MARKER}{n},{sentence(f'question {seed} {n}', 8 + n)}?,{MARKER} answer {n},{MARKER}\n"
        for n in range(QUESTIONS)
    ]
    (questions := folder / "questions.csv").write_text(
        "id,question,answer,domain\n" + "".join(rows)
    )
    return texts, questions


def write_conversations(path, count=8):
    rows = [
        {"id": f"{MARKER}{n}", "prompt": sentence(f"conversation {n}", 20 + n)}
        for n in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def assert_nothing_leaked(result, bundle):
    """Independent of the referee's own scanner."""
    public = result.text + json.dumps(result.files)
    assert MARKER not in public.lower()
    numbers = "," + ",".join(re.findall(r"\d+", public)) + ","
    content = json.loads(bundle.read_text())
    for case in (
        c for part in ("golden", "questions") for c in content.get(part, {}).get("cases", ())
    ):
        answers = case.get("continuation_tokens") or [s["expected"] for s in case.get("steps", ())]
        for tokens in (case["prompt_tokens"], answers):
            for start in range(len(tokens) - 4):
                assert f",{','.join(map(str, tokens[start : start + 5]))}," not in numbers
    assert '"trace": {' not in public
