"""The limits that several front ends share."""

import asyncio
from contextlib import suppress

import numpy as np

from roiserve.core.errors import QueueFullError
from roiserve.service.admission import Admission
from roiserve.service.shared_counters import SharedCounters


def test_front_ends_never_admit_more_than_the_limits_together():
    async def admit_at_random():
        counters, random = SharedCounters.create(3), np.random.default_rng(0)
        counters.give_slot("model")
        admissions, permits = [], []
        for number in range(3):
            own = SharedCounters(counters.descriptor, 3, number)
            own.slots = counters.slots
            admissions.append(Admission(24, 1000, own.model_usage("model")))
        fullest = 0
        for caller in range(2000):
            if permits and random.random() < 0.3:
                admission, permit = permits.pop(random.integers(len(permits)))
                admission.release(permit)
            admission = admissions[random.choice(3, p=[0.8, 0.15, 0.05])]
            with suppress(QueueFullError):
                permits.append((admission, admission.admit(caller, int(random.integers(1, 80)), 1)))
            assert counters.total_requests() == len(permits) <= 24
            assert sum(admission.bytes for admission in admissions) <= 1000
            fullest = max(fullest, len(permits))
        return fullest

    assert asyncio.run(admit_at_random()) == 24
