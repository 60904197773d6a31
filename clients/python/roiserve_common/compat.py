"""What Python 3.9 lacks. The client runs there, since old training environments need it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def pairwise(items: Sequence[_Item]) -> Iterator[tuple[_Item, _Item]]:
    return zip(items, items[1:])
