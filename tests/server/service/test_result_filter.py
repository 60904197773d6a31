"""A request's thresholds and filters, through every protocol and client."""

import base64
import json
import math

import pytest

from roiserve_client import Client, Error
from testing.seeded import LABELS, encode, photo
from testing.server_process import assert_same_detections, http_client, roiserve_here
from testing.server_thread import fails

PHOTO = encode(photo(128, 96))
LARGER_PHOTO = encode(photo(200, 150))


def passing(detections, thresholds):
    return [one for one in detections if one.score >= thresholds.get(one.label, thresholds["*"])]


def test_every_protocol_applies_them(server, either_client, tmp_path):
    with Client(server.address) as client:
        everything = client.detect(PHOTO, min_score=0.01).detections
    strict, scores = everything[0].label, [one.score for one in everything]
    own = [one.score for one in everything if one.label == strict]
    thresholds = {strict: (own[1] + own[2]) / 2, "*": (scores[-6] + scores[-5]) / 2}
    expected = passing(everything, thresholds)
    assert 2 < len(expected) < len(everything) - 5
    with either_client(server.address) as client:
        results = [client.detect(PHOTO, min_score=thresholds)]
        results += client.detect_batch([PHOTO], min_score=thresholds)
        results += client.detect_stream([PHOTO], min_score=thresholds)
        capped = client.detect(PHOTO, min_score=thresholds, max_boxes=len(expected) - 1)
    for result in results:
        assert_same_detections(result.detections, expected)
    assert_same_detections(capped.detections, expected[:-1])

    texts = [f"{strict}:{thresholds[strict]}", str(thresholds["*"])]
    (path := tmp_path / "a.png").write_bytes(PHOTO)
    flags = [f"--min-score={text}" for text in texts]
    (entry,) = json.loads(
        roiserve_here("detect", path, "--server", server.address, "--json", *flags)
    )
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1]}
    tensor["data"] = [base64.b64encode(PHOTO).decode()]
    with http_client(server.http_url) as http:
        by_query = http.post("v1/detect", params={"min_score": texts}, content=PHOTO).json()
        body = {"inputs": [tensor], "parameters": {"min_score": ", ".join(texts)}}
        outputs = http.post("v2/models/seeded/infer", json=body).json()["outputs"]
    labels = [one.label for one in expected]
    for answer in (entry, by_query):
        assert [one["label"] for one in answer["detections"]] == labels
    assert next(one["data"] for one in outputs if one["name"] == "labels") == labels


@pytest.mark.parametrize(
    ("thresholds", "cause"),
    [
        ({"unicorn": 0.5}, "no label 'unicorn'"),
        ({LABELS[0]: 1.5}, "min_score must be from"),
        ({LABELS[0]: float("nan")}, "min_score must be from"),
        ({LABELS[0]: "high"}, "mapping from labels to numbers"),
    ],
)
def test_a_bad_threshold_is_explained(client, thresholds, cause):
    with fails("INVALID_ARGUMENT", cause):
        client.detect(PHOTO, min_score=thresholds)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["red"], "neither a number"),
        (["red:0.2", "red:0.3"], "more than once"),
        (["nan"], "finite"),
    ],
)
def test_a_bad_threshold_in_text_is_explained(server, texts, cause):
    with http_client(server.http_url) as http:
        reply = http.post("v1/detect", params={"min_score": texts}, content=PHOTO)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]


def test_min_score_and_max_boxes_cut_the_same_list(client):
    every = client.detect(LARGER_PHOTO, min_score=0.01).detections
    likely = [one for one in every if one.score >= 0.5]
    assert 0 < len(likely) < len(every)
    assert client.detect(LARGER_PHOTO).detections == likely
    assert client.detect(LARGER_PHOTO, min_score=every[4].score).detections == every[:5]
    assert client.detect(LARGER_PHOTO, min_score=0.01, max_boxes=3).detections == every[:3]


def test_a_class_filter_leaves_room_for_more_of_its_classes(client):
    every = client.detect(LARGER_PHOTO, min_score=0.01, max_boxes=8).detections
    rare = min(LABELS, key=[one.label for one in every].count)
    only = client.detect(LARGER_PHOTO, min_score=0.01, max_boxes=8, labels=[rare]).detections
    assert [one.label for one in only] == [rare] * 8
    shown = [one for one in every if one.label == rare]
    assert only[: len(shown)] == shown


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
