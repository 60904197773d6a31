"""Health and reflection, through stock clients and grpcurl."""

import base64
import json
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from roiserve.api.grpc.open_inference.service import INFERENCE_SERVICE
from roiserve_common.proto import SERVICE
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


PHOTO = encode(photo(200, 150))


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
