"""The table of model families: for each, how to build its network, and what suits it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import nn

from roiserve.core.errors import ModelError
from roiserve.models.backbones.fpn import FeaturePyramidNetwork
from roiserve.models.backbones.mobilenet import MobileNet
from roiserve.models.backbones.neck import MaskNeck, Neck
from roiserve.models.backbones.resnet import ResNet
from roiserve.models.detector import Detector
from roiserve.models.dpm.detector import PartDetector
from roiserve.models.two_stage.box_heads.base import RefiningHead
from roiserve.models.two_stage.box_heads.cascade import CascadeHead
from roiserve.models.two_stage.box_heads.fpn_head import PyramidBoxHead
from roiserve.models.two_stage.box_heads.light_head import LightHead
from roiserve.models.two_stage.box_heads.rfcn import DeformableHead, PositionSensitiveHead
from roiserve.models.two_stage.conventions import CONVENTIONS
from roiserve.models.two_stage.detector import Backbone, Suppression, TwoStageDetector
from roiserve.models.two_stage.fpn_rpn import PyramidProposalNetwork
from roiserve.models.two_stage.instance_heads import InstanceHead
from roiserve.models.two_stage.instance_heads.keypoints import KeypointHead
from roiserve.models.two_stage.instance_heads.light_masks import LightMaskHead
from roiserve.models.two_stage.instance_heads.masks import MaskHead
from roiserve.models.two_stage.rpn import ProposalNetwork
from roiserve.models.yolo.detector import YoloDetector
from roiserve.spec import (
    BackboneSource,
    DarknetSpec,
    DpmSpec,
    ImportedSpec,
    ModelSpec,
    PyramidBackbone,
    TrainedFamily,
    TrainedSpec,
)

_Spec = TypeVar("_Spec", bound=ModelSpec)
_CANDIDATES_PER_BOX = 20
_MAX_CANDIDATES = 20_000
_BOX_HEADS: dict[TrainedFamily, Callable[[int, int, int], RefiningHead]] = {
    "rfcn": PositionSensitiveHead,
    "deformable-rfcn": DeformableHead,
    "faster-rcnn": LightHead,
}


def build_trained(spec: TrainedSpec, trunk: ResNet | None = None) -> TwoStageDetector:
    """A detector of the kind that we train. A trunk that is to come from the hub is left empty."""
    if trunk is None:
        with torch.device("meta" if spec.backbone else "cpu"):
            trunk = ResNet()
    return TwoStageDetector(
        backbone=Backbone(trunk, MaskNeck() if spec.mask_head else Neck()),
        proposals=ProposalNetwork(Neck.WIDTH, Neck.STRIDE, spec.proposals),
        roi_head=_BOX_HEADS[spec.family](Neck.WIDTH, Neck.STRIDE, len(spec.labels)),
        suppression=Suppression(spec.thresholds, _CANDIDATES_PER_BOX * spec.thresholds.max_boxes),
        instance_heads=[LightMaskHead(len(spec.labels))] if spec.mask_head else [],
    )


def build_imported(spec: ImportedSpec, exported: nn.Module | None = None) -> TwoStageDetector:
    """An R-CNN as another framework trained it. `exported` is a backbone that we do not build."""
    is_cascade = bool(spec.roi_head.later_delta_weights)
    instance_heads: list[InstanceHead] = []
    if spec.mask_head:
        instance_heads.append(MaskHead(spec, spec.mask_head))
    if spec.keypoint_head:
        instance_heads.append(KeypointHead(spec, spec.keypoint_head))
    # The sources suppress all that pass `min_score`. At 0.05, a proposal has at most 20 of those.
    min_side = CONVENTIONS[spec.origin].min_side_after_nms
    return TwoStageDetector(
        backbone=Backbone(exported, nn.Identity()) if exported else _build_pyramid(spec.backbone),
        proposals=PyramidProposalNetwork(spec),
        roi_head=CascadeHead(spec)
        if is_cascade
        else PyramidBoxHead(spec, spec.roi_head.delta_weights),
        suppression=Suppression(spec.thresholds, _MAX_CANDIDATES, min_side),
        instance_heads=instance_heads,
    )


def _build_pyramid(settings: PyramidBackbone) -> Backbone:
    if settings.trunk == "exported":
        raise ModelError(
            "this model's backbone exists only in its ONNX graph, so only --engine onnxruntime can "
            "run it. To change it, call roiserve.import_torchvision again."
        )
    trunk = ResNet(settings) if settings.is_resnet else MobileNet()
    return Backbone(trunk, FeaturePyramidNetwork(trunk.widths, settings))


@dataclass(frozen=True)
class Family(Generic[_Spec]):
    """What the rest of the server needs to know of one family. Each function takes its spec."""

    spec: type[_Spec]
    """The form of its `model.json`."""
    build: Callable[[_Spec], Detector]
    """Makes the network, whose weights are still to be loaded."""
    values_per_pixel: Callable[[_Spec], int]
    """An estimate of the memory that running it takes, in values for each pixel of its input.

    One image takes 66 in R-FCN and 96 in an R50-FPN. The rest allows for several canvases.
    """
    operators: Literal["two_stage", "yolo", "dpm"] = "two_stage"
    """Which of our kernels it uses, and so which are checked on a GPU."""
    hub_trunk: Callable[[_Spec], BackboneSource | None] = lambda _: None
    """Where the trunk's weights come from, if the folder holds only the heads'."""
    has_tiny_layers: Callable[[_Spec], bool] = lambda _: False
    """Whether PyTorch's calls would cost more than the layers' work."""
    has_large_maps: Callable[[_Spec], bool] = lambda _: False
    """Whether its maps are large enough for Winograd's convolution, which only PyTorch has."""


_TRAINED = Family(TrainedSpec, build_trained, lambda _: 200, hub_trunk=lambda spec: spec.backbone)
FAMILIES: dict[str, Family[Any]] = {
    "rfcn": _TRAINED,
    "deformable-rfcn": _TRAINED,
    "faster-rcnn": _TRAINED,
    "faster-rcnn-fpn": Family(
        ImportedSpec,
        build_imported,
        lambda spec: 200 if spec.backbone.is_resnet else 50,
        has_large_maps=lambda spec: spec.backbone.is_resnet,
    ),
    "yolov3": Family(
        DarknetSpec,
        YoloDetector,
        lambda spec: 50 if spec.has_groups else 150,
        "yolo",
        has_tiny_layers=lambda spec: spec.has_groups,
        has_large_maps=lambda spec: not spec.has_groups,
    ),
    "dpm": Family(DpmSpec, PartDetector, lambda _: 0, "dpm"),  # its sides are only a limit
}
