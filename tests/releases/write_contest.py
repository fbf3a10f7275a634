"""Write a small, whole contest with the referee that is on the path, to keep as a fixture.

    PYTHONPATH=RELEASE/harness:RELEASE/tests python tests/releases/write_contest.py tests/releases/N

RELEASE is a checkout of the release. What this writes is never edited afterwards.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from mlx_referee.contest.commands.settings import update_settings
from support import comparing, hidden, tiny
from support.challenges import DRAFTERS, ROOT, SUBMISSIONS, ChallengeFolder, git, referee

PINNED_ACTIONS = ["--actions", f"example/mlx-referee@{git(ROOT, 'rev-parse', 'HEAD')}"]


def challenge(root, name, example, **settings):
    flags = ["--example", example, "--model", root / "model", "--defer", *PINNED_ACTIONS]
    shards = [] if name == "draft" else ["--shards", 2]
    referee("init", root / name, *flags, *shards, "--repository", root, expect=0)
    folder = ChallengeFolder(root / name)
    folder.set(model={"path": "../model"}, worker={"threads": 1, "device": "cpu"}, **settings)
    return folder


def official_run(root, folder, name, *flags, expect=0):
    out = root / "runs" / name
    private = ["--private", root / "store", "--runner", "two cores"]
    referee("run", folder.path, *private, *flags, "--out", out, expect=expect)
    return out


def board(root, folder, action, *flags):
    return referee("board", action, folder.path, "--data", root / "board", *flags, expect=0)


def write_speed(root, scratch):
    short = {"decode_tokens": 12, "prefills": 2}
    folder = challenge(
        root,
        "speed",
        "dense",
        workload={"prompt_tokens": 40, "chunk_tokens": 16},
        official={"sessions": 4, **short},
        preview={"sessions": 2, **short},
        quick={"sessions": 2, "decode_tokens": 8},
        score={
            "decode_floor": 0,
            "prefill_floor": 0,
            "max_half_width": 1e6,
            "plausible_up_to": 1e6,
        },
    )
    (folder.path / "public/questions.json").unlink()
    (asked := scratch / "public.csv").write_text(
        "question,answer\nWhat melts?,Ice\nWhat floats?,Cork\n"
    )
    referee("golden", folder.path, "--questions", asked, expect=0)
    texts, questions = hidden.write_material(scratch / "material")
    material = ["--texts", texts, "--questions", questions, "--cases", 4]
    referee("private", folder.path, "--private", root / "store", *material, expect=0)

    faster = ["--submission", SUBMISSIONS / "faster"]
    shards = [official_run(root, folder, f"shard-{n}", "--shard", f"{n}/2") for n in (1, 2)]
    referee("merge", *shards, "--out", root / "runs/speed-sharded", expect=0)
    official_run(root, folder, "speed-passed", *faster)
    official_run(root, folder, "speed-failed", "--submission", SUBMISSIONS / "wrong", expect=1)
    official_run(root, folder, "speed-rival", *faster, "--against", folder.path / "baseline")
    referee("run", folder.path, *faster, "--out", root / "runs/speed-preview", expect=0)
    for run in ("speed-sharded", "speed-passed", "speed-failed"):
        board(root, folder, "add", "--from", root / "runs" / run, "--author", run, "--title", run)
    log = sorted((root / "board/speed/log").iterdir())
    failed = log[-1].read_text().split('"id": "')[1].split('"')[0]
    board(root, folder, "excuse", "--id", failed, "--reason", "A trial run.", "--by", "maintainer")
    (root / "speed-standings.txt").write_text(board(root, folder, "show").stdout)


def write_draft(root, scratch):
    folder = challenge(root, "draft", "draft", draft={"continuation_tokens": 16})
    referee("golden", folder.path, expect=0)
    held_out = hidden.write_conversations(scratch / "held-out.jsonl", 4)
    referee("private", folder.path, "--private", root / "store", "--texts", held_out, expect=0)
    run = official_run(root, folder, "draft-passed")
    review = ["review", folder.path, "--out", run]
    referee(*review, "--private", root / "store", expect=3)
    checks = "training_data_provenance non_specialist_initialization no_continuation_lookup actual_inference_path"
    verdicts = ",".join(f"{check}=pass" for check in checks.split())
    subject = ["--submission", folder.path / "submission", "--by", "maintainer"]
    referee(*review, "--verdicts", verdicts, *subject, expect=0)
    empty = official_run(root, folder, "draft-unreviewed", "--submission", DRAFTERS / "empty")
    for each in (run, empty):
        board(root, folder, "add", "--from", each, "--author", each.name)
    (root / "draft-standings.txt").write_text(board(root, folder, "show").stdout)


def write_generate(root, scratch):
    folder = challenge(
        root,
        "generate",
        "generate",
        official={"sessions": 4},
        preview={"sessions": 4},
        score={"max_half_width": 1e6, "plausible_up_to": 1e6},
    )
    short = {"floor": 0, "output_tokens": [20, 30]}
    latency_floors = {"first_token_floor": 0.001, "between_tokens_floor": 0.001}
    update_settings(folder.path, scenario=[short | latency_floors, *[short] * 4])
    (folder.path / "public/questions.json").unlink()
    texts, questions = hidden.write_material(scratch / "generate-material", seed=1, words=1500)
    material = ["--texts", texts, "--questions", questions]
    referee("private", folder.path, "--private", root / "store", *material, expect=0)

    faster = ["--submission", SUBMISSIONS / "faster"]
    shards = [
        official_run(root, folder, f"generate-shard-{n}", "--shard", f"{n}/2") for n in (1, 2)
    ]
    referee("merge", *shards, "--out", root / "runs/generate-sharded", expect=0)
    official_run(root, folder, "generate-passed", *faster)
    official_run(root, folder, "generate-failed", "--submission", SUBMISSIONS / "wrong", expect=1)
    referee("run", folder.path, *faster, "--out", root / "runs/generate-preview", expect=0)
    for run in ("generate-sharded", "generate-passed", "generate-failed"):
        board(root, folder, "add", "--from", root / "runs" / run, "--author", run, "--title", run)
    (root / "generate-standings.txt").write_text(board(root, folder, "show").stdout)


def write_comparisons(root, scratch):
    engine = comparing.write_engine(scratch / "engine")
    comparing.write_library(scratch / "base")
    comparing.write_library(scratch / "same")
    comparing.write_library(scratch / "drifts", comparing.DRIFTS)
    flags = ["--model", "model", "--engine", "engine", "--scenario", "chat", "turns"]
    shutil.copytree(root / "model", engine.with_name("model"))
    for name, head, exit_code in (("passed", "./same", 0), ("failed", "./drifts", 1)):
        out = root / "comparisons" / name
        sweep = ["--sweep", 16, 64]
        comparing.compare("./base", head, *flags, *sweep, out=out, expect=exit_code, cwd=scratch)
    model = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    git(root, "init", "--quiet", "--initial-branch=main")
    referee("compare-workflows", root, *model, *PINNED_ACTIONS, expect=0)
    shutil.rmtree(root / ".git")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:  # outside any repository, as a user's would be
        os.environ["MLX_REFEREE_CACHE"] = f"{temporary}/cache"
        contest = Path(temporary, "contest")
        tiny.write_model(contest / "model")
        write_speed(contest, Path(temporary))
        write_draft(contest, Path(temporary))
        write_generate(contest, Path(temporary))
        write_comparisons(contest, Path(temporary))
        shutil.copytree(contest, sys.argv[1])
