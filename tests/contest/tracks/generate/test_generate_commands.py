"""The organiser's and the contestant's tools, on the generate track."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

from mlx_referee.cli import main
from mlx_referee.contest.commands import mutants
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.commands.sizing import fitted_limits, session_seconds
from mlx_referee.contest.tracks.generate import survey
from mlx_referee.contest.tracks.runtimes.mutants import allowance_for
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.measure.accuracy import ReplyError, RequestErrors, as_errors
from mlx_referee.measure.driver import Pace
from mlx_referee.measure.fidelity import Allowed, Budget
from mlx_referee.models.sizes import ModelSize
from mlx_referee.storage.bundled import EXAMPLES
from support import hidden
from support.challenges import referee

EXAMPLE = read_challenge(EXAMPLES / "generate")


def test_mutants_allows_a_lower_precision_which_a_check_then_accepts(
    generating, monkeypatch, capsys
):
    generating.on_step("logits = logits.astype(mx.bfloat16)")
    assert "logit_drift" in referee("check", generating.path, expect=1).text

    monkeypatch.setattr(mutants, "HONEST", ("unchanged",))
    monkeypatch.setattr(mutants, "MUTANTS", ("layer-skipped",))
    monkeypatch.setenv("COLUMNS", "300")
    assert main(["mutants", str(generating.path), "--allow", "cache-8-bit", "--write"]) == 0
    found = re.findall(r"([\w-]+ \(\w+\))\W+(accepted|refused)", capsys.readouterr().out)
    assert dict(found) == {
        "unchanged (honest)": "accepted",
        "layer-skipped (mutant)": "refused",
        "cache-8-bit (allowed)": "accepted",
    }
    referee("check", generating.path, expect=0)


def test_a_second_allowance_joins_one_that_was_written_as_a_table(generate_example, tmp_path):
    source = generate_example.copy(tmp_path / "contest").path
    update_settings(source, fidelity={"allow": None})
    names = ["cache-8-bit", "weights-8-bit"]
    allowances = [{"name": name, "error": 0.1, "tail_error": 0.0} for name in names]
    update_settings(source, fidelity={"allow": allowances[:1]})
    assert "[[fidelity.allow]]" in (source / "challenge.toml").read_text()
    update_settings(source, fidelity={"allow": allowances})
    assert [each.name for each in read_challenge(source).fidelity.allow] == names


def request_with(error, tokens):
    def replies(size):
        reply = ReplyError(top=size, largest=size, gap=0, unexplained=0, expected=0, chosen=0)
        return as_errors([reply] * tokens)

    request = SimpleNamespace(prompt_length=0)
    return RequestErrors(
        name=str(error),
        request=request,
        baseline_request=request,
        positions=np.arange(tokens),
        has_reference=np.ones(tokens, bool),
        candidate=replies(error),
        baseline=replies(0),
    )


def test_an_allowance_suffices_in_a_short_scenario_where_the_error_is_larger():
    chat = request_with(0.01, tokens=900)
    long = request_with(0.04, tokens=30)
    allowance = allowance_for("cache-8-bit", [chat, long], parts=[[chat], [long]])
    rule = Budget(extras=[Allowed(top=allowance.error)])
    assert rule.for_a_part().judge([long]).fault is None
    assert allowance.error < 0.04


def test_profile_times_and_traces_each_scenario_and_may_replace_its_own_trace(generating):
    generating.append("def burn(): time.sleep(0.002)")
    generating.on_step("burn()")
    referee("profile", generating.path, expect=0)
    text = referee("profile", generating.path, expect=0).stdout
    timed = re.findall(r"(Scenario \w+)\W+[\d,]+ ms to read .* between tokens ([\d.]+)", text)
    assert [name for name, _ in timed] == [f"Scenario {each.name}" for each in EXAMPLE.scenario]
    assert all(float(milliseconds) >= 1 for _, milliseconds in timed)
    events = json.loads((generating.path / "profile.json").read_text())["traceEvents"]
    assert {each["tid"] for each in events if each["name"] == "burn (runtime.py)"} == {
        1,
        2,
        3,
        4,
        5,
    }


def test_profile_runs_a_command(generating):
    referee("profile", generating.path, "--exec", "exit 7", expect=7)


def test_prepare_estimates_an_official_run(generating):
    text = referee("prepare", generating.path, expect=0).text
    assert re.search(r"referee mutants.*should take about \d+ min", text, re.DOTALL)


@pytest.mark.parametrize(("on_gpu", "goes", "replayed"), [(False, 11, 1), (True, 51, 2)])
def test_the_estimate_counts_both_sides_the_gate_and_the_replay(on_gpu, goes, replayed):
    machine = SimpleNamespace(memory_gb=4, card_memory_gb=None, freezer="signals")
    context = SimpleNamespace(
        challenge=EXAMPLE, on_gpu=on_gpu, machine=machine, spare_cores=(), cold_files=False
    )
    found = survey._ScenarioTimes(
        start_seconds=3,
        go_seconds={each.name: 2 for each in EXAMPLE.scenario},
        pace=Pace(prefill=0.01, decode=0.1),
    )
    starts = 20 + 2 + 2
    tokens_a_go = 1112 + 298
    expected = 3 * starts + 2 * goes * 10 + replayed * goes * tokens_a_go * 0.01
    assert survey._official_seconds(context, found, None) == pytest.approx(expected)


def test_the_limit_on_a_run_has_room_for_a_gpus_longer_sessions():
    size = ModelSize(stored_bytes=60 * 10**9, bits=16, cache_values_per_token=0)
    prefill, decode = size.token_seconds(on_cpu=False)
    session = session_seconds(EXAMPLE, size, "official", on_cpu=False)
    assert session == pytest.approx(5 * (1112 * prefill + 298 * decode))
    assert fitted_limits(EXAMPLE, size, on_cpu=False)["run_seconds"] > 2 * 10 * session


def test_the_given_lengths_become_the_longest_of_the_scenarios(tiny_model, tmp_path):
    flags = ("--example", "generate", "--model", tiny_model, "--defer")
    lengths = ("--prompt-tokens", 128, "--decode-tokens", 32)
    referee("init", tmp_path / "a", *flags, *lengths, expect=0)
    challenge = read_challenge(tmp_path / "a")
    shapes = [scenario.shape for scenario in challenge.scenario]
    assert [shape.prompt_tokens.most for shape in shapes] == [96, 128, 128, 96, 80]
    assert [shape.output_tokens.most for shape in shapes] == [32, 32, 16, 32, 24]
    assert (shapes[2].prompt_tokens.least, challenge.quick.decode_tokens) == (96, 16)
    refused = referee("init", tmp_path / "b", *flags, "--prompt-tokens", 2000, expect=2)
    assert "Lower --prompt-tokens" in refused.stderr


@pytest.mark.parametrize("remedy", ["more text", "a CPU", "fewer repeats"])
def test_each_remedy_for_too_little_hidden_text_works(generate_example, tmp_path, remedy):
    challenge = generate_example.copy(tmp_path / "contest")
    texts = tmp_path / "hidden.txt"
    texts.write_text(hidden.sentence("first", 2000))
    command = ("private", challenge.path, "--private", tmp_path / "store", "--texts", texts)
    said = " ".join(referee(*command, expect=2).stderr.split())
    assert "assumes a GPU, where a session is 5 times as long" in said
    assert "referee private" not in said
    referee(*command, "--defer", expect=2)

    if remedy == "more text":
        missing_kb = int(re.search(r"(\d+) kB more", said)[1])
        more = hidden.sentence("second", 5000)[: 1000 * missing_kb]
        texts.write_text(f"{texts.read_text()} {more}")
    elif remedy == "a CPU":
        challenge.set(worker={"device": re.search(r'worker.device = "(\w+)"', said)[1]})
    else:
        challenge.set(workload={"gpu_repeats": int(re.search(r"gpu_repeats = (\d+)", said)[1])})
    referee(*command, expect=0)
