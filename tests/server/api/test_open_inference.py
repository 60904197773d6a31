"""The Open Inference Protocol: tritonclient and KServe, unchanged, and invalid requests."""

import base64
import json
import os
import subprocess
import sys
from urllib.parse import urlsplit

import grpc
import pytest

from roiserve.api.grpc.open_inference import inference_pb2
from roiserve.api.grpc.open_inference.service import INFERENCE_SERVICE
from roiserve_client import Detection
from testing.seeded import encode, photo
from testing.server_process import PATIENCE, ROOT, assert_same_detections, http_client
from testing.server_thread import image, scene

BUILD = ROOT / "build"
JPEG = encode(photo(200, 150), "JPEG")
INDEX = [{"name": name, "version": "1", "state": "READY"} for name in ("seeded", "second")]
FALSE = {"bool_param": False}


def run_peer(script, package, address, folder):
    """What a script in peers/ prints, when it has only its own package's folder to import from."""
    if not (BUILD / package).is_dir():
        pytest.skip(f"needs `make build/{package}`")
    (folder / "a.jpg").write_bytes(JPEG)
    script = ROOT / "testing/peers" / script
    variables = os.environ | {"PYTHONPATH": str(BUILD / package), "no_proxy": "*"}
    command = [sys.executable, "-S", script, address, folder / "a.jpg"]
    return json.loads(subprocess.check_output(command, env=variables, timeout=PATIENCE))


def test_tritonclient(server, client, tmp_path):
    before = server.metric("roiserve_batch_size_sum", model="seeded")
    report = run_peer("triton_client.py", "tritonclient", server.address, tmp_path)
    assert server.metric("roiserve_batch_size_sum", model="seeded") == before + 6

    plain = client.detect(JPEG).detections
    filtered = client.detect(JPEG, None, 0.05, max_boxes=7, labels=["red", "blue"]).detections
    first, broken, last = report["streamed"]
    for rows, expected in [
        *((rows, plain) for rows in (report["plain"], first, last)),
        (report["filtered"], filtered),
    ]:
        assert expected
        assert_same_detections([Detection(*row) for row in rows], expected)
    assert "not an image" in broken
    assert (report["nothing"], report["id"], report["server"]) == ([], "mine", "roiserve")
    assert report["scores"] == [row[1] for row in report["plain"]]
    assert (report["health"], report["unknown is ready"]) == ([True] * 3, False)
    assert report["metadata"]["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": ["1"]}]
    assert [list(port.values()) for port in report["metadata"]["outputs"]] == [
        ["boxes", "FP32", ["-1", "4"]],
        ["scores", "FP32", ["-1"]],
        ["labels", "BYTES", ["-1"]],
    ]
    assert report["config"]["input"] == [
        {"name": "image", "data_type": "TYPE_STRING", "dims": ["1"]}
    ]
    assert report["index"] == INDEX
    codes = ("NOT_FOUND", "NOT_FOUND", "INVALID_ARGUMENT", "UNIMPLEMENTED")
    assert report["statuses"] == [f"StatusCode.{code}" for code in codes]


def test_tritonclient_over_http(server, client, tmp_path):
    address = urlsplit(server.http_url).netloc
    report = run_peer("triton_http_client.py", "tritonclient", address, tmp_path)
    plain = client.detect(JPEG).detections
    filtered = client.detect(JPEG, None, 0.05, max_boxes=7, labels=["red", "blue"]).detections
    for rows, expected in [*((r, plain) for r in report["plain"]), (report["filtered"], filtered)]:
        assert expected
        assert_same_detections([Detection(*row) for row in rows], expected)
    assert (report["nothing"], report["id"], report["server"]["name"]) == ([], "mine", "roiserve")
    assert (report["health"], report["unknown is ready"]) == ([True] * 3, False)
    assert report["metadata"]["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [1]}]
    assert [port["name"] for port in report["config"]["output"]] == ["boxes", "scores", "labels"]
    assert report["index"] == INDEX
    assert [status for status, _ in report["failures"]] == ["404", "404", "400"]
    assert "not an image" in report["failures"][-1][1]


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="kserve supports no Python after 3.13")
def test_kserves_rest_client(server, client, tmp_path):
    report = run_peer("kserve_client.py", "kserve", server.http_url, tmp_path)
    assert report["health"] == [True] * 3
    for rows in report["plain"]:
        assert_same_detections([Detection(*row) for row in rows], client.detect(JPEG).detections)


