"""The table of model families: for each, how to build its network, and what suits it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import nn

from roiserve.core.errors import ModelError
from roiserve.models.backbones import registry as backbones
from roiserve.models.backbones.base import Backbone
from roiserve.models.backbones.resnet import RESNETS, ResNet
from roiserve.models.backbones.single_level_neck import MaskNeck, SingleLevelNeck
from roiserve.models.detector import Detector
from roiserve.models.dpm.detector import DpmDetector
from roiserve.models.layers.suppression import NonMaxSuppression
from roiserve.models.retinanet import RetinaNet
from roiserve.models.two_stage.box_heads.base import RefineThenClassifyHead
from roiserve.models.two_stage.box_heads.cascade import CascadeHead
from roiserve.models.two_stage.box_heads.fpn_head import PyramidBoxHead
from roiserve.models.two_stage.box_heads.light_head import LightHead
from roiserve.models.two_stage.box_heads.res5 import Res5BoxHead
from roiserve.models.two_stage.box_heads.rfcn import DeformableHead, PositionSensitiveHead
from roiserve.models.two_stage.detector import TwoStageDetector
from roiserve.models.two_stage.fpn_rpn import PyramidRpn
from roiserve.models.two_stage.instance_heads import InstanceHead
from roiserve.models.two_stage.instance_heads.keypoints import KeypointHead
from roiserve.models.two_stage.instance_heads.light_masks import LightMaskHead
from roiserve.models.two_stage.instance_heads.masks import MaskHead
from roiserve.models.two_stage.mask_scoring import MaskScoring
from roiserve.models.two_stage.rpn import SingleLevelRpn
from roiserve.models.yolo.detector import YoloDetector
from roiserve.spec import (
    BackboneSource,
    BackboneSpec,
    DarknetSpec,
    DpmSpec,
    ModelSpec,
    RcnnSpec,
    RetinaNetSpec,
    TrainedFamily,
    TrainedSpec,
)
from roiserve.spec.rcnn import BoxHeadSpec, PoolerSpec

_Spec = TypeVar("_Spec", bound=ModelSpec)
_Imported = TypeVar("_Imported", RcnnSpec, RetinaNetSpec)
_CANDIDATES_PER_BOX = 20
_BOX_HEADS: dict[TrainedFamily, Callable[[int, int, int], RefineThenClassifyHead]] = {
    "rfcn": PositionSensitiveHead,
    "deformable-rfcn": DeformableHead,
    "faster-rcnn": LightHead,
}


def build_trained(spec: TrainedSpec, trunk: ResNet | None = None) -> TwoStageDetector:
    """A detector of the kind that we train. A trunk that is to come from the hub is left empty."""
    if trunk is None:
        with torch.device("meta" if spec.backbone else "cpu"):
            trunk = ResNet()
    neck = (MaskNeck if spec.mask_head else SingleLevelNeck)(trunk.maps)
    return TwoStageDetector(
        backbone=Backbone(trunk, neck),
        proposals=SingleLevelRpn(neck.WIDTH, neck.STRIDE, spec.proposals),
        roi_head=_BOX_HEADS[spec.family](neck.WIDTH, neck.STRIDE, len(spec.labels)),
        suppression=NonMaxSuppression(
            spec.thresholds, _CANDIDATES_PER_BOX * spec.thresholds.max_boxes
        ),
        instance_heads=[LightMaskHead(len(spec.labels))] if spec.mask_head else [],
    )


def build_rcnn(spec: RcnnSpec, heads_only: bool = False) -> TwoStageDetector:
    """An R-CNN as another framework trained it."""
    maps = backbones.output_maps(spec.backbone)
    box_head: nn.Module
    res5 = mask_scoring = None
    if spec.roi_head.later_delta_weights:
        box_head = CascadeHead(spec, maps)
    elif spec.roi_head.res5:
        box_head = Res5BoxHead(spec, maps, spec.roi_head.delta_weights)
        res5 = box_head.run_res5
    else:
        box_head = PyramidBoxHead(spec, maps, spec.roi_head.delta_weights)
    instance_heads: list[InstanceHead] = []
    if spec.mask_head:
        instance_heads.append(masks := MaskHead(spec, spec.mask_head, maps, res5))
        if spec.mask_head.scoring:
            mask_scoring = MaskScoring(spec, spec.mask_head.scoring, masks)
    if spec.keypoint_head:
        instance_heads.append(KeypointHead(spec, spec.keypoint_head, maps))
    return TwoStageDetector(
        backbone=backbones.build_backbone(spec.backbone, heads_only),
        proposals=PyramidRpn(spec, maps),
        roi_head=box_head,
        suppression=NonMaxSuppression.from_spec(spec),
        instance_heads=instance_heads,
        mask_scoring=mask_scoring,
    )


def build_retinanet(spec: RetinaNetSpec, heads_only: bool = False) -> RetinaNet:
    backbone = backbones.build_backbone(spec.backbone, heads_only)
    return RetinaNet(spec, backbone, backbones.output_maps(spec.backbone))


def validate_imported(spec: RcnnSpec | RetinaNetSpec) -> None:
    """Raises `ModelError` unless the anchors and the heads fit the backbone's maps."""
    strides = [level.stride for level in backbones.output_maps(spec.backbone)]
    if not len(spec.proposals.anchor_sizes) == len(spec.proposals.anchor_ratios) == len(strides):
        raise ModelError(f"anchor_sizes and anchor_ratios need {len(strides)} levels each")
    for name, head in spec:
        if isinstance(head, PoolerSpec) and len(set(strides[head.pooled_levels])) < head.levels:
            raise ModelError(f"{name}.levels is more than the pyramid has at different strides")
        if isinstance(head, BoxHeadSpec) and head.res5 and not _ends_at_c4(spec.backbone):
            raise ModelError(f"{name}.res5 needs a ResNet of three stages, with no dilation")


