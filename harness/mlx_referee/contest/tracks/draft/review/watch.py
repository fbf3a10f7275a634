"""Which files a sandboxed process opens. The kernel reports it, outside the sandbox's reach."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def watching(paths: Mapping[str, Path]) -> Iterator[Callable[[], frozenset[str] | None]]:
    """Yield a function that names the files opened so far, or returns None if that is unknown.

    Linux's inotify reports them, outside the sandbox's reach.
    """
    if sys.platform != "linux":
        yield lambda: None
        return
    from inotify_simple import Event, INotify, flags

    names = defaultdict(list)  # hard links share a watch
    events: list[Event] = []

    def opened() -> frozenset[str] | None:
        events.extend(inotify.read(timeout=0))
        if any(event.mask & flags.Q_OVERFLOW for event in events):
            return None
        return frozenset(name for e in events if e.mask & flags.OPEN for name in names[e.wd])

    with ExitStack() as stack:
        try:
            inotify = stack.enter_context(INotify())
            for name, path in paths.items():
                # One shot each, so that a server cannot flood the queue to hide an opening.
                names[inotify.add_watch(path, flags.OPEN | flags.ONESHOT)].append(name)
        except OSError:  # the user has no watches left
            yield lambda: None
        else:
            yield opened
