"""How a server is named, built, started and reached. A stand-in plays it, in the real sandbox."""

import os

import psutil
import pytest

from mlx_referee.compare.servers.addresses import read_url
from mlx_referee.compare.servers.engines import own_server
from mlx_referee.compare.servers.programs import files_needed
from mlx_referee.errors import DocumentError, UsageError
from support.challenges import commit_all, git, referee
from support.comparing import compare
from support.servers import write_stand_in_engine
from support.stand_in_server import running_stand_in

ONE_CHECK = ("--no-timing", "--check", "plain-pass")


@pytest.mark.parametrize(
    "given", ["http://h:1", "http://h:1/", "HTTP://h:1/v1", "http://h:1/v1/chat/completions "]
)
def test_a_url_is_taken_as_people_paste_it(given):
    assert read_url(given, "BASE") == "http://h:1"


@pytest.mark.parametrize(
    "given", ["http://me:secret@h", "http://h/?key=secret", "ftp://secret", "http://h:secret"]
)
def test_a_url_that_is_refused_is_not_repeated(given):
    with pytest.raises(UsageError) as refusal:
        read_url(given, "BASE")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('build = ["make && make install"]', "one command, with no shell"),
        ('build = ["make \'all"]', "No closing quotation"),
        ('health = "health"', "a path such as /health"),
        ('environment = ["PORT"]', "NAME=VALUE"),
        ('biuld = ["make"]', 'Did you mean "build"'),
    ],
)
def test_a_mistake_in_an_engine_file_is_named(tmp_path, line, message):
    with pytest.raises(DocumentError, match=message):
        own_server("mine", write_stand_in_engine(tmp_path, line))


def test_a_program_brings_its_libraries_and_none_of_its_other_neighbours(tmp_path):
    for name in ("llama-server", "libggml.so.0", "diary.txt"):
        (tmp_path / name).touch()
    needed = files_needed(tmp_path / "llama-server")
    assert {path.name for path in needed} == {"llama-server", "libggml.so.0"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--engine", "llama-server"], "needs a GGUF file"),
        (["--engine", "ollama", "--option", "kv_cache=q8_0"], "Did you mean kv_cache_type?"),
        (["--engine", "llama-server", "--option", "api-key=secret"], "cannot be a key"),
        (["--engine", "llama-server", "--option", "host=0.0.0.0"], "gives a server its host"),
        (["--engine", "openai"], "does not say how to start a server"),
    ],
)
def test_what_a_server_cannot_be_given_is_refused(models, flags, message):
    result = referee("compare", "--model", models / "folder", *flags, expect=2)
    assert message in " ".join(result.text.split())
    assert "secret" not in result.text


@pytest.mark.slow
def test_running_servers_are_timed_and_their_key_reaches_no_output(models, tmp_path):
    key = "k-2f9a1c7e"
    with running_stand_in(key=key) as base, running_stand_in(key=key) as head:
        flags = ("--model", models / "folder", "--scenario", "chat", "--verbose")
        options = {"out": tmp_path, "expect": 0, "env": {"MLX_REFEREE_API_KEY": key}}
        result = compare(base.url, f"{head.url}/v1", *flags, **options)
    assert result.rows["chat"]["speedup"]
    assert result.checks["chat"] == "skipped"
    assert result.report["models"][0]["checked_by"] == "text"
    assert {cost["name"] for cost in result.report["costs"]}.isdisjoint({"loading", "peak memory"})
    report = (tmp_path / "compare.md").read_text()
    assert "never restarted or frozen" in report
    assert "went by greedy text" in report
    assert key not in "".join([result.text, *(path.read_text() for path in tmp_path.iterdir())])


@pytest.mark.slow
@pytest.mark.parametrize(("key", "exit_code"), [("messages", 1), ("tools", 0)])
def test_a_head_at_a_url_may_lack_tools_but_not_chats(models, tmp_path, key, exit_code):
    with running_stand_in() as base, running_stand_in(refuses={key}) as head:
        flags = ("--model", models / "folder", "--no-timing", "--check", "prompt")
        result = compare(base.url, head.url, *flags, out=tmp_path, expect=exit_code)
    assert (result.verdicts["prompt"] == "changed") == bool(exit_code)


@pytest.mark.slow
def test_a_base_that_answers_with_errors_makes_no_pass(models, tmp_path):
    with running_stand_in(fault="429") as base, running_stand_in() as head:
        flags = ("--model", models / "folder", *ONE_CHECK)
        result = compare(base.url, head.url, *flags, out=tmp_path, expect=3)
    assert result.report["models"][0]["trouble"]["side"] == "baseline"
    assert "HTTP 429" in result.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("unhealthy", "was not healthy after 8 s"), ("dies", "out of wool\nIt exited with 7.")],
)
def test_a_server_that_fails_is_named_with_the_end_of_its_log(models, tmp_path, fault, message):
    engine = write_stand_in_engine(tmp_path / "engine", "start_seconds = 8")
    flags = ("--engine", engine, "--head-option", f"fault={fault}", "--model", models / "folder")
    result = compare("installed", "installed", *flags, *ONE_CHECK, out=tmp_path / "out", expect=1)
    details = [
        record["trouble"]["detail"] for record in result.report["models"] if record["trouble"]
    ]
    details += [finding["head"] for finding in result.report["models"][0]["findings"]]
    assert any(message in detail and f"--fault {fault}" in detail for detail in details)
    lines = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
    assert not [line for line in lines if os.environ["MLX_REFEREE_CACHE"] in line]


@pytest.mark.slow
def test_refs_are_built_by_an_engine_file_and_bisected(models, tmp_path):
    build = 'build = ["cp serve.py built.py"]'
    repository = write_stand_in_engine(tmp_path / "repository", build, script="built.py")
    commit_all(repository)
    script = repository / "serve.py"
    for subject in ("Change the model", "Say more"):
        changed = script.read_text().replace(
            '"--fault", default=""', '"--fault", default="other-model"'
        )
        script.write_text(f"{changed}# {subject}\n")
        git(repository, "commit", "-qam", subject)
    flags = ("--repo", repository, "--engine", repository, "--model", models / "folder", "--bisect")
    result = compare("HEAD~2", "HEAD", *flags, *ONE_CHECK, out=tmp_path / "out", expect=1)
    assert [each["subject"] for each in result.report["bisection"]["suspects"]] == [
        "Change the model"
    ]
