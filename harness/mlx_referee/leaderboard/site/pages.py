"""Every file of the site, by its path."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
from markupsafe import Markup, escape
from msgspec.structs import asdict

from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.wording import about_folder, change_text, notices, remedy_text
from mlx_referee.errors import UsageError
from mlx_referee.formats.board import BoardRun
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.documents import document_digest, read_document
from mlx_referee.formats.identity import Machine, describe_toolchains
from mlx_referee.formats.public import SCORE_FILE, read_records
from mlx_referee.formats.records import SessionRecord
from mlx_referee.formats.score import Row, Score
from mlx_referee.formats.text import neutralise
from mlx_referee.leaderboard.site.charts import latency_charts, record_chart, run_charts
from mlx_referee.leaderboard.site.explanations import Explainer
from mlx_referee.leaderboard.site.repository import ContestRepository
from mlx_referee.leaderboard.site.skips import skip_reason
from mlx_referee.leaderboard.standings import Listing, Season, Standings, starting_line
from mlx_referee.publish.charts.axes import linear_axis
from mlx_referee.publish.charts.drawing import html_figure
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.templates import Filters, Templates, render

ROWS_A_PAGE = 100
_BADGE_CHARACTER_PIXELS = 6.4
_BADGE_PADDING = 12
_CARD_FILE = "card.json"
_MAX_CARD_BYTES = 1 << 16
_View = Literal["ranks", "runs"]


class Card(msgspec.Struct, frozen=True):
    """What the top page says of one challenge. Each site leaves its own, since they build apart."""

    lede: str
    season: str | None
    record: str | None
    holder: str | None
    entries: int


@dataclass(frozen=True, kw_only=True)
class _Overview:
    """What a season is about, and what it runs on."""

    lede: str
    about: list[Row]
    hardware: str | None


@dataclass(frozen=True)
class Site:
    challenge: Challenge
    standings: Standings
    repository: ContestRepository = field(default_factory=ContestRepository)

    def files(self) -> Iterator[tuple[str, str]]:
        """Yield each page before those that link to it, so a partial site has no dead link."""
        current = self.standings.current
        yield "style.css", _templates().render("site/style.css")
        for season in self.standings.seasons:
            yield from self._season_pages(Explainer(season, current=season is current))
        yield "badge.svg", badge(self.challenge.name, current, self._unit)
        overview = self._overview(current)
        card = self._card(current, overview.lede)
        yield _CARD_FILE, msgspec.json.encode(card).decode()
        if current is None:
            yield "index.html", self._render("empty", overview=overview)
        else:
            explain = Explainer(current, current=True)
            yield "index.html", self._table_page(explain, overview, view="ranks", page=1)

    def _season_pages(self, explain: Explainer) -> Iterator[tuple[str, str]]:
        season = explain.season
        for listing in season.listings.values():
            yield f"runs/{listing.run.id}.html", self._run_page(explain, listing)
        overview = self._overview(season)
        views: tuple[_View, ...] = ("runs", "ranks")
        for view in views:
            last_page = _page_count(_listings_in(season, view))
            for page in range(last_page, 0, -1):
                text = self._table_page(explain, overview, view=view, page=page)
                yield _path(season, view, page), text

    @property
    def _unit(self) -> str:
        return track_of(self.challenge).unit

    def _overview(self, season: Season | None) -> _Overview:
        """Describe a season by its latest runs that tell, or else the challenge as it is now."""
        if season is None:
            about = self._described
            hardware = None
        else:
            latest_first = [listing.run for listing in _listings_in(season, "runs")]
            about = self._first_description(latest_first)
            hardware = _first_hardware(latest_first)
        model = about[0].result if about else "the model"
        lede = f"{track_of(self.challenge).lede} {model}"
        return _Overview(lede=lede, about=about, hardware=hardware)

    def _first_description(self, runs: Sequence[BoardRun]) -> list[Row]:
        for run in runs:
            if about := self._about(run):
                return about
        return []

    def _about(self, run: BoardRun) -> list[Row]:
        """Describe a run by its own rules. An old log has none, so today's serve if they match."""
        if run.about:
            return [Row(fact.name, fact.result) for fact in run.about]
        if run.score and run.score.digests and run.score.digests.challenge == self._digest:
            return self._described
        return []

    @cached_property
    def _described(self) -> list[Row]:
        return track_of(self.challenge).describe(self.challenge)

    @cached_property
    def _digest(self) -> str:
        return document_digest(self.challenge)

    def _card(self, season: Season | None, lede: str) -> Card:
        if season is None:
            return Card(lede=lede, season=None, record=None, holder=None, entries=0)
        return Card(
            lede=lede,
            season=season.name,
            record=_record_text(season, self._unit),
            holder=season.holder.run.origin.author if season.holder else None,
            entries=len(season.ranking),
        )

    def _table_page(
        self, explain: Explainer, overview: _Overview, *, view: _View, page: int
    ) -> str:
        season = explain.season
        listings = _listings_in(season, view)
        rows = listings[(page - 1) * ROWS_A_PAGE : page * ROWS_A_PAGE]
        start = starting_line(self.challenge)
        shown: list[float] = []
        for row in rows:
            if measure := row.measure:
                shown += [measure.low, measure.value, measure.high]
        history = None
        if view == "ranks" and page == 1:
            history = record_chart(season, start, self._unit)
        return self._render(
            view,
            season=season,
            explain=explain,
            view=view,
            rows=rows,
            page=page,
            pages=_page_count(listings),
            axis=linear_axis(shown or [start.value]),
            history=history,
            seasons=self.standings.seasons,
            overview=overview,
        )

    def _run_page(self, explain: Explainer, listing: Listing) -> str:
        score = listing.run.score
        details = _details(score, sessions=()) if score else {"score": None}
        return self._render(
            "run",
            root="../",
            season=explain.season,
            explain=explain,
            listing=listing,
            about=self._about(listing.run),
            **details,
        )

    def _render(self, name: str, root: str = "", **values: Any) -> str:
        return _templates().render(
            f"site/{name}.html",
            root=root,
            name=self.challenge.name,
            challenge=self.challenge,
            repository=self.repository,
            unit=self._unit,
            track=track_of(self.challenge),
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
    """Return what the template of a run's page shows of a score."""
    baseline_name = "Rival" if score.digests and score.digests.rival else "Baseline"
    return {
        "score": score,
        "change": change_text(score),
        "notices": notices(score),
        "remedy": remedy_text(score),
        "rows": track_of(score).summarise(score),
        "charts": list(run_charts(score, baseline_name)),
        "latencies": list(latency_charts(sessions, baseline_name)),
        "provenance": provenance(score),
    }


def _listings_in(season: Season, view: _View) -> Sequence[Listing]:
    """List the ranked entries from the highest score down, or all runs from the latest back."""
    if view == "ranks":
        return sorted(season.ranking, key=_score_of, reverse=True)
    return list(reversed(season.listings.values()))


def _score_of(listing: Listing) -> float:
    return listing.measure.value if listing.measure else 0


def _page_count(listings: Sequence[Listing]) -> int:
    return max(1, math.ceil(len(listings) / ROWS_A_PAGE))


def _path(season: Season, view: _View = "ranks", page: int = 1) -> str:
    name = f"season-{season.number}"
    if view != "ranks":
        name += f"-{view}"
    if page > 1:
        name += f"-{page}"
    return f"{name}.html"


@cache
def _templates() -> Templates:
    # `plain` is for what escaping leaves alone: characters that hide text or reverse it.
    filters: Filters = {
        "plain": neutralise,
        "prose": _prose,
        "when": when,
        "path": _path,
        "figure": "{:.3f}".format,
        "html_figure": html_figure,
        "skip_reason": skip_reason,
    }
    return Templates(filters)


def _prose(text: str) -> Markup:
    """Escape one of the referee's own messages, and set what it has in backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def write_run_page(public_folder: Path, target: Path) -> None:
    """Write the board's page for one run, as a file that needs no other."""
    score = read_document(Score, public_folder / SCORE_FILE)
    sessions = read_records(public_folder).sessions
    page = local_page(score, sessions, about_folder(public_folder))
    try:
        write_atomically(target, page.encode())
    except OSError as error:
        raise UsageError(f"{target}: {error.strerror}. Name a file that can be written.") from None


def provenance(score: Score) -> dict[str, dict[str, str]]:
    """Say where a score came from, in two lists of facts. What is not known is left out."""
    run = {
        "Mode": score.mode,
        "Commit": score.metrics.commit,
        "Started": when(score.metrics.timestamp),
        "Runner": score.runner,
    }
    if estimates := score.estimates:
        run["Sessions"] = f"{estimates.sessions}, {estimates.schedule}"
        if estimates.machines > 1:
            run["Shards"] = str(estimates.machines)
    if machine := score.machine:
        versions = [
            f"{package.replace('_', '-')} {version}"
            for package, version in asdict(machine.versions).items()
        ]
        run["Machine"] = _hardware(machine)
        run["System"] = machine.system
        run["Backend"] = f"{machine.device}, {machine.backend}"
        run["Sandbox"] = machine.sandbox
        run["Versions"] = ", ".join(versions)
        run["Toolchains"] = describe_toolchains(score.toolchains)
    digests = asdict(score.digests) if score.digests else {}
    return {
        "run": {name: value for name, value in run.items() if value},
        "digests": {name.capitalize(): value for name, value in digests.items() if value},
    }


def _first_hardware(runs: Sequence[BoardRun]) -> str | None:
    for run in runs:
        if run.score and run.score.machine:
            machine = run.score.machine
            return f"{_hardware(machine)}; {machine.device}, {machine.backend}"
    return None


def _hardware(machine: Machine) -> str:
    return f"{machine.processor}, {machine.cores} cores, {machine.memory_gb:g} GB"


def when(timestamp: str) -> str:
    return f"{timestamp[:10]} {timestamp[11:16]} UTC"


def _record_text(season: Season, unit: str) -> str | None:
    if season.holder and season.holder.measure:
        return f"{season.holder.measure.value:.3f}{unit}"
    return None


def badge(challenge: str, season: Season | None, unit: str) -> str:
    record = _record_text(season, unit) if season else None
    label = f"{challenge} record"
    message = record or "none yet"
    return render(
        "site/badge.svg",
        {},
        label=label,
        message=message,
        label_width=_badge_width(label),
        message_width=_badge_width(message),
        padding=_BADGE_PADDING,
        held=record is not None,
    )


def _badge_width(text: str) -> int:
    """No font is at hand to measure, so the image makes each text fit the width that is guessed."""
    return round(len(text) * _BADGE_CHARACTER_PIXELS) + _BADGE_PADDING
