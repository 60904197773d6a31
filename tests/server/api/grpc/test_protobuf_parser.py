"""The limits on what a gRPC message may hold beside its images."""

import grpc
import pytest

from roiserve.api.grpc.open_inference import inference_pb2
from testing.server_thread import scene


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"inputs": [{"shape": [1] * 1_100_000}]},
        {"inputs": [{"contents": {"fp32_contents": [0] * 300_000}}]},
        {"model_name": "a" * 1_100_000},
    ],
    ids=["shape", "contents", "text"],
)
def test_a_grpc_message_may_be_large_only_in_its_bytes(fields):
    message = inference_pb2.ModelInferRequest(**fields).SerializeToString()
    cause = "more than 1,048,576 bytes of numbers and text"
    with scene() as s, pytest.raises(grpc.RpcError, match=cause):
        s.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message)
