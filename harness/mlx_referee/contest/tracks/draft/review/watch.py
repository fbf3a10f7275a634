"""Watches which files are opened. Linux's inotify reports them, outside the sandbox's reach."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def watching(paths: Mapping[str, Path]) -> Iterator[Callable[[], frozenset[str] | None]]:
    """Yield a function that names the files opened so far, or returns None if that is unknown."""
    if sys.platform != "linux":
        yield lambda: None
        return
    from inotify_simple import Event, INotify, flags

    names_by_watch: defaultdict[int, list[str]] = defaultdict(list)  # hard links share a watch
    events: list[Event] = []

    def opened_so_far() -> frozenset[str] | None:
        events.extend(inotify.read(timeout=0))
        opened = set()
        for event in events:
            if event.mask & flags.Q_OVERFLOW:
                return None
            if event.mask & flags.OPEN:
                opened.update(names_by_watch[event.wd])
        return frozenset(opened)

    with ExitStack() as stack:
        try:
            inotify = stack.enter_context(INotify())
            for name, path in paths.items():
                # One shot each, so that a server cannot flood the queue to hide an opening.
                watch = inotify.add_watch(path, flags.OPEN | flags.ONESHOT)
                names_by_watch[watch].append(name)
        except OSError:  # the user has no watches left
            yield lambda: None
        else:
            yield opened_so_far
