"""The kernels of deformable part models, on every instruction set and device."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from roiserve_ops import distance_transform, hog, select_boxes, shrink
from tests.ops import references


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


@pytest.mark.parametrize(
    ("shape", "reach"), [((9, 37, 16), 4), ((2, 3, 5), 4), ((6, 20, 1), 1), ((4, 4, 3), 0)]
)
def test_the_distance_transform_matches_a_search(device, shape, reach):
    scores, costs = torch.randn(shape), torch.rand(shape[2], 4) / 5 - torch.tensor([0, 0.1, 0, 0.1])
    actual = distance_transform(scores.to(device), costs.to(device), reach).cpu()
    assert_close(actual, references.distance_transform(scores, costs, reach))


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
    with pytest.raises(ValueError, match=r"costs must have shape \[3, 4\]"):
        distance_transform(torch.ones(5, 5, 3), torch.ones(2, 4), 4)
