"""A call that has expired, or could not be answered in time, costs the model nothing."""

import grpc
import pytest

from testing.server_process import wait_until
from testing.server_thread import fails, image, scene, skip_time, widths


@pytest.mark.slow
def test_cancelled_and_expired_calls_free_their_places_and_never_reach_the_engine():
    with scene() as s:
        running, waiting, staying = s.queue(130, 131, 132)
        (expiring,) = s.queue(133, timeout=100)
        skip_time(100)
        assert expiring.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        running.cancel()
        waiting.cancel()
        wait_until(lambda: s.value("roiserve_requests_in_flight") == 1)
        s.model.gate.set()
        staying.result()
        assert s.model.batches == [[130], [132]]
        assert s.value("roiserve_requests_total", model="gated", code="CANCELLED") >= 2


def test_a_call_that_the_backlog_would_outlast_is_told_at_once():
    with scene() as s:
        calls = s.queue(130, 131)
        s.scheduler.models["gated"].queue._mean_drain_time.add(100, images=1)
        with fails("DEADLINE_EXCEEDED", "the queue takes about 250 s"):
            s.client.detect(image(132), timeout=200)
        calls += s.queue(133, timeout=400)
        s.model.gate.set()
        assert widths(calls) == [130, 131, 133]


def test_a_deadline_is_judged_by_the_callers_own_wait():
    with scene() as s:
        batching = s.send_batch([image(130)] * 70)
        wait_until(lambda: s.jobs == 64)
        s.scheduler.models["gated"].queue._mean_drain_time.add(100, images=1)
        (small,) = s.queue(131, timeout=1000)  # behind all 64, it would need 8,000 s
        s.model.gate.set()
        assert (small.result().width, len(batching.result().results)) == (131, 70)
