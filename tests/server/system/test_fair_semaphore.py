"""Slots go to the callers who hold the fewest, and none is ever lost."""

import asyncio
from random import Random

from roiserve.system.fair_semaphore import FairSemaphore


def test_a_newcomer_goes_before_a_caller_who_has_queued_many():
    async def run():
        slots = FairSemaphore(2)
        hog = [asyncio.create_task(slots.acquire("hog")) for _ in range(9)]
        await asyncio.sleep(0)
        assert not slots.should_yield("hog")
        newcomer = asyncio.create_task(slots.acquire("newcomer"))
        await asyncio.sleep(0)
        assert slots.should_yield("hog")
        slots.release("hog")
        await newcomer
        assert sum(task.done() for task in hog) == 2
        assert not slots.should_yield("hog")

    asyncio.run(run())


def test_callers_who_leave_at_any_moment_lose_no_slot():
    async def run(random):
        slots, holders = FairSemaphore(3), []

        async def hold(caller):
            await slots.acquire(caller)
            holders.append(caller)
            try:
                assert len(holders) <= 3
                await asyncio.sleep(0)
            finally:
                holders.remove(caller)
                slots.release(caller)

        tasks = [asyncio.create_task(hold(random.randrange(4))) for _ in range(40)]
        for _ in range(30):
            await asyncio.sleep(0)
            random.choice(tasks).cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() or not task.exception() for task in tasks)
        assert (slots._held.total(), slots._waiting) == (0, {})

    for seed in range(20):
        asyncio.run(run(Random(seed)))
