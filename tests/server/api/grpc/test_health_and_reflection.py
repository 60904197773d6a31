"""Health and reflection, through grpcurl."""

import base64
import json
import subprocess

from roiserve.api.grpc.open_inference.service import INFERENCE_SERVICE
from testing.seeded import encode, photo
from testing.server_process import PATIENCE, find_program

JPEG = encode(photo(200, 150), "JPEG")


def test_grpcurl_through_reflection(server, client):
    program = find_program("grpcurl")

    def grpcurl(*arguments, message=None):
        options = ["-plaintext", f"-connect-timeout={PATIENCE}", *(["-d", "@"] if message else [])]
        command = [program, *options, server.address, *arguments]
        return subprocess.check_output(
            command, input=json.dumps(message), text=True, timeout=PATIENCE
        )

    ours, data = "roiserve.v1.DetectionService", base64.b64encode(JPEG).decode()
    assert {ours, INFERENCE_SERVICE, "grpc.health.v1.Health"} < set(grpcurl("list").split())
    assert "rpc StreamDetect ( stream" in grpcurl("describe")
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check")
    expected = [one.label for one in client.detect(JPEG).detections]
    reply = json.loads(grpcurl(f"{ours}/Detect", message={"image": data}))
    assert [one["label"] for one in reply["detections"]] == expected
    tensor = {
        "name": "image",
        "datatype": "BYTES",
        "shape": [1],
        "contents": {"bytes_contents": [data]},
    }
    reply = json.loads(grpcurl(f"{INFERENCE_SERVICE}/ModelInfer", message={"inputs": [tensor]}))
    assert reply["outputs"][0]["shape"] == [str(len(expected)), "4"]
    assert list(reply["parameters"]["width"].values()) == ["200"]
