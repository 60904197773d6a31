"""A real server on loopback, through our client and stock ones."""

import hashlib
import json
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from PIL import Image

from roiserve_client import AsyncClient, Client, Error
from roiserve_client.results import read_result
from roiserve_common.proto import messages
from testing.seeded import LABELS, encode, photo
from testing.server_process import assert_same_detections, wait_until
from testing.server_thread import in_loop

SERVICE = "roiserve.v1.DetectionService"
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


def test_min_score_and_max_boxes_cut_the_same_list(client):
    every = client.detect(PHOTO, min_score=0.01).detections
    likely = [one for one in every if one.score >= 0.5]
    assert 0 < len(likely) < len(every)
    assert client.detect(PHOTO).detections == likely
    assert client.detect(PHOTO, min_score=every[4].score).detections == every[:5]
    assert client.detect(PHOTO, min_score=0.01, max_boxes=3).detections == every[:3]


def test_concurrent_requests_are_batched_and_get_the_answers_that_they_get_alone(server, client):
    sizes = [(200, 150), (640, 470), (150, 200), (97, 131), (300, 300), (500, 130)]
    images = [encode(photo(*size, seed)) for seed in range(12) for size in sizes]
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


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"min_score": 0}, "INVALID_ARGUMENT", "min_score must be from 0.01 to 1, not 0"),
        ({"min_score": 50}, "INVALID_ARGUMENT", "min_score"),
        ({"min_score": math.nan}, "INVALID_ARGUMENT", "min_score"),
        ({"max_boxes": 0}, "INVALID_ARGUMENT", "max_boxes must be from 1 to 100"),
        ({"max_boxes": 101}, "INVALID_ARGUMENT", "max_boxes"),
        ({"labels": ["red", "cat"]}, "INVALID_ARGUMENT", "no label 'cat', only blue, green, red"),
        ({"model": "other"}, "NOT_FOUND", "this server has seeded, second"),
        ({"timeout": 0}, "DEADLINE_EXCEEDED", "(?i)deadline"),
    ],
)
def test_bad_settings_are_named(client, settings, code, message):
    with pytest.raises(Error, match=message) as failure:
        client.detect(PHOTO, **settings)
    assert failure.value.code.name == code


def test_images_up_to_64_mib_pass_and_larger_ones_do_not(server, client):
    large = encode(photo(4000, 3000), "BMP")
    assert client.detect(large.ljust(64 << 20)).width == 4000
    for size in ((64 << 20) + 1, 65 << 20):
        request = messages.DetectRequest(image=large.ljust(size))
        assert refusal(server, request.SerializeToString())[0] == "RESOURCE_EXHAUSTED"


def refusal(server, data):
    """Past our client, which checks some things itself."""
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as failure:
        channel.unary_unary(f"/{SERVICE}/Detect")(data)
    return failure.value.code().name, failure.value.details()


@pytest.mark.parametrize(
    ("image", "raw", "cause"),
    [
        (b"", {"width": 2, "height": 3}, "take 18 bytes, not 12"),
        (b"", {"width": -2, "height": -2}, "need a width and a height"),
        (b"", {"format": 0}, "format must be"),
        (b"", {"format": 9}, "format must be"),
        (PHOTO, {}, "not both"),
    ],
    ids=range(5),
)
def test_faulty_raw_pixels_are_named(server, image, raw, cause):
    raw = {"data": bytes(12), "width": 2, "height": 2, "format": 1} | raw
    request = messages.DetectRequest(image=image, raw_image=raw)
    code, details = refusal(server, request.SerializeToString())
    assert code == "INVALID_ARGUMENT"
    assert cause in details


def test_a_message_that_is_not_protobuf_is_invalid(server):
    assert refusal(server, PHOTO) == (
        "INVALID_ARGUMENT",
        "the message is not a valid DetectRequest",
    )


def test_blue_first_pixels_give_the_same_answer(server, client):
    bgr = np.array(photo(200, 150))[..., ::-1]
    raw = {"data": bgr.tobytes(), "width": 200, "height": 150, "format": "PIXEL_FORMAT_BGR"}
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary(f"/{SERVICE}/Detect", None, messages.DetectResponse.FromString)
        by_server = read_result(call(messages.DetectRequest(raw_image=raw).SerializeToString()))
    assert by_server == client.detect(bgr, bgr=True) == client.detect(PHOTO) != client.detect(bgr)


def test_a_class_filter_leaves_room_for_more_of_its_classes(client):
    every = client.detect(PHOTO, min_score=0.01, max_boxes=8).detections
    rare = min(LABELS, key=[one.label for one in every].count)
    only = client.detect(PHOTO, min_score=0.01, max_boxes=8, labels=[rare]).detections
    assert [one.label for one in only] == [rare] * 8
    shown = [one for one in every if one.label == rare]
    assert only[: len(shown)] == shown


def test_a_response_names_its_weights(server, client, model_folder):
    digest = hashlib.sha256((model_folder / "heads.safetensors").read_bytes()).hexdigest()
    assert client.detect(PHOTO).model_digest == client.list_models()[0].digest == digest
    assert client.detect(PHOTO, "second").model_digest != digest
    assert server.metric("roiserve_model_info", model="seeded", digest=digest) == 1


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


def test_the_client_takes_paths_bytes_images_and_arrays(client, tmp_path):
    image, path = photo(200, 150), tmp_path / "photo.png"
    path.write_bytes(PHOTO)
    sideways = image.transpose(Image.Transpose.ROTATE_90)
    sideways.getexif()[0x0112] = 6
    strided = np.array(image)[..., ::-1].copy()[..., ::-1]
    for form in (path, str(path), bytearray(PHOTO), image, sideways, np.array(image), strided):
        assert client.detect(form) == client.detect(PHOTO)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("absent.jpg", "No such file.*absent.jpg"),
        (np.zeros((9, 9, 3)), "float64"),
        (np.zeros((3, 9, 9), np.uint8), r"\[3, 9, 9\]"),
    ],
)
def test_the_client_names_what_it_cannot_send(client, image, message):
    with pytest.raises(Error, match=message):
        client.detect(image)


def test_the_async_client_mirrors_the_other(server, client):
    async def calls():
        async with AsyncClient(server.address) as twin:
            with pytest.raises(Error, match="not an image"):
                await twin.detect(b"hello")
            return await twin.detect(photo(200, 150), max_boxes=2), await twin.list_models()

    assert in_loop(calls()).result() == (client.detect(PHOTO, max_boxes=2), client.list_models())


def test_with_no_server_the_error_says_what_to_do(dead_address):
    with (
        Client(dead_address, retry_for=0) as client,
        pytest.raises(Error, match="roiserve serve") as failure,
    ):
        client.detect(PHOTO)
    assert failure.value.code is grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("service", ["", SERVICE, "seeded", "second"])
def test_health(server, service):
    with grpc.insecure_channel(server.address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        assert health_pb2_grpc.HealthStub(channel).Check(request).status == 1


def test_reflection_is_enough_to_call_the_service(server):
    with grpc.insecure_channel(server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in database.get_services()
        method = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE).methods[0]
        request, response = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        reply = channel.unary_unary(f"/{SERVICE}/{method.name}")(
            request(image=PHOTO).SerializeToString()
        )
        assert response.FromString(reply).width == 200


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
