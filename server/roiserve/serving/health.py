"""Whether the server is fit to be sent calls."""

import asyncio
from collections.abc import Iterable

from roiserve.errors import DeviceFailure


class Health:
    """A model is ready once it has warmed up and can be reached. Failing is for good."""

    def __init__(self, models: Iterable[str]) -> None:
        self._is_warm = dict.fromkeys(models, False)
        self._listening = False
        self.failure: DeviceFailure | None = None
        self.failed = asyncio.Event()
        self.changed = asyncio.Event()
        """For the one reader that mirrors this state, and clears it."""

    def is_live(self) -> bool:
        return self.failure is None

    def is_ready(self, model: str | None = None) -> bool:
        """For one model, or for all."""
        warm = all(self._is_warm.values()) if model is None else self._is_warm[model]
        return warm and self.is_live() and self._listening

    def warmed_up(self, model: str) -> None:
        self._is_warm[model] = True
        self.changed.set()

    def set_listening(self, listening: bool) -> None:
        """False until the port is open, and again from when the server is told to stop."""
        self._listening = listening
        self.changed.set()

    def fail(self, failure: DeviceFailure) -> None:
        self.failure = self.failure or failure
        self.failed.set()
        self.changed.set()
