"""Runs a job's work on threads, so that the main one is free to write parts and to be stopped."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, Queue
from typing import NamedTuple, TypeVar

_Item = TypeVar("_Item")
_MAX_WAITING = 256
_TICK_SECONDS, _TIDYING_SECONDS = 0.25, 2.0


class _End(NamedTuple):
    error: BaseException | None


@contextmanager
def interleaved(
    sources: Sequence[Iterable[_Item]], interrupt: Callable[[], None]
) -> Iterator[Iterator[_Item | None]]:
    """The items of all the sources as they come, with None whenever none has come for a moment.

    The first error ends them all. At the block's end, `interrupt` should end the sources' waits.
    """
    waiting: Queue[_Item | _End] = Queue(_MAX_WAITING)
    stopped = threading.Event()

    def drain(source: Iterable[_Item]) -> None:
        try:
            for item in source:
                waiting.put(item)
                if stopped.is_set():
                    return
        except BaseException as error:
            waiting.put(_End(error))
        else:
            waiting.put(_End(None))

    def items() -> Iterator[_Item | None]:
        running = len(sources)
        while running:
            item = None
            with suppress(Empty):
                item = waiting.get(timeout=_TICK_SECONDS)
            if not isinstance(item, _End):
                yield item
            elif item.error:
                raise item.error
            else:
                running -= 1

    threads = [threading.Thread(target=drain, args=[one], daemon=True) for one in sources]
    for thread in threads:
        thread.start()
    try:
        yield items()
    finally:
        stopped.set()
        interrupt()
        deadline = time.monotonic() + _TIDYING_SECONDS  # in which to remove their downloads
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
