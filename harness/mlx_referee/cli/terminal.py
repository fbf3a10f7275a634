"""Progress and messages on stderr, results on stdout. No text is ever read as markup."""

import logging
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING

from mlx_referee.compare.rounding import duration
from mlx_referee.errors import Code, Exit
from mlx_referee.formats.text import neutralise
from mlx_referee.progress import Progress

if TYPE_CHECKING:  # rich loads on first use, so a command that only prints does not wait for it
    from rich.console import Console
    from rich.live import Live
    from rich.table import Table

REDRAW_SECONDS = 0.25
LOG_SECONDS = 20
STYLES = {
    "passed": "green",
    "ok": "green",
    "failed": "bold red",
    "incomplete": "bold yellow",
    "warning": "bold yellow",
    "skipped": "dim",
}
EXIT_BY_STATUS = {"passed": Exit.PASSED, "failed": Exit.FAILED, "incomplete": Exit.INCOMPLETE}
_MAX_QUOTED_LINE = 2000
_MAX_MESSAGE = 20_000


class Terminal(Progress):
    """A live bar on a terminal, a line now and then in a log. No thread, which would be noise."""

    def __init__(self) -> None:
        self._live: Live | None = None
        self._concealed = False
        self._title = ""
        self._total: float | None = None
        self._done = 0.0
        self._estimate = ""
        self._began_at = 0.0
        self._shown_at = 0.0

    @cached_property
    def out(self) -> "Console":
        return _console(stderr=False)

    @cached_property
    def _err(self) -> "Console":
        return _console(stderr=True)

    def stage(self, title: str, total: float | None = None) -> None:
        self.end_stage()
        self._title = title
        self._total = total
        self._done = 0.0
        self._estimate = ""
        self._began_at = monotonic()
        self._shown_at = self._began_at
        logging.getLogger(__name__).debug("%s", title)
        if self._err.is_interactive:
            from rich.live import Live

            self._live = Live(self._bar(), console=self._err, auto_refresh=False, transient=True)
            self._live.start(refresh=True)
        else:
            self._say(f"{title} ...")

    def advance(self, units: float) -> None:
        self._done += units
        interval = REDRAW_SECONDS if self._live else LOG_SECONDS
        if monotonic() - self._shown_at < interval:
            return
        self._shown_at = monotonic()
        if self._live:
            self._live.update(self._bar(), refresh=True)
        elif not self._concealed:
            outlook = self._outlook()
            if outlook:
                self._say(f"  {outlook}")

    def estimate(self, text: str) -> None:
        if not self._estimate:
            self._shown_at = -math.inf  # the first one is shown at once
        self._estimate = text

    def conceal(self) -> None:
        self._concealed = True
        for name in ("isolation", "measure"):  # how many workers started would say it too
            logging.getLogger(f"mlx_referee.{name}").setLevel(logging.WARNING)

    def show_log(self) -> None:
        """Print the package's own log, and no library's: those can hold secrets."""
        logger = logging.getLogger("mlx_referee")
        logger.handlers = [_LogHandler(self)]
        logger.propagate = False
        logger.setLevel(logging.DEBUG)

    def end_stage(self) -> None:
        if self._live:
            self._live.stop()
            self._say(f"{self._title}: {duration(monotonic() - self._began_at)}", "dim")
        self._live = None
        self._total = None

    def note(self, text: str) -> None:
        self.end_stage()
        self._say(text)

    def warn(self, text: str) -> None:
        self._say(f"WARNING: {text}", STYLES["warning"])

    def quote(self, title: str, text: str) -> None:
        self.note(title)
        for line in _quoted(neutralise(text, len(text))).split("\n"):
            self._say(line[:_MAX_QUOTED_LINE])

    def error(self, text: str) -> None:
        self.end_stage()
        self._say(f"error: {text}", "red")

    def explain(
        self, code: Code, detail: str | None, console: "Console | None" = None, remedy: str = ""
    ) -> None:
        """Say what went wrong, whose fault it is, and what to try."""
        self.end_stage()
        status = "failed" if code.exit is Exit.FAILED else "incomplete"
        self._say(f"{status.capitalize()} ({code}). {code.meaning}", STYLES[status], console)
        if detail:
            self._say(_quoted(neutralise(detail)), console=console)
        self._say(remedy or code.remedy, console=console)

    def table(self, rows: Iterable[tuple[str, str, str | None]]) -> None:
        """Print rows of a name, a text, and a state such as "passed" if the row has one."""
        from rich import box
        from rich.table import Table
        from rich.text import Text

        self.end_stage()
        table = Table(box=box.ROUNDED, show_header=False)
        for name, text, state in rows:
            cells: list[Text | str] = [Text(name, "bold"), neutralise(text)]
            if state:
                cells.append(Text(state, STYLES.get(state, "bold")))
            table.add_row(*cells)
        self.out.print(table)

    def grid(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        from rich import box
        from rich.table import Table

        table = Table(*header, box=box.ROUNDED)
        for row in rows:
            cells = [neutralise(cell) for cell in row]
            table.add_row(*cells)
        self.out.print(table)

    def say(self, text: str, style: str = "") -> None:
        """Print a line of a result."""
        self._say(text, style, self.out)

    def show_captured(self, text: str) -> None:
        """Print what `out.capture()` held back. It has been neutralised and styled already."""
        from rich.segment import Segment, Segments

        self.out.print(Segments([Segment(text)]), crop=False)

    def say_quoting(self, title: str, text: str) -> None:
        self.say(title, "bold")
        self.say(_quoted(neutralise(text)))

    def _say(self, text: str, style: str = "", console: "Console | None" = None) -> None:
        console = console or self._err
        # No wrapping: it could move a stranger's words to the start of a line.
        console.print(neutralise(text, _MAX_MESSAGE), style=style, soft_wrap=True)

    def _bar(self) -> "Table":
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(self._total, self._done, width=16) if self._total else "..."
        row.add_row(self._title, bar, self._outlook())
        return row

    def _outlook(self) -> str:
        """Say how much of the stage is done and how long is left, if that is known."""
        if not self._total or not self._done:
            return ""
        share = min(self._done / self._total, 1)
        left = (monotonic() - self._began_at) * (1 - share) / share
        outlook = f"{share:.0%}, about {duration(left)} left"
        return f"{outlook}; {self._estimate}" if self._estimate else outlook


class _LogHandler(logging.Handler):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        seconds = record.relativeCreated / 1e3
        name = record.name.removeprefix("mlx_referee.")
        self._terminal._say(f"debug {seconds:.2f} s {name}: {record.getMessage()}", "dim")


def _quoted(text: str) -> str:
    return "\n".join(f"  | {line}" for line in text.split("\n"))


def _console(stderr: bool) -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)
