"""Which of a model's waiting images go next. Plain logic: the clock is passed in.

There is no timer. A free engine takes what is waiting, so batches grow with the load and a lone
request does not wait for company. Callers take turns, each with its oldest request. Under overload
that is the one about to expire, so taking it blindly would answer nobody in time. Hence the two
estimates here.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Generic, Protocol, TypeVar

from roiserve.system.round_robin import HasCaller, RoundRobinQueue

_MARGIN = 1.25
_DECAY = 0.8
_IDLE_SECONDS = 1.0


class Queued(HasCaller, Protocol):
    """What the queue needs to know of a job."""

    queued_at: float
    deadline: float

    @property
    def shape(self) -> Hashable:
        """What the jobs of one batch must share."""


_Job = TypeVar("_Job", bound=Queued)


class _SecondsPerImage:
    """A moving average over the last few batches. It is zero until there has been one."""

    def __init__(self) -> None:
        self._seconds = self._images = self.mean = 0.0

    def add(self, seconds: float, images: int) -> None:
        self._seconds = _DECAY * self._seconds + seconds
        self._images = _DECAY * self._images + images
        self.mean = self._seconds / self._images

    def halve(self) -> None:
        self._seconds, self.mean = self._seconds / 2, self.mean / 2


class Queue(Generic[_Job]):
    """One model's waiting jobs, and the estimates of how long they will take."""

    def __init__(self) -> None:
        self._waiting = RoundRobinQueue[_Job]()
        self._mean_infer_time = _SecondsPerImage()
        self._mean_drain_time = _SecondsPerImage()  # counts every device, and other models' turns
        self._last_finish = -math.inf

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, job: _Job) -> bool:
        return job in self._waiting

    def add(self, job: _Job) -> None:
        self._waiting.add(job)

    def discard(self, job: _Job) -> None:
        self._waiting.discard(job)

    def expected_seconds(self, ahead: int, now: float) -> float:
        """The time until a new request is answered, or zero if no backlog has been measured."""
        if not ahead and now - self._last_finish > _IDLE_SECONDS:
            self._mean_drain_time = _SecondsPerImage()
        return (ahead + 1) * self._mean_drain_time.mean * _MARGIN if ahead else 0.0

    def pop_expired(self, now: float) -> list[_Job]:
        """Removes the jobs that cannot finish in time. One that found the engine idle may try."""

        def seconds_needed(job: _Job) -> float:
            return self._mean_infer_time.mean if job.queued_at < self._last_finish else 0.0

        late = [job for job in self._waiting if job.deadline <= now + seconds_needed(job)]
        for job in late:
            self._waiting.discard(job)
        return late

    def take_batch(self, max_size: int, now: float) -> list[_Job]:
        """Removes the job whose turn it is, so that no shape starves, and the next of its shape.

        Jobs that would expire during the batch are passed over, unless that leaves none.
        """
        in_turn = list(self._waiting)
        if len(in_turn) == 1:
            return self._take(in_turn)
        counts = Counter(job.shape for job in in_turn)
        per_image = self._mean_infer_time.mean * _MARGIN
        for size in range(min(max_size, len(self)), 0, -1):
            ends = {shape: now + per_image * min(size, count) for shape, count in counts.items()}
            if in_time := [job for job in in_turn if job.deadline > ends[job.shape]]:
                same_shape = (job for job in in_time if job.shape == in_time[0].shape)
                return self._take(list(islice(same_shape, size)))
        return self._take(sorted(in_turn, key=lambda job: job.deadline)[-1:])

    def record_batch(self, batch: Sequence[_Job], started: float, now: float) -> None:
        self._mean_infer_time.add(now - started, len(batch))
        if self._waiting:
            self._mean_drain_time.add(now - max(self._last_finish, batch[0].queued_at), len(batch))
        else:  # or one stall would have every backlog refused, and none measured again
            self._mean_drain_time.halve()
        self._last_finish = now

    def _take(self, jobs: list[_Job]) -> list[_Job]:
        self._waiting.serve(jobs)
        return jobs
