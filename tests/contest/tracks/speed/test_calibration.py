import json

import pytest

from mlx_referee.contest.tracks.runtimes.questions import accepted_first_tokens
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.storage.bundled import EXAMPLES
from mlx_referee.worker.tokenizer import TokenizerHost
from support import tiny
from support.challenges import referee


def calibrate(challenge, cases, expect=0):
    (file := challenge.path.parent / "given.json").write_text(json.dumps({"cases": cases}))
    result = referee("golden", challenge.path, "--questions", file, expect=expect)
    if expect == 0:
        result.cases = read_document(QuestionSet, challenge.path / "public/questions.json").cases
    return result


def test_what_is_supplied_is_kept_and_the_rest_is_calibrated(challenge):
    prompts = ["Why is the sea salty?", "Name a metal", "7 + 5 ="]
    plain = calibrate(challenge, [{"prompt": prompt} for prompt in prompts]).cases
    firsts = [case.baseline_first_step.expected for case in plain]
    assert [accepted_first_tokens(case, 1e-6) for case in plain] == [[first] for first in firsts]
    assert len(accepted_first_tokens(plain[0], 100)) == 8  # near-ties follow the tolerance
    assert plain[0].references == [plain[0].baseline_answer]

    result = calibrate(
        challenge,
        [
            {
                "prompt": prompts[0],
                "accepted_token_sequences": [[firsts[0], 3], [511]],
                "expected_response": "Ions",
            },
            {"id": "hopeless", "prompt": prompts[1], "accepted_token_sequences": [[firsts[1] ^ 1]]},
            {"id": "long", "prompt": "x y " * 2000},
        ],
    )
    (kept,) = result.cases
    assert (set(accepted_first_tokens(kept, 100)), kept.references) == ({firsts[0], 511}, ["Ions"])
    assert "Question 'hopeless' is left out: the baseline would fail it" in result.stderr
    assert "Question 'long' is left out: its prompt has" in result.stderr
    assert "would pass the first-token gate" in result.stderr
    assert challenge.run(expect=0).score["metrics"]["gpqa_ttft_pass_count"] == 1


def test_a_contestant_can_try_the_first_token_gate(challenge):
    calibrate(challenge, [{"id": "tides", "prompt": "What makes the tides?"}])
    challenge.on_step("self.q = getattr(self, 'q', tokens == [0])\nif self.q: logits = -logits")
    result = challenge.run(expect=1)
    assert (result.failure["code"], result.score["gates"]["correctness"]) == (
        "first_token",
        "passed",
    )
    assert "Question tides: the baseline answers" in result.stdout


def test_no_constant_token_passes_the_shipped_questions():
    cases = read_document(QuestionSet, EXAMPLES / "dense/public/questions.json").cases
    assert len(cases) >= 24
    assert not set.intersection(*(set(accepted_first_tokens(case, 0.01)) for case in cases))


@pytest.mark.parametrize(
    "template", [tiny.CHAT_TEMPLATE, tiny.CHAT_TEMPLATE.replace("{{ bos_token }}", ""), None]
)
@pytest.mark.parametrize("question", ["Why?", "<s>Why?"])
def test_a_prompt_has_the_chat_template_and_exactly_one_bos(tiny_model, template, question):
    handler = TokenizerHost()
    handler.load(str(tiny_model))
    handler.tokenizer.chat_template = template
    handler.tokenizer.has_chat_template = template is not None
    (prompt,) = handler.chat([question])
    assert handler.decode([prompt]) == [
        "<s>[user] Why?</s>[assistant]" if template else "<s>Why?\nAnswer:"
    ]
