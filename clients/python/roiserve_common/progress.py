"""Progress bars. They go to standard error, and only if that is a terminal."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

_Item = TypeVar("_Item")


def progress_bar(enabled: bool = True) -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    is_shown = enabled and console.is_terminal
    console.quiet = not is_shown  # in an older Rich, even a bar that is off ends with a blank line
    return Progress(console=console, transient=True, redirect_stdout=False, disable=not is_shown)


def track_progress(items: Iterable[_Item], total: int, description: str) -> Iterator[_Item]:
    with progress_bar() as bar:
        yield from bar.track(items, total, description=description)
