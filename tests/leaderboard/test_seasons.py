from msgspec.structs import replace

from mlx_referee.formats.identity import ToolchainVersion
from mlx_referee.leaderboard.ledger import replay
from mlx_referee.leaderboard.seasons import rules_digest
from support.board import SEASON, Log
from support.records import CHALLENGE, HASH


def built_with(log, version):
    run = log.run(f"entry {len(log)}", 1.2)
    toolchains = (ToolchainVersion(name="cc", version=version),)
    log[-1] = replace(log[-1], score=replace(log[-1].score, toolchains=toolchains))
    return run


def test_a_changed_toolchain_starts_a_season_which_runs_without_a_result_join():
    log = Log()
    first = [log.lost("lost"), built_with(log, "12.2"), built_with(log, "12.2")]
    first.append(log.lost("not started", conditions=SEASON))
    second = [built_with(log, "13.1"), log.lost("lost again")]
    second.append(log.lost("not started either", conditions=SEASON))
    assert [list(season.listings) for season in replay(log).seasons] == [first, second]


def test_naming_a_toolchain_starts_a_season_and_the_files_new_version_does_not():
    older = replace(CHALLENGE, schema_version=2)
    newer = replace(CHALLENGE, schema_version=3)
    building = replace(newer, worker=replace(newer.worker, toolchains=("cc",)))
    before, after, with_compiler = (
        rules_digest(each, HASH, 3) for each in (older, newer, building)
    )
    assert before == after != with_compiler
