"""Whether the server is fit to be sent calls."""

import asyncio
from collections.abc import Callable

from roiserve.core.errors import DeviceFailure


class Health:
    """The server's liveness and readiness.

    A model is served only once it has warmed up, so all are ready or none is. A server with no
    model is not ready. Failing is final.
    """

    def __init__(self) -> None:
        self._listening, self._has_front_ends, self._has_models = False, True, False
        self._stuck: set[str] = set()
        self.failure: DeviceFailure | None = None
        self.failed = asyncio.Event()
        self.subscribers: list[Callable[[], None]] = []
        """Each is called when readiness changes, and when a model comes, changes or goes."""

    def is_live(self) -> bool:
        return self.failure is None and not self._stuck

    def is_ready(self) -> bool:
        return self._listening and self._has_front_ends and self._has_models and self.is_live()

    def set_listening(self, listening: bool) -> None:
        """False until the ports are open, and again from when the server is told to stop."""
        self._listening = listening
        self.notify()

    def set_has_front_ends(self, has_front_ends: bool) -> None:
        """False while every front end is being replaced."""
        self._has_front_ends = has_front_ends
        self.notify()

    def set_has_models(self, has_models: bool) -> None:
        """False until a model has loaded, and again once the last has been removed."""
        self._has_models = has_models
        self.notify()

    def set_stuck(self, part: str, stuck: bool) -> None:
        """Whether a pool of threads, or a port, has stopped making progress. It may yet recover."""
        (self._stuck.add if stuck else self._stuck.discard)(part)
        self.notify()

    def fail(self, failure: DeviceFailure) -> None:
        self.failure = self.failure or failure
        self.failed.set()
        self.notify()

    def notify(self) -> None:
        for subscriber in self.subscribers:
            subscriber()
