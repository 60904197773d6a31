"""Run lengths, beside the frameworks' own ways of making them."""

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_masks
from torch.nn import functional
from torchvision.models.detection.roi_heads import paste_masks_in_image

from roiserve.core.images import Size
from roiserve.core.masks import MaskPasteConfig, encode_masks
from roiserve_client import Mask

seeds = pytest.mark.parametrize("seed", range(12))


def random_case(seed):
    """Maps from smooth to noisy, and boxes from under a pixel to the whole image."""
    torch.manual_seed(seed)
    size = Size(*torch.randint(1, 20 + 30 * seed, (2,)).tolist())
    logits = 4 * torch.randn(9, 1, 2 + 2 * seed, 2 + 2 * seed)
    maps = functional.interpolate(logits, 28, mode="bilinear").sigmoid()
    limits = torch.tensor(size[::-1])
    corners = ((torch.rand(9, 2, 2) * 1.4 - 0.2).clamp(0, 1) * limits).sort(1).values
    corners[0], maps[0] = torch.stack([0 * limits, limits]), 1
    corners[1, 1] = torch.minimum(corners[1, 0] + 0.7, limits)
    return maps, corners.flatten(1), size


def sampled(maps, boxes, size):
    """Detectron2's and MMDetection's rule, at every pixel of the image."""
    x, y = (
        (torch.arange(count) + 0.5 - boxes[:, axis, None])
        / (boxes[:, axis + 2] - boxes[:, axis])[:, None]
        for axis, count in enumerate(size[::-1])
    )
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1) * 2 - 1
    return functional.grid_sample(maps, grid.nan_to_num(9, 9, -9), align_corners=False)


@seeds
@pytest.mark.parametrize(
    "rule", [MaskPasteConfig(0.5, True), MaskPasteConfig(0.5, False), MaskPasteConfig(0.2, False)]
)
def test_run_lengths_are_those_of_the_pasted_mask(seed, rule):
    maps, boxes, size = random_case(seed)
    paste = paste_masks_in_image if rule.whole_pixels else sampled
    pasted = paste(maps, boxes, size)[:, 0].numpy()
    encoded = encode_masks(maps[:, 0].numpy(), boxes.numpy(), size, rule)
    for counts, probabilities in zip(encoded, pasted, strict=True):
        pixels = Mask(size, counts).to_array()
        is_tie = np.abs(probabilities - rule.threshold) < 1e-4
        assert ((pixels == (probabilities >= rule.threshold)) | is_tie).all()
        assert coco_masks.encode(np.asfortranarray(pixels))["counts"].decode() == counts


def test_the_longest_runs_are_written_whole():
    size, box = Size(10_000, 12_800), np.array([[12_000, 9_000, 12_100, 9_050]], np.float32)
    (counts,) = encode_masks(
        np.ones((1, 28, 28), np.float32), box, size, MaskPasteConfig(0.25, False)
    )
    assert coco_masks.toBbox(Mask(size, counts).rle).tolist() == [11_999, 9_000, 102, 50]
