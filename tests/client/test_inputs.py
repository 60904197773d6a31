"""What the clients take as an image, and what they say when they cannot send it."""

import grpc
import numpy as np
import pytest
from PIL import Image

from roiserve_client import AsyncClient, Client, Error
from testing.seeded import encode, photo
from testing.server_thread import in_loop

PHOTO = encode(photo(200, 150))


@pytest.mark.slow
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


def test_a_misspelt_keyword_is_a_type_error(client):
    with pytest.raises(TypeError, match="max_box"):
        client.detect(PHOTO, max_box=3)