def test_faulty_rest_requests_are_named():
    def body(request=(), **changes):
        data = [base64.encodebytes(image(130)).decode()]  # in lines, as `base64` writes it
        tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": data}
        return json.dumps({"inputs": [tensor | changes]} | dict(request))

    with scene(open_gate=True) as s, http_client(s.server.http_url) as http:
        stock = {"model_name": "gated", "parameters": {"content_type": "np", "sequence_id": 0}}
        assert http.post("v2/models/gated/infer", content=body(stock)).status_code == 200
        for content, headers, cause in [
            ("", {}, "not valid"),
            ("{}", {}, "inputs"),
            (image(130), {}, "not valid"),
            ("[" * 5000, {}, "not valid"),
            (body(name="pixels"), {}, "one input, named image"),
            (body(datatype="UINT8"), {}, "must be BYTES of shape [1]"),
            (body(data=["photo.jpg"]), {}, "an image file in base64"),
            (body(data=[0] * 40_000), {}, "must be one file"),
            (body(parameters={"binary_data_size": 9}), {}, "binary_data_size"),
            (body({"parameters": {"min_scor": 0.9}}), {}, "timeout, not 'min_scor'"),
            (body(parameters={"min_score": 0.9}), {}, "give it to the request itself"),
            (body({"paramters": {"min_score": 0.9}}), {}, "paramters"),
            (body(min_score=0.9), {}, "min_score"),
            (body(), {"inference-header-content-length": "99999"}, "must be a number from 0"),
        ]:
            response = http.post("v2/models/gated/infer", content=content, headers=headers)
            assert response.status_code == 400
            assert cause in response.json()["error"]
        assert s.server.metric("roiserve_requests_total", code="INVALID_ARGUMENT") == 14


def infer(s, tensor=(), **fields):
    contents = {"bytes_contents": [image(130)]}
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "contents": contents} | dict(
        tensor
    )
    request = inference_pb2.ModelInferRequest(**{"inputs": [tensor]} | fields)
    return s.channel.unary_unary(f"/{INFERENCE_SERVICE}/ModelInfer").future(
        request.SerializeToString()
    )


def test_faulty_tensors_are_named():
    with scene(open_gate=True) as s:
        stock = {"triton_enable_empty_final_response": FALSE, "priority": {"uint64_param": 1}}
        assert infer(s, parameters=stock).code() is grpc.StatusCode.OK
        for fields, cause in [
            ({"inputs": []}, "one input, named image"),
            ({"tensor": {"name": "pixels"}}, "one input, named image"),
            ({"tensor": {"datatype": "FP32"}}, "must be BYTES of shape [1]"),
            ({"tensor": {"shape": [2]}}, "must be BYTES of shape [1]"),
            ({"tensor": {"contents": {}}}, "needs one element"),
            ({"raw_input_contents": [b"\0\0\0\0"]}, "needs one element"),
            (
                {"tensor": {"contents": {}}, "raw_input_contents": [JPEG]},
                "start with their length",
            ),
            ({"outputs": [{"name": "masks"}]}, "boxes, scores, labels, not 'masks'"),
            ({"parameters": {"min_score": {"string_param": "high"}}}, "'high' is neither a number"),
            ({"parameters": {"max_boxes": {"double_param": 1.5}}}, "be a valid integer"),
            ({"parameters": {"min_scor": {"double_param": 0.9}}}, "timeout, not 'min_scor'"),
            ({"tensor": {"parameters": {"boxes_only": FALSE}}}, "give it to the request itself"),
            (
                {"outputs": [{"name": "scores", "parameters": {"classification": FALSE}}]},
                "'scores' takes no parameter 'classification'",
            ),
            ({"id": "x" * 2000}, "id has more than"),
        ]:
            call = infer(s, **fields)
            assert call.code() is grpc.StatusCode.INVALID_ARGUMENT
            assert cause in call.details()


def test_tritons_own_timeout_keeps_a_request_from_the_model():
    with scene(open_gate=True) as s:
        late = infer(s, parameters={"timeout": {"int64_param": 1}})
        assert late.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        assert not s.model.batches