def _ends_at_c4(backbone: BackboneSpec) -> bool:
    return backbone.trunk in RESNETS and backbone.stages == 3 and not backbone.dilated


@dataclass(frozen=True)
class Family(Generic[_Spec]):
    """What the rest of the server needs to know of one family. Each function takes its spec."""

    spec: type[_Spec]
    """The form of its `model.json`."""
    build: Callable[[_Spec], Detector]
    """Makes the network, whose weights are still to be loaded."""
    activations_per_pixel: Callable[[_Spec], int]
    """An estimate of the memory that running it takes, in values for each pixel of its input.

    One image takes 66 in R-FCN and 96 in an R50-FPN. The rest allows for several canvases.
    """
    operators: Literal["two_stage", "yolo", "dpm"] = "two_stage"
    """Which of our kernels it uses, and so which are checked on a GPU."""
    hub_trunk: Callable[[_Spec], BackboneSource | None] = lambda _: None
    """Where the trunk's weights come from, if the folder holds only the heads'."""
    is_overhead_bound: Callable[[_Spec], bool] = lambda _: False
    """Whether PyTorch's calls would cost more than the layers' work."""
    prefers_winograd: Callable[[_Spec], bool] = lambda _: False
    """Whether its maps are large enough for Winograd's convolution, which only PyTorch has."""
    validate: Callable[[_Spec], None] = lambda _: None
    """Raises `ModelError` for settings that do not fit the network, which a spec cannot tell."""


def _imported_family(
    spec: type[_Imported], build: Callable[[_Imported], Detector]
) -> Family[_Imported]:
    return Family(
        spec,
        build,
        lambda spec: backbones.activations_per_pixel(spec.backbone),
        prefers_winograd=lambda spec: backbones.prefers_winograd(spec.backbone),
        validate=validate_imported,
    )


_TRAINED = Family(TrainedSpec, build_trained, lambda _: 200, hub_trunk=lambda spec: spec.backbone)
FAMILIES: dict[str, Family[Any]] = {
    "rfcn": _TRAINED,
    "deformable-rfcn": _TRAINED,
    "faster-rcnn": _TRAINED,
    "faster-rcnn-fpn": _imported_family(RcnnSpec, build_rcnn),
    "retinanet": _imported_family(RetinaNetSpec, build_retinanet),
    "yolov3": Family(
        DarknetSpec,
        YoloDetector,
        lambda spec: 50 if spec.has_grouped_convs else 150,
        "yolo",
        is_overhead_bound=lambda spec: spec.has_grouped_convs,
        prefers_winograd=lambda spec: not spec.has_grouped_convs,
    ),
    "dpm": Family(DpmSpec, DpmDetector, lambda _: 0, "dpm"),  # its sides are only a limit
}
