"""Every file of the site, by its path."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import msgspec
from markupsafe import Markup, escape
from msgspec.structs import asdict

from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.wording import about_folder, change_text, notices, remedy_text
from mlx_referee.errors import UsageError
from mlx_referee.formats.board import BoardRun
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.documents import document_digest, read_document
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.public import SCORE_FILE, read_records
from mlx_referee.formats.records import SessionRecord
from mlx_referee.formats.score import Row, Score
from mlx_referee.formats.text import neutralise
from mlx_referee.leaderboard.site.charts import latency_charts, record_chart, run_charts, value_axis
from mlx_referee.leaderboard.site.explanations import Explainer
from mlx_referee.leaderboard.standings import Listing, Season, Standings, starting_line
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.templates import Filters, Templates, render

ROWS_A_PAGE = 100
_CHARACTER_PIXELS, _PADDING = 6.4, 12
_CARD_FILE, _MAX_CARD_BYTES = "card.json", 1 << 16


class Card(msgspec.Struct, frozen=True):
    """What the top page says of one challenge. Each site leaves its own, since they build apart."""

    lede: str
    season: str | None
    record: str | None
    holder: str | None
    entries: int


@dataclass(frozen=True)
class Site:
    challenge: Challenge
    standings: Standings
    repository: str | None = None

    def files(self) -> Iterator[tuple[str, str]]:
        """Yield each page before those that link to it, so a partial site has no dead link."""
        current = self.standings.current
        yield "style.css", _templates().render("site/style.css")
        for season in self.standings.seasons:
            explain, contest = Explainer(season, season is current), self._contest(season)
            for listing in season.listings.values():
                yield f"runs/{listing.run.id}.html", self._run_page(explain, listing)
            runs = list(reversed(season.listings.values()))
            for view, listings in (("runs", runs), ("ranks", season.ranking)):
                for page in range(_page_count(listings), 0, -1):
                    text = self._table(explain, contest, view, listings, page)
                    yield _path(season, view, page), text
        yield "badge.svg", badge(self.challenge.name, current, track_of(self.challenge).unit)
        contest = self._contest(current)
        yield _CARD_FILE, msgspec.json.encode(self._card(current, contest["lede"])).decode()
        if current is None:
            yield "index.html", self._render("empty", **contest)
        else:
            explain = Explainer(current, current=True)
            yield "index.html", self._table(explain, contest, "ranks", current.ranking, 1)

    def _contest(self, season: Season | None) -> dict[str, Any]:
        """Say what a season is about and what it runs on, by its latest runs that tell."""
        runs = [item.run for item in reversed(season.listings.values())] if season else []
        about = next(filter(None, map(self._about, runs)), []) if season else self._described
        machine = next((run.score.machine for run in runs if run.score and run.score.machine), None)
        model = about[0].result if about else "the model"
        return {
            "lede": f"{track_of(self.challenge).lede} {model}",
            "about": about,
            "hardware": machine and f"{_hardware(machine)}; {machine.device}, {machine.backend}",
        }

    def _about(self, run: BoardRun) -> list[Row]:
        """Describe a run by its own rules. An old log has none, so today's serve if they match."""
        if run.about:
            return [Row(fact.name, fact.result) for fact in run.about]
        digests = run.score.digests if run.score else None
        return self._described if digests and digests.challenge == self._digest else []

    @cached_property
    def _described(self) -> list[Row]:
        return track_of(self.challenge).describe(self.challenge)

    @cached_property
    def _digest(self) -> str:
        return document_digest(self.challenge)

    def _card(self, season: Season | None, lede: str) -> Card:
        holder, unit = season.holder if season else None, track_of(self.challenge).unit
        return Card(
            lede=lede,
            season=season.name if season else None,
            record=f"{holder.measure.value:.3f}{unit}" if holder and holder.measure else None,
            holder=holder.run.origin.author if holder else None,
            entries=len(season.ranking) if season else 0,
        )

    def _table(
        self,
        explain: Explainer,
        contest: dict[str, Any],
        view: str,
        listings: Sequence[Listing],
        page: int,
    ) -> str:
        season, rows = explain.season, listings[(page - 1) * ROWS_A_PAGE : page * ROWS_A_PAGE]
        start, unit = starting_line(self.challenge), track_of(self.challenge).unit
        ends = [end for row in rows if row.measure for end in row.measure]
        return self._render(
            view,
            season=season,
            explain=explain,
            view=view,
            rows=rows,
            page=page,
            pages=_page_count(listings),
            axis=value_axis(ends or [start.value]),
            history=record_chart(season, start, unit) if (view, page) == ("ranks", 1) else None,
            seasons=self.standings.seasons,
            **contest,
        )

    def _run_page(self, explain: Explainer, listing: Listing) -> str:
        score = listing.run.score
        return self._render(
            "run",
            root="../",
            season=explain.season,
            explain=explain,
            listing=listing,
            about=self._about(listing.run),
            **(_details(score, ()) if score else {"score": None}),
        )

    def _render(self, name: str, root: str = "", **values: Any) -> str:
        return _templates().render(
            f"site/{name}.html",
            root=root,
            name=self.challenge.name,
            challenge=self.challenge,
            repository=self.repository,
            unit=track_of(self.challenge).unit,
            par=track_of(self.challenge).par,
            **values,
        )


