"""Every file of the site, by its path. Pure, and a run's page never depends on its rank."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.wording import change_text, notices
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.records import SessionRecord
from mlx_referee.formats.score import Row, Score
from mlx_referee.formats.text import neutralise
from mlx_referee.leaderboard.comparison import starting_line
from mlx_referee.leaderboard.site.badge import badge
from mlx_referee.leaderboard.site.charts import value_axis
from mlx_referee.leaderboard.site.plots import latency_charts, record_chart, run_charts
from mlx_referee.leaderboard.site.provenance import provenance, when
from mlx_referee.leaderboard.standings import Listing, Season, Standings
from mlx_referee.storage.templates import Templates

ROWS_A_PAGE = 100


@dataclass(frozen=True)
class Site:
    challenge: Challenge
    standings: Standings
    summarise: Callable[[Score], Sequence[Row]]

    def files(self) -> Iterator[tuple[str, str]]:
        """Each page comes before those that link to it, so a site half written has no dead link."""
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
        details = _details(score, self.summarise(score), ()) if score else {"score": None}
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


def local_page(score: Score, rows: Sequence[Row], sessions: Sequence[SessionRecord]) -> str:
    return _templates().render(
        "site/run.html",
        root=None,
        name=score.challenge,
        unit=track_of(score).traits.unit,
        season=None,
        listing=None,
        **_details(score, rows, sessions),
    )


def directory_page(challenges: Sequence[str]) -> str:
    return _templates().render("site/directory.html", root=None, challenges=challenges)


def _details(
    score: Score, rows: Sequence[Row], sessions: Sequence[SessionRecord]
) -> dict[str, Any]:
    other = "Rival" if score.digests and score.digests.rival else "Baseline"
    return {
        "score": score,
        "change": change_text(score),
        "notices": notices(score),
        "rows": rows,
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
