"""The gRPC service as a stock client meets it."""

import grpc
import numpy as np
import pytest

from roiserve_client.results import read_result
from roiserve_common.proto import messages
from testing.seeded import encode, photo

SERVICE = "roiserve.v1.DetectionService"

PHOTO = encode(photo(200, 150))


def refusal(server, data):
    """Past our client, which checks some things itself."""
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as failure:
        channel.unary_unary(f"/{SERVICE}/Detect")(data)
    return failure.value.code().name, failure.value.details()


def test_images_up_to_64_mib_pass_and_larger_ones_do_not(server, client):
    large = encode(photo(400, 300), "BMP")
    assert client.detect(large.ljust(64 << 20)).width == 400
    for size in ((64 << 20) + 1, 65 << 20):
        request = messages.DetectRequest(image=large.ljust(size))
        assert refusal(server, request.SerializeToString())[0] == "RESOURCE_EXHAUSTED"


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
