"""The `Scheduler` as a front end sees it."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from roiserve.core.health import Health
from roiserve.core.jobs import Job, JobResult
from roiserve.front_ends.arena import Arena
from roiserve.front_ends.channel import Channel
from roiserve.front_ends.messages import CancelJob, Done, Failed, ReleaseVersion, State, SubmitJob
from roiserve.scheduler.interface import ModelVersion
from roiserve.service.shared_counters import SharedCounters

# While more images are being decoded, a job waits a moment to share their message.
_MAX_DELAY_SECONDS, _JOBS_PER_MESSAGE = 0.005, 8
_VersionKey = tuple[str, int]


class _PendingJob(NamedTuple):
    result: asyncio.Future[JobResult]
    version: ModelVersion
    offset: int


class RemoteScheduler:
    """Mirrors the scheduler's models and health, and sends it the jobs."""

    def __init__(self, channel: Channel, arena: Arena, counters: SharedCounters) -> None:
        self.health = Health()
        self.model_names: Sequence[str] = ()
        self.default_model: str | None = None
        self.broken_model_names: Sequence[str] = ()
        self._channel, self._arena, self._counters = channel, arena, counters
        self._current: dict[str, ModelVersion] = {}
        self._leased: dict[_VersionKey, ModelVersion] = {}
        self._reference_counts = Counter[_VersionKey]()
        self._numbers = itertools.count()
        self._pending: dict[int, _PendingJob] = {}

    def apply_state(self, state: State) -> None:
        self._current = {version.name: version for version in state.versions}
        self._leased |= {(version.name, version.number): version for version in state.versions}
        self.model_names, self.broken_model_names = tuple(self._current), state.broken
        self.default_model = state.default
        self._counters.slots.update(state.slots)
        for key in list(self._leased):
            self._release_if_unused(key)
        if state.failure:
            self.health.fail(state.failure)
        self.health.set_has_models(bool(state.versions))
        self.health.set_listening(state.is_listening)

    def finish(self, outcome: Done | Failed) -> None:
        result, version, offset = self._pending.pop(outcome.number)
        self._arena.free(offset)
        if result.cancelled():
            return
        if isinstance(outcome, Done):
            result.set_result(outcome.unpack(version))
        else:
            result.set_exception(outcome.error)

    def version(self, model: str) -> ModelVersion:
        return self._current[model]

    @contextmanager
    def lease_version(self, model: str) -> Iterator[ModelVersion]:
        version = self._current[model]
        key = (model, version.number)
        self._reference_counts[key] += 1
        try:
            yield version
        finally:
            self._reference_counts[key] -= 1
            self._release_if_unused(key)

    def expected_seconds(self, model: str, ahead: int) -> float:
        return (ahead + 1) * self._counters.seconds_per_image(model) if ahead else 0.0

    def images_in_engine(self, model: str) -> int:
        """Always 0 in a front end. The scheduler's process takes them off the total."""
        return 0

    async def run(self, job: Job) -> JobResult:
        number, offset = next(self._numbers), self._arena.store(job.image.pixels)
        result = asyncio.Future[JobResult]()
        self._pending[number] = _PendingJob(result, self._leased[job.model, job.version], offset)
        are_more_coming = self._reference_counts.total() > len(self._pending)
        may_wait = are_more_coming and self._channel.unsent + 1 < _JOBS_PER_MESSAGE
        self._channel.send(
            SubmitJob.pack(number, job, offset), _MAX_DELAY_SECONDS if may_wait else 0
        )
        del job  # its pixels are in the arena, and admission counts one copy
        try:
            return await result
        finally:
            if result.cancelled():
                self._channel.send(CancelJob(number))
            del result  # or an error's traceback would hold the image in a cycle

    def _release_if_unused(self, key: _VersionKey) -> None:
        model, number = key
        current = self._current.get(model)
        if not self._reference_counts[key] and not (current and current.number == number):
            del self._leased[key], self._reference_counts[key]
            self._channel.send(ReleaseVersion(model, number))
