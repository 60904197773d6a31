"""What the metrics say of requests and batches."""

import grpc
import numpy as np
import pytest

from roiserve_client import Error
from testing.seeded import encode, photo
from testing.server_thread import image, scene


@pytest.mark.slow
def test_the_metrics_have_the_values_of_a_known_scene():
    with scene(requests=4) as s:
        calls = s.queue(150, 150, 150, 150)  # each is resized to 128 by 85, on 128 by 96
        assert s.send(150).code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert s.value("roiserve_queue_depth", model="gated") == 3
        s.model.gate.set()
        assert all(call.result() for call in calls)
        s.client.detect_batch([b"hello"])
        s.client.detect_batch([image(150)], min_score=7)
        for name, labels, value in [
            ("queue_depth", {}, 0),
            ("model_ready", {}, 1),
            ("canvas_pixels_total", {}, 4 * 128 * 96),
            ("padding_pixels_total", {}, 4 * 128 * 11),
            ("detections_total", {"label": "red"}, 4),
            *(
                ("refusals_total", {"reason": r}, 1)
                for r in ("queue_full", "bad_image", "bad_request")
            ),
        ]:
            assert s.value(f"roiserve_{name}", model="gated", **labels) == value, name
        assert s.server.metric("roiserve_refusals_total") == 3
        first = s.value("roiserve_stage_duration_seconds_sum", model="gated", stage="infer")
        assert 0 < s.value("roiserve_engine_busy_seconds_total", device="cpu") <= first


PHOTO = encode(photo(200, 150))


@pytest.mark.slow
def test_metrics_count_and_time_every_stage(server, client):
    stages = ["decode", "queue", "infer", "reply"]
    parts = ["resize", "backbone", "proposals", "roi_head", "suppression"]

    def read(suffix):
        name = f"roiserve_stage_duration_seconds_{suffix}"
        values = {
            stage: server.metric(name, model="seeded", stage=stage) for stage in stages + parts
        }
        whole = server.metric(f"roiserve_request_duration_seconds_{suffix}", model="seeded")
        return values | {"request": whole}

    counts, sums = read("count"), read("sum")
    refused = server.metric("roiserve_requests_total", model="", code="NOT_FOUND")
    client.detect(PHOTO)
    with pytest.raises(Error):
        client.detect(PHOTO, "made-up")
    assert read("count") == {name: count + 1 for name, count in counts.items()}
    spent = {name: total - sums[name] for name, total in read("sum").items()}
    assert 0 < sum(spent[part] for part in parts) <= spent["infer"]
    assert sum(spent[stage] for stage in stages) <= spent["request"]
    assert server.metric("roiserve_requests_total", model="", code="NOT_FOUND") == refused + 1
    assert server.metric("roiserve_requests_in_flight") == 0


def test_the_scores_are_counted(server, client):
    def counts():
        name = "roiserve_detection_score"
        return np.array(
            [
                server.metric(f"{name}_count", model="seeded"),
                server.metric(f"{name}_sum", model="seeded"),
                server.metric(f"{name}_bucket", model="seeded", le="0.3"),
            ]
        )

    before = counts()
    scores = np.array([one.score for one in client.detect(PHOTO, min_score=0.01).detections])
    assert counts() - before == pytest.approx([len(scores), scores.sum(), (scores <= 0.3).sum()])


def test_the_timings_are_those_that_the_metrics_count(server, client):
    def seconds_in(stage):
        return server.metric("roiserve_stage_duration_seconds_sum", model="second", stage=stage)

    stages = [
        "decode",
        "queue",
        "infer",
        "backbone",
        "proposals",
        "resize",
        "roi_head",
        "suppression",
    ]
    before = list(map(seconds_in, stages))
    timings = client.detect(encode(photo(200, 150)), "second").timings
    assert list(timings) == stages
    counted = [seconds_in(stage) - earlier for stage, earlier in zip(stages, before, strict=True)]
    assert list(timings.values()) == pytest.approx(counted)
