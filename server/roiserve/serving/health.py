"""Whether the server is fit to be sent calls."""

import asyncio
from collections.abc import Iterable

from roiserve.errors import DeviceFailure


class Health:
    """Models become ready one by one. Stopping and failing are for good."""

    def __init__(self, models: Iterable[str]) -> None:
        self._is_warm = dict.fromkeys(models, False)
        self._stopping = False
        self.failure: DeviceFailure | None = None
        self.failed = asyncio.Event()
        self.changed = asyncio.Event()
        """For the one reader that mirrors this state, and clears it."""

    def is_live(self) -> bool:
        return self.failure is None

    def is_ready(self, model: str | None = None) -> bool:
        """For one model, or for all."""
        warm = all(self._is_warm.values()) if model is None else self._is_warm[model]
        return warm and self.is_live() and not self._stopping

    def warmed_up(self, model: str) -> None:
        self._is_warm[model] = True
        self.changed.set()

    def stop(self) -> None:
        self._stopping = True
        self.changed.set()

    def fail(self, failure: DeviceFailure) -> None:
        self.failure = self.failure or failure
        self.failed.set()
        self.changed.set()
