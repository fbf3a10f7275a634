"""The dense example, officially: the real model, a real S3 server and every gate."""

import pytest

from support import hidden
from support.challenges import SUBMISSIONS, ChallengeFolder, referee
from support.s3 import BUCKET

pytestmark = pytest.mark.real_model


@pytest.mark.usefixtures("_official", "compiler")
def test_an_official_run_of_the_dense_example(tmp_path, s3, claude):
    referee("init", tmp_path / "contest", expect=0)
    challenge, url = ChallengeFolder(tmp_path / "contest"), f"s3://{BUCKET}/dense"
    short = {"sessions": 2, "decode_tokens": 16, "prefills": 1}
    challenge.set(
        worker={"threads": 1},
        workload={"prompt_tokens": 64, "question_tokens": 128},
        score={"decode_floor": 0, "prefill_floor": 0, "max_half_width": 1e18},
        **dict.fromkeys(("official", "preview", "quick"), short),
    )
    (challenge.path / "public/questions.json").unlink()  # test_tutorials.py asks those
    referee("golden", challenge.path, "--out", challenge.path / "public/golden.json", expect=0)
    texts, questions = hidden.write_material(tmp_path / "material")
    flags = ["--private", url, "--texts", texts, "--questions", questions]
    referee("private", challenge.path, *flags, env=s3.env, expect=0)

    flags = ["--private", url, "--submission", SUBMISSIONS / "faster"]
    result = challenge.run(*flags, quick=False, env={**s3.env, **claude.env}, expect=0)
    assert result.score["gates"].pop("review") == "skipped"  # it is for drafters
    assert (result.score["mode"], set(result.score["gates"].values())) == ("official", {"passed"})
    key = f"dense/{result.score['digests']['bundle']}.json"
    (bundle := tmp_path / "bundle").write_bytes(
        s3.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()
    )
    hidden.assert_nothing_leaked(result, bundle)
