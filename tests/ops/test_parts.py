"""The kernels of deformable part models, on every instruction set and device."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from roiserve_ops import hog, place_parts, select_boxes, shrink
from testing.ops import references


@pytest.mark.parametrize(
    ("size", "cell"), [((44, 67), 8), ((33, 30), 4), ((20, 21), 8), ((13, 18), 2), ((17, 23), 3)]
)
def test_hog_matches_the_reference(device, size, cell):
    image = torch.randint(0, 256, (3, *size)).float()
    image[:, :9, :9] = 7 * torch.arange(9.0)[:, None]  # exactly between two directions
    assert_close(hog(image.to(device), cell).cpu(), references.hog(image, cell), atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [(1, 1), (19, 90), (90, 2)])
def test_an_image_of_under_three_cells_has_no_features(device, size):
    assert hog(torch.rand(3, *size, device=device), 8).numel() == 0


@pytest.mark.parametrize("size", [(21, 30), (11, 15), (17, 29), (10, 16)])
def test_bilinear_shrinking_matches_pytorchs(device, size):
    image = torch.rand(3, 21, 30)
    expected = functional.interpolate(image[None], size, mode="bilinear")[0]
    assert_close(shrink(image.to(device), size).cpu(), expected)


@pytest.mark.parametrize("size", [(21, 30), (11, 15), (17, 29)])
def test_shrinking_by_area_is_the_exact_mean(device, size):
    image = torch.rand(3, 21, 30)
    finest = image.repeat_interleave(size[0], 1).repeat_interleave(size[1], 2)
    assert_close(
        shrink(image.to(device), size, True).cpu(), functional.avg_pool2d(finest, (21, 30))
    )


@pytest.mark.parametrize(("stride", "reach"), [(2, 4), (1, 0), (3, 1)])
def test_placed_parts_match_a_search(device, stride, reach):
    responses, anchors = torch.randn(12, 20, 50), torch.randint(-9, 9, (3, 4, 2))
    anchors[0, :2] = torch.tensor([[-(2**50), 2**50], [99, -99]])
    costs = torch.rand(12, 4) / 5 - torch.tensor([0, 0.1, 0, 0.1])
    levels = [(0, 3, 11, 47, 7, 26), (11, 0, 9, 6, 5, 1), (19, 49, 1, 1, 2, 3)]
    tensors = [tensor.to(device) for tensor in (responses, anchors, costs)]
    actual = place_parts(*tensors, levels, stride=stride, reach=reach).cpu()
    assert_close(actual, references.place_parts(responses, anchors, costs, levels, stride, reach))


def test_cover_drops_a_box_inside_a_better_one_and_not_the_reverse(device):
    boxes = torch.tensor([[[0, 0, 30, 30], [5, 5, 15, 15]]] * 2, device=device).float()
    scores = torch.tensor([[0.9, 0.8], [0.8, 0.9]], device=device)
    limits = {"iou_threshold": 0.5, "pre_nms_top_n": 2, "post_nms_top_n": 2}
    assert select_boxes(boxes, scores, **limits, by_cover=True).indices.tolist() == [
        [0, -1],
        [1, 0],
    ]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"image must have shape \[3, H, W\]"):
        hog(torch.ones(30, 30, 3), 8)
    with pytest.raises(ValueError, match="size must be from half"):
        shrink(torch.ones(3, 30, 30), (10, 30))
    tensors = torch.ones(2, 5, 5), torch.zeros(1, 2, 2).long(), torch.ones(2, 4)
    with pytest.raises(ValueError, match="level 1 is empty, or not inside maps of 5 by 5"):
        place_parts(*tensors, [(0, 0, 5, 5, 1, 1), (1, 0, 5, 5, 1, 1)], stride=1, reach=1)
