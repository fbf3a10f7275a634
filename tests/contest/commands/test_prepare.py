import json

from mlx_referee.formats.documents import read_document
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.worker.tokenizer import TokenizerHost
from support import hidden
from support.challenges import referee


def test_prepare_loads_once_in_each_type_and_obeys_the_chat_settings(
    challenge, tiny_model, tmp_path
):
    texts, questions = hidden.write_material(tmp_path / "material")
    store = ("--private", tmp_path / "store")
    referee(
        "private",
        challenge.path,
        *store,
        "--texts",
        texts,
        "--questions",
        questions,
        "--defer",
        expect=0,
    )
    public = challenge.path / "public/questions.json"
    public.write_text(json.dumps({"cases": [{"prompt": "Why?"}]}))
    challenge.set(chat={"assistant_prefix": " Because", "template_options": {"effort": "low"}})
    challenge.append(
        """
        def load(weights, context, honest=load):
            (context.scratch / "loaded").touch(exist_ok=False)
            return honest(weights, context)
        """,
        "baseline/runtime.py",
    )
    log = referee("prepare", challenge.path, *store, "--verbose", expect=0).text
    assert log.count("Starting a submission worker") == 3  # the transform, float32, its own type
    assert "An official run should take" in log
    (handler := TokenizerHost()).load(str(tiny_model))
    (case,) = read_document(QuestionSet, public).cases
    assert handler.decode([case.prompt_tokens])[0].endswith("[assistant] Because")
