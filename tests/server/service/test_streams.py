"""The server's side of batches and streams: their order, their limits and their backpressure."""

import grpc
import numpy as np
import pytest

from roiserve.service.streams import STREAM_WINDOW as WINDOW
from roiserve_client import Error
from roiserve_common.proto import SERVICE, messages
from testing.seeded import encode, photo
from testing.server_process import assert_same_detections, wait_until
from testing.server_thread import health_of, image, scene


def summary(outcomes):
    return [one.code.name if isinstance(one, Error) else one.width for one in outcomes]


@pytest.mark.parametrize("method", ["detect_batch", "detect_stream"])
def test_each_image_has_its_own_outcome_in_order(either_client, server, client, method):
    good = [encode(photo(200, 150)), photo(90, 160, 1), np.array(photo(333, 111, 2))]
    images = [good[0], b"hello", good[1], "absent.jpg", b"", good[2], bytes((64 << 20) + 1)]
    with either_client(server.address) as other:
        outcomes = list(getattr(other, method)(images, min_score=0.2, labels=["red", "blue"]))
    bad = "INVALID_ARGUMENT"
    assert summary(outcomes) == [200, bad, 90, bad, bad, 333, "RESOURCE_EXHAUSTED"]
    assert "absent.jpg" in str(outcomes[3])
    for sent, outcome in zip(good, (outcomes[i] for i in (0, 2, 5)), strict=True):
        alone = client.detect(sent, min_score=0.2, labels=["red", "blue"])
        assert_same_detections(outcome.detections, alone.detections)


@pytest.mark.slow
def test_a_batch_has_a_limit():
    request = messages.BatchDetectRequest(requests=[{}] * 257).SerializeToString()
    nested = messages.BatchDetectRequest(requests=[{"labels": [""] * 200_000}]).SerializeToString()
    with scene() as s:
        for data, cause in [
            (request, "at most 256 images, not 257"),
            (request * 1000, "more than 30,000 fields"),
            (nested, "more than 30,000 fields"),
            (b"\xff" * 300_000, "not a valid BatchDetectRequest"),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                s.channel.unary_unary(f"/{SERVICE}/BatchDetect")(data)


@pytest.mark.slow
def test_a_stream_waits_for_its_own_frames_instead_of_overflowing_the_queue():
    with scene(requests=2, open_gate=True) as s:
        assert summary(s.client.detect_stream([image(130)] * 40)) == [130] * 40


@pytest.mark.slow
def test_the_server_reads_no_further_than_its_window():
    frame = messages.StreamDetectRequest(request={"image": image(130)}).SerializeToString()
    with scene() as s:
        call = s.channel.stream_stream(f"/{SERVICE}/StreamDetect")(iter([frame] * 100))
        in_flight = []
        s.service.observers.append(lambda *_: in_flight.append(s.service.in_flight))
        wait_until(lambda: s.value("roiserve_queue_depth", model="gated") >= WINDOW - 1)
        for _ in range(20):  # round trips, in each of which it could have read another frame
            health_of(s.channel)
        assert s.service.in_flight == WINDOW
        s.model.gate.set()
        assert len(list(call)) == 100
        assert max(in_flight) < WINDOW
        assert max(map(len, s.model.batches)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"requests": 1}, {"requests": 5}, {"bytes": 1 << 20}], ids=str)
def test_a_batch_waits_for_its_own_images_instead_of_refusing_them(limit):
    with scene(**limit, open_gate=True) as s:
        results = s.send_batch([image(120 + n % 50) for n in range(80)]).result().results
        assert [one.response.width for one in results] == [120 + n % 50 for n in range(80)]
        assert s.value("roiserve_upload_bytes") == 0
