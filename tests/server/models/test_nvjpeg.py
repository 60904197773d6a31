"""JPEGs that are left for the engine. On a CPU, the same call decodes them with libjpeg."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from PIL import Image

from roiserve.core.errors import ImageError
from roiserve.images.decoder import decode
from roiserve.models.preprocessing.collate import Collator
from roiserve.models.preprocessing.nvjpeg import can_decode_jpegs
from testing.seeded import encode, photo, small_spec

SETTINGS = small_spec(None).preprocessing
KEEPING = replace(SETTINGS.sizing, decodes_jpegs_on_device=True)
FILES = [encode(photo(160, 120, seed), kind) for seed, kind in enumerate(["JPEG", "PNG", "JPEG"])]


def pixels(sizing, device="cpu"):
    collator = Collator(SETTINGS, torch.device(device))
    return collator([decode(data, sizing) for data in FILES]).pixels.cpu()


def test_only_plain_jpegs_are_left_encoded():
    image, turned = photo(160, 120), Image.Exif()
    turned[274] = 6
    assert decode(FILES[0], KEEPING).pixels.tobytes() == FILES[0]
    for data in (
        encode(image, "JPEG", progressive=True),
        encode(image, "JPEG", exif=turned),
        encode(image, "JPEG", keep_rgb=True),
        encode(image.convert("CMYK"), "JPEG"),
        encode(photo(800, 600), "JPEG"),
    ):
        assert decode(data, KEEPING).pixels.ndim == 3
    with pytest.raises(ImageError, match="truncated"):
        decode(FILES[0][:-300], KEEPING)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mixed_batch_has_the_same_pixels(device):
    with patch("roiserve.models.preprocessing.nvjpeg._warn_once", side_effect=AssertionError):
        tones_apart = 58 * (pixels(KEEPING, device) - pixels(SETTINGS.sizing)).abs()
    assert tones_apart.mean() < 1.5


def test_the_cpu_decodes_what_the_device_refuses():
    with patch("torchvision.io.decode_jpeg", side_effect=RuntimeError("unsupported")) as refusal:
        assert torch.equal(pixels(KEEPING), pixels(SETTINGS.sizing))
    assert refusal.called


def test_a_refused_file_leaves_its_batch_mates_to_the_device():
    def white_unless_first(files, *_):
        if any(file.numpy().tobytes() == FILES[0] for file in files):
            raise RuntimeError("unsupported")
        return [torch.full((3, 120, 160), 255, dtype=torch.uint8) for _ in files]

    with patch("torchvision.io.decode_jpeg", white_unless_first):
        refused, _, accepted = pixels(KEEPING)
    assert torch.equal(refused, pixels(SETTINGS.sizing)[0])
    assert accepted.std((1, 2)).max() < 1e-5


def test_a_torchvision_without_its_decoder_is_noticed_at_the_load(monkeypatch, caplog):
    assert can_decode_jpegs(torch.device("cpu"))
    monkeypatch.delattr("torchvision.io.decode_jpeg")
    assert not can_decode_jpegs(torch.device("cpu"))
    assert "the CPU decodes all JPEGs" in caplog.text
