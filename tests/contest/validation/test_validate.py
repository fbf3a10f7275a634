import base64
import hashlib
import json
import os
import shutil
import sys

import pytest

from support import hidden
from support.challenges import ChallengeFolder, commit_all, git, referee


@pytest.fixture(scope="module")
def finished(_official, once, tmp_path_factory):
    store = _official[1]

    def fill(root):
        commit_all(path := _official[0].copy(root / "contest").path)
        referee("run", path, "--private", store, "--out", root / "official", expect=0)
        referee("run", path, "--out", root / "preview", expect=0)

    root = once("finished", fill)
    challenge = ChallengeFolder(root / "contest").copy(tmp_path_factory.mktemp("own") / "contest")
    challenge.commit = git(challenge.path, "rev-parse", "HEAD")
    return challenge, store, root


class Folder:
    def __init__(self, finished, mode, target):
        self.challenge, self.store, root = finished
        self.path = shutil.copytree(root / mode, target)

    def edit(self, name, key, value, reseal=True):
        """With `reseal`, as a forger would: the checksums are made to match."""
        data = node = json.loads((self.path / name).read_text())
        *parents, last = [int(part) if part.isdigit() else part for part in key.split(".")]
        for part in parents:
            node = node[part]
        node[last] = value
        (self.path / name).write_text(json.dumps(data))
        if reseal:
            names = sorted({path.name for path in self.path.iterdir()} - {"manifest.json"})
            files = [
                {"name": n, "sha256": hashlib.sha256((self.path / n).read_bytes()).hexdigest()}
                for n in names
            ]
            self.edit("manifest.json", "files", files, reseal=False)

    def faults(self, *flags, **options):
        result = referee("validate", self.path, *flags, expect=1, **options)
        assert "Traceback" not in result.text
        self.log = result.text
        return "\n".join(line for line in result.stdout.splitlines() if line.startswith("FAILED"))


@pytest.fixture
def artifact(finished, tmp_path):
    return Folder(finished, "official", tmp_path / "artifact")


@pytest.mark.parametrize("mode", ["official", "preview"])
def test_an_honest_run_is_valid_and_the_log_says_what_that_proves(finished, tmp_path, mode):
    artifact = Folder(finished, mode, tmp_path / "artifact")
    log = referee("validate", artifact.path, expect=0).stdout
    assert "proves only self-consistency" in log
    not_recomputed = int(mode == "official")  # the bootstrap interval
    assert log.count("skipped") == 3 + not_recomputed
    flags = [
        "--challenge",
        artifact.challenge.path,
        "--commit",
        artifact.challenge.commit,
        "--private",
        artifact.store,
    ]
    log = referee("validate", artifact.path, *flags, expect=0).stdout
    assert log.count("skipped") == log.count("the bootstrap interval") == not_recomputed
    assert all(log.count(f"passed   {path.name} ") >= 6 for path in artifact.path.iterdir())


def test_every_fault_in_the_folder_is_reported(artifact):
    (artifact.path / "notes.md").write_text("x")
    (artifact.path / "model.safetensors").write_text("x")
    (artifact.path / "golden.json").write_text("{}")
    (artifact.path / "nested").mkdir()
    os.mkfifo(artifact.path / "session-007.json")
    (artifact.path / "session-008.json").symlink_to(artifact.path / "totals-000.json")
    (artifact.path / "judge.json").write_text('{"a": NaN}')
    (artifact.path / "transform.json").write_text('{"a": 1, "a": 1}')
    (artifact.path / "benchmark.json").write_text("[" * 100_000)
    (artifact.path / "answer-count.json").write_bytes(b"\xff\xfe")
    (artifact.path / "session-001.json").touch()
    os.truncate(artifact.path / "session-001.json", 10**9)
    (artifact.path / "score.json").unlink()
    faults = artifact.faults()
    for message in (
        *("not on the allow-list", "a weight file", "private material", "is a folder", "a pipe"),
        *("symbolic link", "not finite", "same key twice", "nested too deeply", "not UTF-8"),
        *(
            "over 4,194,304 bytes",
            "score.json is missing",
            "judge.json does not match its checksum",
        ),
    ):
        assert message in faults


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("score.json", "score", 9.5, "score is not what the records give"),
        ("score.json", "score_ci95.0", 0.0001, "score_ci95[0] is not"),
        ("score.json", "status", "failed", "status is not"),
        ("score.json", "metrics.decode_speedup_floor", 0.5, "metrics.decode_speedup_floor is not"),
        ("score.json", "metrics.extra", 1, "metrics: holds a key that the format does not have"),
        ("totals-000.json", "figures.decode.speedup", 100, "metrics.decode_speedup is not"),
        ("totals-000.json", "figures.margin", 0.0001, "score_ci95[0] is not"),
        ("totals-000.json", "figures.sessions", 9, "passed is not what the records give"),
        ("totals-000.json", "figures.peak_ram_gb", 1.2345, "or finer ones"),
        ("benchmark.json", "accuracy.error", 1.2345e-5, "or finer ones"),
        ("totals-000.json", "digests.submission", "0" * 64, "other digests"),
        ("totals-000.json", "shard", 1, "Its index is not its name's"),
        ("setup.json", "challenge.score.decode_floor", 0.5, "does not match its digest"),
        ("setup.json", "hidden", False, "An official run uses hidden data"),
        ("setup.json", "commit", "0" * 40, "name different commits"),
        ("benchmark.json", "first_token", None, "passed is not what the records give"),
        ("benchmark.json", "first_token.pass_count", 5, "passed is not what the records give"),
        ("judge.json", "pass_count", 3, "The judge's counts do not fit"),
        (
            "judge.json",
            "failure",
            {"code": "crashed", "job": "judge", "gate": None, "detail": "x"},
            "has a detail",
        ),
    ],
)
def test_a_forgery_with_matching_checksums_still_disagrees_with_itself(
    artifact, name, key, value, message
):
    artifact.edit(name, key, value)
    faults = artifact.faults()
    assert message in faults
    assert "checksum" not in faults