def local_page(score: Score, sessions: Sequence[SessionRecord], about: Sequence[Row]) -> str:
    return _templates().render(
        "site/run.html",
        root=None,
        name=score.challenge,
        unit=track_of(score).unit,
        season=None,
        listing=None,
        about=about,
        **_details(score, sessions),
    )


def directory_page(root: Path, challenges: Sequence[str]) -> str:
    cards = {name: _read_card(root / name / _CARD_FILE) for name in challenges}
    return _templates().render("site/directory.html", root=None, cards=cards)


def _read_card(path: Path) -> Card | None:
    """Read a card. A site that an older release built has none until it is built again."""
    with suppress(OSError, ValueError, msgspec.DecodeError), path.open("rb") as file:
        return msgspec.json.decode(file.read(_MAX_CARD_BYTES), type=Card)
    return None


def _details(score: Score, sessions: Sequence[SessionRecord]) -> dict[str, Any]:
    other = "Rival" if score.digests and score.digests.rival else "Baseline"
    return {
        "score": score,
        "change": change_text(score),
        "notices": notices(score),
        "remedy": remedy_text(score),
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
    filters: Filters = {
        "plain": neutralise,
        "prose": _prose,
        "when": when,
        "path": _path,
        "figure": "{:.3f}".format,
    }
    return Templates(filters)


def _prose(text: str) -> Markup:
    """Escape one of the referee's own messages, and set what it has in backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def write_run_page(public_folder: Path, target: Path) -> None:
    """Write the board's page for one run, as a file that needs no other."""
    score = read_document(Score, public_folder / SCORE_FILE)
    page = local_page(score, read_records(public_folder).sessions, about_folder(public_folder))
    try:
        write_atomically(target, page.encode())
    except OSError as error:
        raise UsageError(f"{target}: {error.strerror}. Name a file that can be written.") from None


def provenance(score: Score) -> dict[str, dict[str, str]]:
    estimates, machine = score.estimates, score.machine
    run = {
        "Mode": score.mode,
        "Commit": score.metrics.commit,
        "Started": when(score.metrics.timestamp),
        "Runner": score.runner,
        "Sessions": estimates and f"{estimates.sessions}, {estimates.schedule}",
        "Shards": str(estimates.machines) if estimates and estimates.machines > 1 else None,
    }
    if machine is not None:
        versions = asdict(machine.versions).items()
        run |= {
            "Machine": _hardware(machine),
            "System": machine.system,
            "Backend": f"{machine.device}, {machine.backend}",
            "Sandbox": machine.sandbox,
            "Versions": ", ".join(
                f"{name.replace('_', '-')} {number}" for name, number in versions
            ),
        }
    digests = asdict(score.digests) if score.digests else {}
    return {
        "run": {name: value for name, value in run.items() if value},
        "digests": {name.capitalize(): value for name, value in digests.items() if value},
    }


def _hardware(machine: Machine) -> str:
    return f"{machine.processor}, {machine.cores} cores, {machine.memory_gb:g} GB"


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
