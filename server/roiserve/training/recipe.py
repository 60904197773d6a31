"""The model that training starts from, what it is validated on, and how long it trains."""

import hashlib
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from roiserve.core.images import DEFAULT_DECODE_OPTIONS, DecodeOptions
from roiserve.models.backbones.resnet import ResNet
from roiserve.models.families import build_trained
from roiserve.models.two_stage.box_heads.base import RefineThenClassifyHead
from roiserve.models.two_stage.detector import TwoStageDetector
from roiserve.spec import (
    BASE_FORMAT_VERSION,
    TILES_AND_MASKS_FORMAT_VERSION,
    LightMaskHeadSpec,
    Preprocessing,
    SingleLevelRpnSpec,
    Thresholds,
    TrainedFamily,
    TrainedSpec,
)
from roiserve.store.hub import DETR_RESNET_50
from roiserve.training.datasets import Dataset, LabelledImage

DEFAULT_SIZE = 576
_SHORT_SIDE_SHARE = 448 / 576
MASK_LOGITS = "masks.predictor.logits"
_TARGET_SAMPLE_COUNT = 3200
MAX_HELD_OUT = 200


def default_spec(labels: Sequence[str], family: TrainedFamily = "rfcn") -> TrainedSpec:
    # Fully connected layers place boxes more tightly than votes do, and gain from closer rivals.
    proposals, proposal_iou, box_iou = (
        (300, 0.8, 0.4) if family == "faster-rcnn" else (150, 0.7, 0.35)
    )
    return TrainedSpec(
        format_version=1,
        family=family,
        labels=tuple(labels),
        preprocessing=Preprocessing(
            short_side=round(DEFAULT_SIZE * _SHORT_SIDE_SHARE),
            long_side=DEFAULT_SIZE,
            canvas_step=64,
            reduced_decoding=True,
            mean=(123.675, 116.28, 103.53),
            std=(58.395, 57.12, 57.375),
        ),
        backbone=DETR_RESNET_50,
        proposals=SingleLevelRpnSpec(
            anchor_sizes=(32, 64, 128, 256, 400),
            anchor_ratios=(0.5, 1, 2),
            pre_nms_top_n=2000,
            post_nms_top_n=proposals,
            iou_threshold=proposal_iou,
        ),
        thresholds=Thresholds(min_score=0.01, iou_threshold=box_iou, max_boxes=100),
    )


def apply_options(
    spec: TrainedSpec,
    size: int | None = None,
    tile: int | None = None,
    masks: bool | None = None,
    decode_options: DecodeOptions = DEFAULT_DECODE_OPTIONS,
) -> TrainedSpec:
    """The spec with the options that were given. Unless `size` says so, a tile is never shrunk."""
    preprocessing = spec.preprocessing
    if size is None and tile and tile > preprocessing.long_side:
        size = tile
    if size is not None:
        sides = {"short_side": round(size * _SHORT_SIDE_SHARE), "long_side": size}
        preprocessing = preprocessing.model_copy(update=sides)
    mask_head = spec.mask_head
    if masks is not None:
        mask_head = (mask_head or LightMaskHeadSpec(threshold=0.5)) if masks else None
    newer_fields = {
        "tile": spec.tile if tile is None else tile,
        "mask_head": mask_head,
        "bands": decode_options.bands,
        "range": decode_options.range,
    }
    version = TILES_AND_MASKS_FORMAT_VERSION if any(newer_fields.values()) else BASE_FORMAT_VERSION
    fields = {"format_version": version, "preprocessing": preprocessing, **newer_fields}
    return spec.model_copy(update=fields)


def default_epochs(images: int) -> int:
    """A small data set needs more passes to get through enough steps."""
    return min(max(6, math.ceil(_TARGET_SAMPLE_COUNT / images)), 100)


def hold_out(data: Dataset) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Images to train and to validate on: the val split if it stands apart, or else a tenth."""
    trained = {image.path for image in data.train}
    if unseen := [image for image in data.val if image.path not in trained]:
        return data.train, _sample(unseen, MAX_HELD_OUT)
    held = _sample(data.train, min(len(data.train) // 10, MAX_HELD_OUT))
    trained -= {image.path for image in held}
    return [image for image in data.train if image.path in trained], held


def _sample(images: Sequence[LabelledImage], count: int) -> list[LabelledImage]:
    """The same ones for any seed, so that runs can be compared."""
    return sorted(
        images,
        key=lambda image: hashlib.sha256(bytes(image.path.name, "utf-8", "replace")).digest(),
    )[:count]


def output_layers(detector: TwoStageDetector) -> list[str]:
    """The layers that start out small. The last gives the classes' logits."""
    in_head = cast(RefineThenClassifyHead, detector.roi_head).output_layers()
    layers = ["proposals.objectness", "proposals.deltas", *(f"roi_head.{name}" for name in in_head)]
    return [MASK_LOGITS, *layers] if detector.extra_outputs else layers


def untrained_detector(spec: TrainedSpec, trunk: ResNet, seed: int) -> TwoStageDetector:
    """It starts out moving no box and expecting background, as most regions are."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        detector = build_trained(spec, trunk)
        for layer in output_layers(detector):
            nn.init.normal_(detector.get_parameter(f"{layer}.weight"), std=0.005)
            bias = detector.get_parameter(f"{layer}.bias").zero_()
        bias.view(1 + len(spec.labels), -1)[0] = 4
        detector.get_parameter("proposals.objectness.bias").fill_(-5)
    for weight in detector.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return detector
