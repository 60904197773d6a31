"""The model that training starts from, and how it sees the photos."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from roiserve.images.sizing import Sizing
from roiserve.models.hub import DETR_RESNET_50
from roiserve.models.resnet import ResNet50
from roiserve.models.rfcn import BINS, build_rfcn
from roiserve.models.spec import ModelSpec, Preprocessing, Proposals, Thresholds
from roiserve.models.two_stage import TwoStageDetector
from roiserve.training.features import View
from roiserve.training.voc import LabelledPhoto

OUTPUT_LAYERS = (
    "proposals.objectness",
    "proposals.deltas",
    "roi_head.box_maps",
    "roi_head.class_maps",
)
_MIRRORED_SCALE = 5 / 6


def default_spec(labels: Sequence[str]) -> ModelSpec:
    return ModelSpec(
        format_version=1,
        family="rfcn",
        labels=tuple(labels),
        preprocessing=Preprocessing(
            short_side=448,
            long_side=576,
            canvas_step=64,
            reduced_decoding=True,
            mean=(123.675, 116.28, 103.53),
            std=(58.395, 57.12, 57.375),
        ),
        backbone=DETR_RESNET_50,
        proposals=Proposals(
            anchor_sizes=(32, 64, 128, 256, 400),
            anchor_ratios=(0.5, 1, 2),
            pre_nms_top_n=2000,
            post_nms_top_n=150,
            iou_threshold=0.7,
        ),
        thresholds=Thresholds(min_score=0.01, iou_threshold=0.35, max_boxes=100),
    )


def untrained_detector(spec: ModelSpec, trunk: ResNet50, seed: int) -> TwoStageDetector:
    """It starts out moving no box and expecting background, as most regions are."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        detector = build_rfcn(spec, trunk)
        for layer in OUTPUT_LAYERS:
            nn.init.normal_(detector.get_parameter(f"{layer}.weight"), std=0.005)
            detector.get_parameter(f"{layer}.bias").zero_()
        detector.get_parameter("proposals.objectness.bias").fill_(-5)
        detector.get_parameter("roi_head.class_maps.bias")[: BINS**2] = 4
    for weight in detector.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return detector


def views_of(photo: LabelledPhoto, sizing: Sizing) -> tuple[View, View]:
    """As it is served, and mirrored and smaller: two augmentations for one more set of features."""
    plain = replace(sizing, canvas_step=ResNet50.STRIDE)
    short, long = (round(side * _MIRRORED_SCALE) for side in (plain.short_side, plain.long_side))
    smaller = replace(plain, short_side=short, long_side=long)
    return View(photo, plain, mirrored=False), View(photo, smaller, mirrored=True)
