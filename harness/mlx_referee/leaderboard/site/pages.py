"""Every file of the site, by its path. A run's page never depends on its rank."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.wording import change_text, notices
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.public import SCORE_FILE, read_records
from mlx_referee.formats.records import SessionRecord
from mlx_referee.formats.score import Score
from mlx_referee.formats.text import neutralise
from mlx_referee.leaderboard.site.charts import latency_charts, record_chart, run_charts, value_axis
from mlx_referee.leaderboard.standings import Listing, Season, Standings, starting_line
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.templates import Templates, render

ROWS_A_PAGE = 100
_CHARACTER_PIXELS, _PADDING = 6.4, 12


@dataclass(frozen=True)
class Site:
    challenge: Challenge
    standings: Standings

    def files(self) -> Iterator[tuple[str, str]]:
        """Yield each page before those that link to it, so a partial site has no dead link."""
        current = self.standings.current
        yield "style.css", _templates().render("site/style.css")
        for season in self.standings.seasons:
            for listing in season.listings.values():
                yield f"runs/{listing.run.id}.html", self._run_page(season, listing)
            runs = list(reversed(season.listings.values()))
            for view, listings in (("runs", runs), ("ranks", season.ranking)):
                for page in range(_page_count(listings), 0, -1):
                    yield _path(season, view, page), self._table(season, view, listings, page)
        yield "badge.svg", badge(self.challenge.name, current, track_of(self.challenge).traits.unit)
        if current is None:
            yield "index.html", self._render("empty", season=None)
        else:
            yield "index.html", self._table(current, "ranks", current.ranking, 1)

    def _table(self, season: Season, view: str, listings: Sequence[Listing], page: int) -> str:
        rows = listings[(page - 1) * ROWS_A_PAGE : page * ROWS_A_PAGE]
        start, unit = starting_line(self.challenge), track_of(self.challenge).traits.unit
        ends = [end for row in rows if row.measure for end in row.measure]
        return self._render(
            view,
            season=season,
            view=view,
            rows=rows,
            page=page,
            pages=_page_count(listings),
            axis=value_axis(ends or [start.value]),
            history=record_chart(season, start, unit) if (view, page) == ("ranks", 1) else None,
            seasons=self.standings.seasons,
            current=season is self.standings.current,
        )

    def _run_page(self, season: Season, listing: Listing) -> str:
        score = listing.run.score
        details = _details(score, ()) if score else {"score": None}
        return self._render("run", root="../", season=season, listing=listing, **details)

    def _render(self, name: str, root: str = "", **values: Any) -> str:
        challenge, traits = self.challenge, track_of(self.challenge).traits
        return _templates().render(
            f"site/{name}.html",
            root=root,
            name=challenge.name,
            lede=traits.lede,
            model=challenge.model.id,
            unit=traits.unit,
            **values,
        )


def local_page(score: Score, sessions: Sequence[SessionRecord]) -> str:
    return _templates().render(
        "site/run.html",
        root=None,
        name=score.challenge,
        unit=track_of(score).traits.unit,
        season=None,
        listing=None,
        **_details(score, sessions),
    )


def directory_page(challenges: Sequence[str]) -> str:
    return _templates().render("site/directory.html", root=None, challenges=challenges)


def _details(score: Score, sessions: Sequence[SessionRecord]) -> dict[str, Any]:
    other = "Rival" if score.digests and score.digests.rival else "Baseline"
    return {
        "score": score,
        "change": change_text(score),
        "notices": notices(score),
        "rows": track_of(score).summarise(score),
        "charts": list(run_charts(score, other)),
        "latencies": list(latency_charts(sessions, other)),
        "provenance": provenance(score),
    }


def _page_count(listings: Sequence[Listing]) -> int:
    return max(1, math.ceil(len(listings) / ROWS_A_PAGE))


def _path(season: Season, view: str = "ranks", page: int = 1) -> str:
    parts = ("season", season.number, view != "ranks" and view, page > 1 and page)
    return "-".join(str(part) for part in parts if part) + ".html"


@cache
def _templates() -> Templates:
    # `plain` is for what escaping leaves alone: characters that hide text or reverse it.
    return Templates({"plain": neutralise, "when": when, "path": _path, "figure": "{:.3f}".format})


def write_run_page(public_folder: Path, target: Path) -> None:
    """Write the board's page for one run, as a file that needs no other."""
    score = read_document(Score, public_folder / SCORE_FILE)
    page = local_page(score, read_records(public_folder).sessions)
    try:
        write_atomically(target, page.encode())
    except OSError as error:
        raise UsageError(f"{target}: {error.strerror}. Name a file that can be written.") from None


def provenance(score: Score) -> dict[str, dict[str, str]]:
    estimates, machine = score.estimates, score.machine
    run = {
        "Mode": score.mode,
        "Started": when(score.metrics.timestamp),
        "Runner": score.runner,
        "Sessions": estimates and f"{estimates.sessions}, {estimates.schedule}",
        "Shards": str(estimates.machines) if estimates and estimates.machines > 1 else None,
    }
    if machine is not None:
        versions = asdict(machine.versions).items()
        run |= {
            "Machine": f"{machine.processor}, {machine.cores} cores, {machine.memory_gb:g} GB",
            "System": machine.system,
            "Backend": f"{machine.device}, {machine.backend}",
            "Sandbox": machine.sandbox,
            "Versions": ", ".join(
                f"{name.replace('_', '-')} {number}" for name, number in versions
            ),
        }
    digests = {"commit": score.metrics.commit, **(asdict(score.digests) if score.digests else {})}
    return {
        "run": {name: value for name, value in run.items() if value},
        "digests": {name.capitalize(): value for name, value in digests.items() if value},
    }


def when(timestamp: str) -> str:
    return f"{timestamp[:10]} {timestamp[11:16]} UTC"


def badge(challenge: str, season: Season | None, unit: str) -> str:
    measure = season.holder.measure if season and season.holder else None
    texts = (f"{challenge} record", f"{measure.value:.3f}{unit}" if measure else "none yet")
    # No font is at hand to measure, so the image makes each text fit the width that is guessed.
    left, right = (round(len(text) * _CHARACTER_PIXELS) + _PADDING for text in texts)
    return render(
        "site/badge.svg", {}, texts=texts, left=left, right=right, pad=_PADDING, held=bool(measure)
    )
