"""The queue's policy under seeded arrivals, on a clock of the test's own."""

import math
from dataclasses import dataclass
from random import Random

import pytest

from roiserve.scheduler.queue import Queue

MACHINES = {"cpu": (0.0, 0.45, 4), "gpu": (0.003, 0.0005, 16)}  # seconds a batch, an image; size


@dataclass(eq=False)
class Job:
    queued_at: float
    deadline: float
    shape: str
    caller: int = 0


def simulate(machine, load, patience, shapes=("wide",), stall=0):
    """Returns the jobs that were answered in time, and the share of the peak that they make."""
    fixed, each, size = MACHINES[machine]
    full_batch, random, queue = fixed + each * size, Random(0), Queue()
    peak, duration = size / full_batch, 150 * full_batch
    now, arrival, batch, started, ends, answered = 0.0, 0.0, [], 0.0, math.inf, []
    while now < duration:
        now = min(arrival, ends)
        if now == ends:
            queue.record_batch(batch, started, now)
            answered += [job for job in batch if job.deadline >= now]
            batch, ends = [], math.inf
        else:
            job, ahead = (
                Job(now, now + patience * full_batch, random.choice(shapes)),
                len(queue) + len(batch),
            )
            if ahead < 256 and now + queue.expected_seconds(ahead, now) <= job.deadline:
                queue.add(job)
            arrival += random.expovariate(load * peak)
        if not batch:
            queue.pop_expired(now)
            if batch := queue.take_batch(size, now):
                started, ends = now, now + fixed + each * len(batch)
                if len(answered) > 20:
                    ends, stall = ends + stall, 0
    return answered, len(answered) / duration / peak


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("patience", [3, 10, math.inf])
def test_ten_times_the_capacity_leaves_the_useful_throughput(machine, patience):
    assert simulate(machine, 10, patience)[1] > 0.9


def test_deadlines_shorter_than_a_full_batch_get_smaller_batches():
    assert simulate("cpu", 10, 0.7)[1] > 0.9


@pytest.mark.parametrize("machine", MACHINES)
def test_half_the_capacity_loses_nothing(machine):
    assert len(simulate(machine, 0.5, 5)[0]) == len(simulate(machine, 0.5, math.inf)[0])


def test_the_server_recovers_from_a_stall():
    def in_second_half(stall):
        return sum(job.queued_at > 0.8 for job in simulate("gpu", 0.7, 4, stall=stall)[0])

    assert in_second_half(0.5) == in_second_half(0)


def test_a_rare_canvas_is_answered_as_often_as_it_is_sent():
    answered, _ = simulate("gpu", 10, 10, shapes=("wide",) * 49 + ("rare",))
    assert sum(job.shape == "rare" for job in answered) / len(answered) > 0.01


def test_one_slow_batch_is_not_held_against_an_idle_engine():
    queue, slow = Queue(), Job(0, math.inf, "wide")
    queue.add(Job(0, 50, "wide"))
    queue.record_batch([slow], 0, 60)
    assert len(queue.pop_expired(60)) == 1
    assert queue.expected_seconds(0, 70) == queue.expected_seconds(1, 70) == 0
    queue.add(job := Job(70, 71, "wide"))
    assert (queue.pop_expired(70), queue.take_batch(4, 70)) == ([], [job])
