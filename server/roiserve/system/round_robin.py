"""Fair queuing: callers take turns, however much each has queued."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, Protocol, TypeVar


class HasCaller(Protocol):
    @property
    def caller(self) -> Hashable: ...


_Item = TypeVar("_Item", bound=HasCaller)


class RoundRobinQueue(Generic[_Item]):
    """Waiting items in round-robin order: each caller's oldest, then each one's next, and so on.

    The callers who were served last go behind all others, even those who have come since.
    """

    def __init__(self) -> None:
        self._by_caller: dict[Hashable, dict[_Item, None]] = {}  # both are ordered
        self._served_last: list[Hashable] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, item: _Item) -> bool:
        return item in self._by_caller.get(item.caller, ())

    def __iter__(self) -> Iterator[_Item]:
        self._send_served_to_the_back()
        lines = [iter(line) for line in self._by_caller.values()]
        while lines:
            longer_lines = []
            for line in lines:
                if (item := next(line, None)) is not None:
                    longer_lines.append(line)
                    yield item
            lines = longer_lines

    def add(self, item: _Item) -> None:
        self._by_caller.setdefault(item.caller, {})[item] = None
        self._count += 1

    def discard(self, item: _Item) -> None:
        line = self._by_caller.get(item.caller, {})
        if item in line:
            del line[item]
            self._count -= 1
            if not line:
                del self._by_caller[item.caller]

    def serve(self, items: Iterable[_Item]) -> None:
        """Removes these items, whose callers have now had their turn."""
        self._served_last = []
        for item in items:
            self._served_last.append(item.caller)
            self.discard(item)

    def pop_next_item(self) -> _Item:
        """Removes and returns the first item. There must be one."""
        self._send_served_to_the_back()
        first_line = next(iter(self._by_caller.values()))
        item = next(iter(first_line))
        self.serve([item])
        return item

    def _send_served_to_the_back(self) -> None:
        for caller in self._served_last:
            if caller in self._by_caller:
                self._by_caller[caller] = self._by_caller.pop(caller)
