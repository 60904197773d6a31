"""Before a GPU is used, its kernels must give the CPU's answers."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import roiserve_ops
from roiserve.core.errors import ModelError
from roiserve.models.families import FAMILIES
from roiserve.models.layers.conv import Conv
from roiserve.optimize.fusion import CudnnConv
from roiserve_ops.serving.build import use_tuned_kernels

_log = logging.getLogger(__name__)
_Random = Callable[..., Tensor]
_Cases = dict[str, tuple[Callable[..., Any], list[Tensor]]]
_NMS_ARGUMENTS: dict[str, Any] = {
    "iou_threshold": 0.5,
    "pre_nms_top_n": 2000,
    "post_nms_top_n": 300,
}


def select_kernels(device: torch.device, family: str) -> None:
    """Falls back on the plain kernels if the tuned ones are wrong. Raises if both are."""
    try:
        check_kernels(device, family)
    except ModelError as error:
        use_tuned_kernels(False)
        check_kernels(device, family)
        _log.warning("warning: not using the tuned kernels: %s", error.__cause__)


def check_kernels(device: torch.device, family: str) -> None:
    """Raises `ModelError` if an operator that the family uses fails on `device`, or disagrees."""
    cases_by_operators = {"two_stage": _two_stage_cases, "yolo": _yolo_cases, "dpm": _dpm_cases}
    cases = cases_by_operators[FAMILIES[family].operators]
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    for name, (operator, tensors) in cases(random).items():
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


@torch.inference_mode()
def check_fusion(device: torch.device, dtype: torch.dtype) -> None:
    """Raises `ModelError` if cuDNN's fused convolution reads what its output's memory held before.

    PyTorch hands cuDNN the uninitialised output times zero, and zero times NaN is NaN.
    """
    layout = torch.channels_last
    for kernel in (1, 3):
        conv = CudnnConv(Conv(64, 64, kernel, relu=True).to(device, dtype).to(memory_format=layout))
        input = torch.ones(2, 64, 32, 32, device=device).to(dtype, memory_format=layout)
        poison = [torch.full_like(input, torch.nan) for _ in range(8)]
        del poison  # the allocator hands this memory out next
        if not conv(input).isfinite().all():
            raise ModelError("cuDNN's fused convolution reads uninitialised memory")


def _scored_boxes(random: _Random) -> tuple[Tensor, Tensor]:
    corners = random(2, 3000, 2) * 400
    return torch.cat([corners, corners + 16 + random(2, 3000, 2) * 200], dim=-1), random(2, 3000)


def _two_stage_cases(random: _Random) -> _Cases:
    def pyramid(fine: Tensor, coarse: Tensor, rois: Tensor) -> Tensor:
        scales = [1 / 16, 1 / 32]
        return roiserve_ops.pyramid_roi_align([fine, coarse], rois, 7, scales, 2, True, 64)

    def deformable_pyramid(fine: Tensor, coarse: Tensor, rois: Tensor, offsets: Tensor) -> Tensor:
        scales = [1 / 16, 1 / 32]
        return roiserve_ops.deform_pyramid_roi_align([fine, coarse], rois, offsets, 7, scales)

    def gradient(maps: Tensor, rois: Tensor) -> Tensor:
        leaf = maps.detach().requires_grad_()
        return torch.autograd.grad(roiserve_ops.ps_roi_align(leaf, rois, **pooling).sum(), leaf)[0]

    boxes, scores = _scored_boxes(random)
    labels = (random(2, 3000) * 20).long()
    maps = random(2, 28, 36, 21 * 49).permute(0, 3, 1, 2)
    rois = torch.cat([(random(100, 1) * 2).floor(), boxes[0, :100]], dim=1)
    # Sides do not change, since the last bit of `exp` could decide a suppression either way.
    deltas = (random(2, 3000, 4) - 0.5) * torch.tensor([1, 1, 0, 0])
    sizes = torch.tensor([[448.0, 576.0], [384.0, 576.0]])
    pooling: dict[str, Any] = {"output_size": 7, "spatial_scale": 1 / 16}
    return {
        "roi_align": (partial(roiserve_ops.roi_align, **pooling), [maps[:, :64], rois]),
        "pyramid_roi_align": (pyramid, [maps[:, :64], maps[:, 64:128, ::2, ::2], rois]),
        "deform_ps_roi_pool": (
            partial(roiserve_ops.deform_ps_roi_pool, **pooling),
            [maps, rois, random(100, 2, 7, 7)],
        ),
        "ps_roi_align": (partial(roiserve_ops.ps_roi_align, **pooling), [maps, rois]),
        "backward": (gradient, [maps, rois]),
        "select_boxes": (
            partial(roiserve_ops.select_boxes, **_NMS_ARGUMENTS),
            [boxes, scores, labels],
        ),
        "propose": (
            partial(roiserve_ops.propose, **_NMS_ARGUMENTS),
            [scores, deltas, boxes[0], sizes],
        ),
        "deform_pyramid_roi_align": (
            deformable_pyramid,
            [maps[:, :64], maps[:, 64:128, ::2, ::2], rois, 0.1 * random(100, 2, 7, 7)],
        ),
        "soft_select_boxes": (
            partial(roiserve_ops.soft_select_boxes, sigma=0, **_NMS_ARGUMENTS),
            [boxes, scores, labels],
        ),
    }


def _yolo_cases(random: _Random) -> _Cases:
    def select(anchors: Tensor, *grids: Tensor) -> roiserve_ops.Selected:
        return roiserve_ops.select_from_grids(
            grids, anchors, (448, 576), min_score=0.25, **_NMS_ARGUMENTS
        )

    # Logits in steps and boxes as their anchors, so that no last bit of `exp` decides anything.
    logits = (random(2, 4, 9, 28, 36) * 4).floor() * 2 - 5
    logits[:, :, :4], logits[:, :, 4] = 0, (random(2, 4, 28, 36) < 0.05) * 9 - 5
    grids = [logits[:, :2].flatten(1, 2), logits[:, 2:, :, ::2, ::2].flatten(1, 2)]
    return {"select_from_grids": (select, [16 + random(4, 2) * 100, *grids])}


def _dpm_cases(random: _Random) -> _Cases:
    image = (random(3, 60, 85) * 256).floor()
    parts = [random(6, 30, 40), (random(2, 3, 2) * 8).long(), random(6, 4)]
    levels = [(0, 0, 30, 25, 11, 9), (5, 25, 20, 15, 6, 4)]
    select = partial(roiserve_ops.select_boxes, by_cover=True, **_NMS_ARGUMENTS)
    return {
        "shrink": (partial(roiserve_ops.shrink, size=(47, 66), by_area=True), [image]),
        "hog": (partial(roiserve_ops.hog, cell_size=4), [image]),
        "place_parts": (partial(roiserve_ops.place_parts, levels=levels, stride=2, reach=4), parts),
        "select_boxes": (select, list(_scored_boxes(random))),
    }
