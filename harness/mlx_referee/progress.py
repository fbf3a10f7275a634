"""How long-running code tells the user what is happening."""


class Progress:
    """The interface, and also the silent implementation. Callers pass only trusted text."""

    def stage(self, title: str, total: float | None = None) -> None:
        """Begin a stage of `total` units of work, ending the one before."""

    def advance(self, units: float) -> None:
        """Count finished work. Never call this while a worker's clock runs."""

    def estimate(self, text: str) -> None:
        """Show what the stage has found so far, in place of what it had found before."""

    def conceal(self) -> None:
        """From now on, log no amounts: they would say where on hidden data a worker was."""

    def note(self, text: str) -> None:
        """State a fact."""

    def quote(self, title: str, text: str) -> None:
        """Show text that a stranger wrote. Only this method may be given any."""

    def warn(self, text: str) -> None:
        """State something that the user should act on."""
