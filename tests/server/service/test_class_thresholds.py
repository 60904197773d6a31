"""A threshold for each class, through every protocol and client."""

import base64
import json
import shutil

import numpy as np
import pytest

import roiserve
from roiserve_client import Client
from testing.seeded import LABELS, encode, photo
from testing.server_process import assert_same_detections, http_client, roiserve_here
from testing.server_thread import fails

PHOTO = encode(photo(128, 96))


def passing(detections, thresholds):
    return [one for one in detections if one.score >= thresholds.get(one.label, thresholds["*"])]


def test_every_door_applies_them(server, either_client, tmp_path):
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


@pytest.mark.usefixtures("seeded_hub")
def test_weak_objects_never_crowd_out_another_class(model_folder, tmp_path):
    def with_cap(max_boxes):
        folder = shutil.copytree(model_folder, tmp_path / str(max_boxes))
        fields = json.loads((folder / "model.json").read_text())
        fields["thresholds"]["max_boxes"] = max_boxes
        (folder / "model.json").write_text(json.dumps(fields))
        return roiserve.load(folder, "cpu", "fp32")

    random, reruns = np.random.default_rng(0), 0
    with with_cap(2000) as roomy, with_cap(5) as tight:
        everything = roomy.detect(PHOTO, min_score=0.01).detections
        scores = np.array([one.score for one in everything[:40]])
        choices = [1, 0.01, *(scores[1:] + scores[:-1]) / 2]
        for _ in range(25):
            thresholds = {name: float(random.choice(choices)) for name in ("*", *LABELS[1:])}
            thresholds[everything[0].label] = float(random.choice(choices[:4]))
            expected = passing(everything, thresholds)[:5]
            assert_same_detections(tight.detect(PHOTO, min_score=thresholds).detections, expected)
            reruns += any(one not in everything[:5] for one in expected)
    assert reruns > 3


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


def test_a_misspelt_keyword_is_a_type_error(client):
    with pytest.raises(TypeError, match="max_box"):
        client.detect(PHOTO, max_box=3)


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
