"""The time limit on a device's work."""

import asyncio

from roiserve.scheduler.watchdog import Watchdog


def test_a_pause_of_any_length_is_not_taken_for_a_stuck_engine():
    async def pause_during_a_batch():
        loop, watchdog, work = asyncio.get_running_loop(), Watchdog(1000), asyncio.Event()
        watching = asyncio.create_task(watchdog.watch(work.wait()))
        await asyncio.sleep(0)
        real_time = loop.time
        loop.time = lambda: real_time() + 1e6
        for _ in range(100):
            await asyncio.sleep(0)
        work.set()
        return await watching

    assert asyncio.run(pause_during_a_batch())
