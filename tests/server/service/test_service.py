"""A request's whole path, through a real server and model."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from roiserve_client import Error
from testing.seeded import LABELS, encode, photo
from testing.server_process import (
    assert_same_detections,
    wait_until,
)
from testing.server_thread import fails, image, scene

PHOTO = encode(photo(200, 150))


def test_boxes_are_sorted_labelled_and_inside_the_image(client):
    result = client.detect(encode(photo(333, 517)), min_score=0.01)
    assert (result.width, result.height, result.model, result.batch_size) == (333, 517, "seeded", 1)
    scores = [one.score for one in result.detections]
    assert len(scores) > 10
    assert scores == sorted(scores, reverse=True)
    for one in result.detections:
        assert one.label in LABELS
        assert 0 <= one.box.x1 < one.box.x2 <= 333
        assert 0 <= one.box.y1 < one.box.y2 <= 517


@pytest.mark.slow
def test_concurrent_requests_are_batched_and_get_the_answers_that_they_get_alone(server, client):
    sizes = [(200, 150), (640, 470), (150, 200), (500, 130)]
    images = [encode(photo(*size, seed)) for seed in range(6) for size in sizes]
    alone = [client.detect(image, min_score=0.05) for image in images]

    def largest_batch():
        batches = server.metric("roiserve_batch_size_count")
        with ThreadPoolExecutor(len(images)) as callers:
            together = list(callers.map(lambda image: client.detect(image, min_score=0.05), images))
        for actual, expected in zip(together, alone, strict=True):
            assert_same_detections(actual.detections, expected.detections)
        batches = server.metric("roiserve_batch_size_count") - batches
        assert batches == pytest.approx(sum(1 / result.batch_size for result in together))
        largest = max(result.batch_size for result in together)
        assert largest <= 4
        return largest

    wait_until(lambda: largest_batch() == 4)  # slow callers may leave every batch short


@pytest.mark.parametrize(
    ("data", "cause"), [(b"", "empty"), (b"hello", "not an image"), (PHOTO[:-3000], "truncated")]
)
def test_a_broken_image_fails_alone(client, data, cause):
    expected = client.detect(PHOTO).detections
    with ThreadPoolExecutor(5) as callers:
        calls = [callers.submit(client.detect, one) for one in (PHOTO, PHOTO, data, PHOTO, PHOTO)]
    with pytest.raises(Error, match=cause) as failure:
        calls.pop(2).result()
    assert failure.value.code is grpc.StatusCode.INVALID_ARGUMENT
    for call in calls:
        assert_same_detections(call.result().detections, expected)


def test_a_response_names_its_weights(server, client, model_folder):
    digest = hashlib.sha256((model_folder / "heads.safetensors").read_bytes()).hexdigest()
    assert client.detect(PHOTO).model_digest == client.list_models()[0].digest == digest
    assert client.detect(PHOTO, "second").model_digest != digest
    assert server.metric("roiserve_model_info", model="seeded", digest=digest) == 1


@pytest.mark.slow
def test_every_file_from_cameras_and_editors_is_answered(client, shared):
    manifest = json.loads((shared / "images" / "manifest.json").read_text())["files"]
    results = client.detect_batch([shared / "images" / one["file"] for one in manifest], page=1)
    assert [(r.width, r.height) for r in results] == [(m["width"], m["height"]) for m in manifest]


@pytest.mark.parametrize("size", [(1, 1), (10_000, 3), (3, 10_000)])
def test_extreme_shapes_are_answered(client, size):
    result = client.detect(photo(*size))
    assert (result.width, result.height) == size


def test_models_are_listed_and_chosen_by_name(client):
    first, second = client.list_models()
    assert (first.name, first.family, first.labels) == ("seeded", "rfcn", list(LABELS))
    result = client.detect(PHOTO, second.name, second.min_score, max_boxes=second.max_boxes)
    assert {one.label for one in result.detections} == {"only"}


@pytest.mark.slow
def test_every_kind_of_call_sends_and_reads_an_id(either_client):
    with scene(open_gate=True) as s, either_client(s.server.address) as client:
        assert client.detect(image(130), request_id="mine-1").request_id == "mine-1"
        for detect in (client.detect_batch, client.detect_stream):
            outcomes = detect([image(130)] * 2, request_id="many.2")
            assert [one.request_id for one in outcomes] == ["many.2"] * 2
        first, second = client.detect(image(130)), client.detect(image(130))
        assert len({first.request_id, second.request_id, ""}) == 3
        assert first == second
        with pytest.raises(Error) as failure:
            client.detect(b"hello", request_id="failing")
        assert failure.value.request_id == "failing"
        with fails("INVALID_ARGUMENT", "request_id must be"):
            client.detect(image(130), request_id="two words")
