import asyncio
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from prometheus_client import Counter

from roiserve.core.errors import DeviceFailure
from roiserve.scheduler.worker import Worker
from testing.server_process import PATIENCE


@pytest.mark.parametrize(("batch_limits", "is_stuck"), [(10, False), (20, True)])
def test_a_warm_up_may_take_far_longer_than_a_batch(batch_limits, is_stuck):
    async def warm_up_before_a_batch(worker):
        loop, started, gate = asyncio.get_running_loop(), threading.Event(), threading.Event()
        warm_up = asyncio.create_task(worker.call(lambda: started.set() or gate.wait(PATIENCE)))
        await asyncio.to_thread(started.wait)
        batch = asyncio.create_task(worker.run(SimpleNamespace(run=len), []))
        real_time, skipped = loop.time, 0
        loop.time = lambda: real_time() + skipped
        while skipped < batch_limits * 10_000:
            skipped += 500
            for _ in range(3):
                await asyncio.sleep(0)
        gate.set()
        return await asyncio.gather(warm_up, batch, return_exceptions=True)

    with closing(Worker("cpu", 10_000, Counter("busy", "", registry=None))) as worker:
        outcomes = asyncio.run(warm_up_before_a_batch(worker))
    if is_stuck:
        assert isinstance(outcomes[0], DeviceFailure)
        assert "a warm-up has taken over 150000 seconds" in str(outcomes[0])
    else:
        assert outcomes == [True, 0]