def test_a_hidden_run_may_not_publish_its_sessions(finished, artifact):
    shutil.copy(finished[2] / "preview/session-000.json", artifact.path)
    assert "session-000.json has more figures" in artifact.faults()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("candidate.requests.0.decode_seconds", 1e-6, "metrics.decode_speedup is not"),
        ("digests.submission", "0" * 64, "other digests"),
        ("index", 1, "Its index is not its name's"),
    ],
)
def test_a_forged_session_disagrees_with_its_run(finished, tmp_path, key, value, message):
    artifact = Folder(finished, "preview", tmp_path / "artifact")
    artifact.edit("session-000.json", key, value)
    assert message in artifact.faults()


def test_a_file_with_countless_faults_is_refused_without_listing_them(finished, tmp_path):
    artifact = Folder(finished, "preview", tmp_path / "artifact")
    artifact.edit("session-000.json", "candidate.requests", [{}] * 300_000)
    assert "does not follow its schema" in artifact.faults()


def test_a_gate_that_was_cut_short_fails_against_the_trusted_challenge(artifact):
    artifact.edit("setup.json", "question_count", 0)
    artifact.edit("benchmark.json", "public_gate.checked_steps", 0)
    artifact.edit("benchmark.json", "public_gate.max_logit_error", 50)
    faults = artifact.faults("--challenge", artifact.challenge.path, "--private", artifact.store)
    assert all(
        part in faults for part in ("every question", "the whole golden", "beyond its tolerance")
    )


def test_a_trace_must_add_up(finished, tmp_path):
    artifact = Folder(finished, "preview", tmp_path / "artifact")
    artifact.edit("session-001.json", "baseline.requests.0.trace.tokens.3.id", 99999)
    assert "do not match its trace" in artifact.faults()


def test_a_consistent_run_under_other_rules_fails_against_the_trusted_challenge(artifact, tmp_path):
    trusted = artifact.challenge.copy(tmp_path / "trusted")
    trusted.set(score={"decode_floor": 0.9})
    trusted.append("# another baseline", "baseline/runtime.py")
    trusted.append("# another submission")
    faults = artifact.faults("--challenge", trusted.path, "--commit", commit_all(trusted.path))
    for message in (
        "score.decode_floor is not",
        "baseline digest",
        "another commit",
        "Other files were run",
    ):
        assert message in faults


def test_a_leak_is_named_by_its_kind_and_never_shown(artifact):
    bundle = json.loads(next(artifact.store.iterdir()).read_text())
    question, secret = bundle["questions"]["cases"][0]["prompt"], f"sk-{hidden.MARKER}-9876"
    artifact.edit("setup.json", "machine.processor", base64.b64encode(question.encode()).decode())
    artifact.edit("judge.json", hidden.MARKER, secret)
    (artifact.path / f"{hidden.MARKER}.txt").write_text(
        str(bundle["golden"]["cases"][0]["prompt_tokens"])
    )
    faults = artifact.faults("--private", artifact.store, env={"ANTHROPIC_API_KEY": secret})
    for kind in (
        "text from a hidden question",
        "the value of ANTHROPIC_API_KEY",
        "a run of hidden tokens",
    ):
        assert kind in faults
    assert hidden.MARKER not in artifact.log


def test_validation_loads_neither_mlx_nor_a_service(artifact):
    command = [sys.executable, "-X", "importtime", "-m", "mlx_referee"]
    result = referee(
        "validate", artifact.path, "--challenge", artifact.challenge.path, command=command, expect=0
    )
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"mlx", "mlx_lm", "huggingface_hub", "boto3", "anthropic"}
