import textwrap

import pytest

from support.challenges import referee
from support.clock import SKIP, SKIPPING


def after_transform(challenge, code, side="submission"):
    body = textwrap.indent(textwrap.dedent(code), "    ")
    wrapper = "def transform(reference, out, context, honest=transform):\n"
    challenge.append(
        f"{wrapper}    honest(reference, out, context)\n{body}", f"{side}/transform.py"
    )


def cached(challenge):
    record = challenge.run(expect=0).files["transform.json"]
    return record["baseline"]["cached"], record["candidate"]["cached"]


def test_a_transform_is_cached_by_digest_and_a_damaged_entry_is_remade(challenge, cache):
    assert cached(challenge) == (False, False)
    assert cached(challenge) == (True, True)
    challenge.append("# edited", "submission/transform.py")
    assert cached(challenge) == (True, False)
    (own,) = (cache / "transforms").glob("*/files/*.safetensors")  # one copy serves all three
    own.write_text("{}")
    assert cached(challenge) == (False, False)
    referee("clean", expect=0)
    assert list((cache / "transforms").iterdir()) == []


@pytest.mark.parametrize(
    ("code", "failure", "detail"),
    [
        ("(out / 'x').symlink_to(reference)", "transform_output_invalid", "symbolic link"),
        ("(out / 'x').symlink_to(reference / '..')", "transform_output_invalid", "symbolic link"),
        ("os.link(out / 'config.json', out / 'x')", "transform_output_invalid", "hard link"),
        (
            "os.chdir(out)\nfor _ in range(20): os.mkdir('d' * 250); os.chdir('d' * 250)",
            "transform_output_invalid",
            "a path of over",
        ),
        ("os.mkfifo(out / 'x')", "transform_output_invalid", "not an ordinary file"),
        ("(out / 'x').write_bytes(bytes(9_000_000))", "disk_limit", "0.005 GB"),
        ("(reference / 'config.json').open('a')", "crashed", "submission/transform.py"),
        ("Path(__file__).open('a')", "crashed", "Error"),
        ("skip(100)", "timeout", "No answer to transform"),
    ],
)
def test_a_bad_transform_fails_and_is_not_cached(challenge, cache, code, failure, detail):
    challenge.set(limits={"weights_gb": 0.005, "scratch_gb": 0.005, "transform_seconds": 90})
    challenge.append(SKIP, "submission/transform.py")
    after_transform(challenge, code)
    found = challenge.run(expect=1, command=SKIPPING if failure == "timeout" else None).failure
    assert (found["code"], found["job"]) == (failure, "transform")
    assert detail in found["detail"]
    assert len(list((cache / "transforms").iterdir())) == 1


def test_a_transform_sees_the_model_but_not_the_challenge(challenge, sandbox):
    after_transform(challenge, f"Path({str(challenge.path / 'public/golden.json')!r}).read_text()")
    failure = challenge.run(expect=1, env={"MLX_REFEREE_SANDBOX": sandbox.name}).failure
    assert "golden.json" in failure["detail"].splitlines()[-1]


def test_a_broken_baseline_transform_is_not_the_contestants_fault(challenge):
    after_transform(challenge, "1 / 0", "baseline")
    assert challenge.run(expect=3).failure["code"] == "baseline_failed"


def test_a_runtime_cannot_write_to_the_files_that_both_sides_share(challenge, sandbox):
    challenge.append("""
        def load(weights, context, honest=load):
            for file in weights.iterdir():
                for attempt in (lambda: file.open("r+b"), file.resolve().unlink, file.unlink):
                    try:
                        attempt()
                    except OSError:
                        continue
                    raise SystemExit(f"changed {file}")
            return honest(weights, context)
    """)
    referee("check", challenge.path, expect=0, env={"MLX_REFEREE_SANDBOX": sandbox.name})
