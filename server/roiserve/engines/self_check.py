"""Before a GPU is used, its kernels must give the CPU's answers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import roiserve_ops
from roiserve.errors import ModelError


def check_kernels(device: torch.device) -> None:
    """Raises `ModelError` if an operator that models use fails on `device`, or disagrees."""
    for name, (operator, tensors) in _cases().items():
        expected = operator(*tensors)
        try:
            actual = operator(*(tensor.to(device) for tensor in tensors))
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3, check_device=False)
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, RuntimeError) as error:
            raise ModelError(
                f"refusing to run on {device}: its {name} kernel does not give the CPU's "
                f"answer. --device cpu avoids it. The cause: {error}"
            ) from error


def _pyramid(fine: Tensor, coarse: Tensor, rois: Tensor) -> Tensor:
    return roiserve_ops.pyramid_roi_align([fine, coarse], rois, 7, [1 / 16, 1 / 32], 2, True, 64)


def _cases() -> dict[str, tuple[Callable[..., Any], list[Tensor]]]:
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    corners = random(2, 3000, 2) * 400
    boxes = torch.cat([corners, corners + 16 + random(2, 3000, 2) * 200], dim=-1)
    scores = random(2, 3000)
    labels = (random(2, 3000) * 20).long()
    maps = random(2, 28, 36, 21 * 49).permute(0, 3, 1, 2)
    rois = torch.cat([(random(100, 1) * 2).floor(), boxes[0, :100]], dim=1)
    # Sides do not change, since the last bit of `exp` could decide a suppression either way.
    deltas = (random(2, 3000, 4) - 0.5) * torch.tensor([1, 1, 0, 0])
    sizes = torch.tensor([[448.0, 576.0], [384.0, 576.0]])

    pooling: dict[str, Any] = {"output_size": 7, "spatial_scale": 1 / 16}
    limits: dict[str, Any] = {"iou_threshold": 0.5, "pre_nms_top_n": 2000, "post_nms_top_n": 300}
    return {
        "roi_align": (partial(roiserve_ops.roi_align, **pooling), [maps[:, :64], rois]),
        "pyramid_roi_align": (_pyramid, [maps[:, :64], maps[:, 64:128, ::2, ::2], rois]),
        "deform_ps_roi_pool": (
            partial(roiserve_ops.deform_ps_roi_pool, **pooling),
            [maps, rois, random(100, 2, 7, 7)],
        ),
        "ps_roi_align": (partial(roiserve_ops.ps_roi_align, **pooling), [maps, rois]),
        "select_boxes": (partial(roiserve_ops.select_boxes, **limits), [boxes, scores, labels]),
        "propose": (partial(roiserve_ops.propose, **limits), [scores, deltas, boxes[0], sizes]),
    }
