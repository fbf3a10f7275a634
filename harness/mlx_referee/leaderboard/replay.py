"""From the whole log to its seasons."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from msgspec.structs import replace

from mlx_referee.errors import UsageError
from mlx_referee.formats.board import BoardRun, Conditions, Event, Origin
from mlx_referee.leaderboard.ledger import Ledger
from mlx_referee.leaderboard.standings import Season, Standings


def replay(log: Sequence[Event]) -> Standings:
    runs = [event for event in log if isinstance(event, BoardRun)]
    conditions = dict(_seasons_of(list({run.id: run for run in runs}.values())))
    accounts = {r.origin.author.casefold(): r.origin.account for r in runs if r.origin.account}
    ledgers: dict[Conditions, Ledger] = {}
    names: dict[Conditions, str] = {}
    homes: dict[str, Ledger] = {}
    for event in log:
        if isinstance(event, BoardRun):
            if (key := conditions[event.id]) not in ledgers:
                ledgers[key] = Ledger(key.baseline)
                names[key] = event.season.strip() or f"Season {len(ledgers)}"
            homes[event.id] = ledgers[key]
            ledgers[key].add(event, _identity(event.origin, accounts))
        elif event.id in homes:
            homes[event.id].rule(event)
        else:
            raise UsageError(f"The log rules on {event.id}, but lacks that run. Restore its file.")

    seasons: list[Season] = []
    uses: Counter[str] = Counter()
    for key, ledger in ledgers.items():
        uses[name := names[key]] += 1
        name = name if uses[name] == 1 else f"{name} ({uses[name]})"
        seasons.append(
            Season(len(seasons) + 1, name, key, *ledger.listings(), tuple(ledger.reigns))
        )
    return Standings(tuple(seasons))


def _seasons_of(runs: Sequence[BoardRun]) -> Iterator[tuple[str, Conditions]]:
    """A run whose runner is unknown joins the last season that it fits, or else the next."""
    known = [run.conditions for run in runs if run.conditions.runner is not None]
    nearest = {replace(season, runner=None): season for season in reversed(known)}
    for run in runs:
        if run.conditions.runner is not None:
            nearest[replace(run.conditions, runner=None)] = run.conditions
        yield run.id, nearest.get(run.conditions, run.conditions)


def _identity(origin: Origin, accounts: dict[str, int]) -> Hashable:
    """A new login is not a new author, and nor is the same one typed by a maintainer."""
    login = origin.author.casefold()
    return origin.account or accounts.get(login, login)
