"""Runs a function on several items at a time, in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")


@contextmanager
def thread_pool(threads: int) -> Iterator[Executor]:
    """After an error or Ctrl-C it does not wait for its calls, which may be waiting too."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_in_order(
    pool: Executor, function: Callable[[_Item], _Value], items: Iterable[_Item], ahead: int
) -> Generator[_Value, None, None]:
    """Unlike `Executor.map`, this takes only `ahead` items beyond those that it has answered.

    If `items` raises an error, the items before it are answered first.
    """
    waiting: deque[Future[_Value]] = deque()
    source_errors: list[Exception] = []

    def until_error() -> Iterator[_Item]:
        try:
            yield from items
        except Exception as error:
            source_errors.append(error)

    try:
        for item in until_error():
            waiting.append(pool.submit(function, item))
            while waiting and (len(waiting) >= ahead or waiting[0].done()):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
    if source_errors:
        raise source_errors[0]
