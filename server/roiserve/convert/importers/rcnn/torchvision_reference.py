"""torchvision's own model for a checkpoint, to check an import against."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torch import Tensor, nn
from torchvision.models import convnext, mobilenet_v3_large, resnet, swin_transformer
from torchvision.models.detection import (
    FasterRCNN,
    backbone_utils,
    faster_rcnn,
    keypoint_rcnn,
    mask_rcnn,
    retinanet,
    rpn,
)
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from roiserve.convert.importers.rcnn.assembly.backbone import infer_backbone, takes_grey
from roiserve.convert.importers.rcnn.description import DENSE_HEAD, FIRST_LATERAL, FIRST_STAGE
from roiserve.convert.importers.rcnn.from_file import ImportedFile
from roiserve.convert.importers.rcnn.sources.torchvision import FEATURES
from roiserve.core.errors import ModelError
from roiserve.models.backbones.registry import TRUNKS
from roiserve.models.backbones.resnet import BLOCKS, WITH_BASIC_BLOCKS
from roiserve.models.backbones.staged import PATCH_SIDE
from roiserve.spec import BackboneSpec, RcnnSpec, RetinaNetSpec
from roiserve.spec.backbone import NO_NECK, ConvNeXtSpec, SwinSpec
from roiserve.spec.rcnn import PoolerSpec

_Norm = Callable[[int], nn.Module] | None
_NormAfter = Callable[[str, int], _Norm]
"""Takes a layer's name and its groups."""


def rebuild(file: ImportedFile) -> nn.Module:
    """torchvision's model for a checkpoint, on the settings that the import used."""
    spec, (_, weights) = file.model.spec, infer_backbone(file.description)
    if spec.backbone.trunk not in _TRUNK_BUILDERS:
        raise ModelError(
            f"--check cannot build torchvision's {spec.backbone.trunk}. Record its answers with "
            f"the script that `roiserve recorder` prints, and give them to `roiserve compare`."
        )
    batch_norm = partial(FrozenBatchNorm2d, eps=file.description.settings.peek("epsilon"))

    def norm_after(layer: str, groups: int) -> _Norm:
        if groups:
            return partial(nn.GroupNorm, groups)
        return batch_norm if weights.has_norm(layer) else None

    sizing, groups = spec.preprocessing, spec.backbone.norm_groups
    channels = 1 if takes_grey(spec.backbone, weights) else 3
    trunk_norm = partial(nn.GroupNorm, groups) if groups else batch_norm
    pyramid_norm = norm_after(FIRST_LATERAL, spec.backbone.pyramid_norm_groups)
    common = {
        "backbone": _backbone(spec.backbone, channels, trunk_norm, pyramid_norm),
        "min_size": sizing.short_side,
        "max_size": sizing.long_side,
        "image_mean": [value / 255 for value in sizing.mean[:channels]],
        "image_std": [value / 255 for value in sizing.std[:channels]],
    }
    if isinstance(spec, RetinaNetSpec):
        model = _retinanet(spec, weights.class_count, norm_after, common)
    else:
        model = _rcnn(spec, weights.class_count, norm_after, common)
    body = "backbone" if spec.backbone.neck == NO_NECK else "backbone.body"
    tensors = {re.sub(FEATURES, body, key): x for key, x in file.state_dict.tensors.items()}
    try:  # it may hold a head that the import has left out
        missing = model.load_state_dict(tensors, strict=False).missing_keys
    except RuntimeError as error:
        missing = [str(error)]
    if missing:
        raise ModelError(f"cannot rebuild torchvision's model to check against: {missing[0]}")
    return model.eval()


def _retinanet(
    spec: RetinaNetSpec, classes: int, norm_after: _NormAfter, common: dict[str, Any]
) -> nn.Module:
    anchors = rpn.AnchorGenerator(spec.proposals.anchor_sizes, spec.proposals.anchor_ratios)
    norm = norm_after(f"{DENSE_HEAD}.class_tower.0", spec.head.norm_groups)
    per_cell = anchors.num_anchors_per_location()[0]
    model: nn.Module = retinanet.RetinaNet(
        **common,
        num_classes=classes,
        anchor_generator=anchors,
        head=retinanet.RetinaNetHead(spec.backbone.channels, per_cell, classes, norm),
        score_thresh=spec.thresholds.min_score,
        nms_thresh=spec.thresholds.iou_threshold,
        detections_per_img=spec.thresholds.max_boxes,
        topk_candidates=spec.proposals.pre_nms_top_n,
    )
    return model


def _rcnn(
    spec: RcnnSpec, classes: int, norm_after: _NormAfter, common: dict[str, Any]
) -> nn.Module:
    proposals, head, width = spec.proposals, spec.roi_head, spec.backbone.channels
    anchors = rpn.AnchorGenerator(proposals.anchor_sizes, proposals.anchor_ratios)
    if head.convolutions or len(head.hidden_widths) != 2:
        norm = norm_after(f"{FIRST_STAGE}.convolutions.0", head.norm_groups)
        layers = ([head.convolution_width] * head.convolutions, head.hidden_widths, norm)
        box_head = faster_rcnn.FastRCNNConvFCHead((width, head.bins, head.bins), *layers)
    else:
        box_head = faster_rcnn.TwoMLPHead(width * head.bins**2, head.hidden_widths[0])
    model = FasterRCNN(
        **common,
        rpn_anchor_generator=anchors,
        rpn_head=rpn.RPNHead(width, anchors.num_anchors_per_location()[0], proposals.convolutions),
        rpn_pre_nms_top_n_test=proposals.pre_nms_top_n,
        rpn_post_nms_top_n_test=proposals.post_nms_top_n,
        rpn_score_thresh=proposals.min_score,
        box_roi_pool=_pool(head),
        box_head=box_head,
        box_predictor=faster_rcnn.FastRCNNPredictor(head.hidden_widths[-1], 1 + classes),
    )

    heads = model.roi_heads
    if masks := spec.mask_head:
        norm = norm_after("masks.predictors.0.convolutions.0", masks.norm_groups)
        inputs = (width, *masks.widths)[-1]
        heads.mask_roi_pool = _pool(masks)
        heads.mask_head = mask_rcnn.MaskRCNNHeads(width, masks.widths, 1, norm)
        heads.mask_predictor = mask_rcnn.MaskRCNNPredictor(
            inputs, masks.upsampled_width, 1 + classes
        )
    if points := spec.keypoint_head:
        inputs = (width, *points.widths)[-1]
        heads.keypoint_roi_pool = _pool(points)
        heads.keypoint_head = keypoint_rcnn.KeypointRCNNHeads(width, points.widths)
        heads.keypoint_predictor = keypoint_rcnn.KeypointRCNNPredictor(inputs, points.keypoints)
    return cast(nn.Module, model)


def _backbone(
    spec: BackboneSpec, channels: int, trunk_norm: _Norm, pyramid_norm: _Norm
) -> nn.Module:
    trunk, output_layers = _TRUNK_BUILDERS[spec.trunk](spec, trunk_norm)
    stem = next(layer for layer in trunk.modules() if isinstance(layer, nn.Conv2d))
    stem.weight = nn.Parameter(stem.get_parameter("weight")[:, :channels].clone())
    maps = TRUNKS[spec.trunk].maps(spec)
    if spec.neck == NO_NECK and isinstance(trunk, nn.Sequential):
        trunk.out_channels = maps[-1].channels  # type: ignore[assignment]
        return trunk
    taken = output_layers[spec.first_map : len(maps)]
    widths = [level.channels for level in maps[spec.first_map :]]
    extra_levels = None
    if spec.extra_levels.source != "subsample":
        inputs = widths[-1] if spec.extra_levels.source == "trunk" else spec.channels
        extra_levels = LastLevelP6P7(inputs, spec.channels)
    level_names = {layer: str(index) for index, layer in enumerate(taken)}
    backbone: nn.Module = backbone_utils.BackboneWithFPN(
        trunk, level_names, widths, spec.channels, extra_levels, pyramid_norm
    )
    if spec.swin:
        backbone.get_submodule("body").register_forward_hook(_move_channels_first)
    return backbone


def _move_channels_first(_: nn.Module, __: Any, maps: dict[str, Tensor]) -> dict[str, Tensor]:
    """What a user's wrapper does between Swin's maps [N, H, W, C] and the pyramid."""
    return {name: level.permute(0, 3, 1, 2) for name, level in maps.items()}


def _resnet(spec: BackboneSpec, norm: _Norm) -> tuple[nn.Module, list[str]]:
    trunk = resnet.ResNet(
        resnet.BasicBlock if spec.trunk in WITH_BASIC_BLOCKS else resnet.Bottleneck,
        BLOCKS[spec.trunk],
        groups=spec.groups,
        width_per_group=spec.width_per_group,
        norm_layer=norm,
    )
    return trunk, ["layer1", "layer2", "layer3", "layer4"]


def _mobilenet(_: BackboneSpec, norm: _Norm) -> tuple[nn.Module, list[str]]:
    return mobilenet_v3_large(norm_layer=norm).features, ["13", "16"]


def _swin(backbone: BackboneSpec, _: _Norm) -> tuple[nn.Module, list[str]]:
    spec = cast(SwinSpec, backbone.swin)
    classifier = swin_transformer.SwinTransformer(
        patch_size=[PATCH_SIDE] * 2,
        embed_dim=spec.widths[0],
        depths=spec.depths,
        num_heads=spec.heads,
        window_size=[spec.window] * 2,
        mlp_ratio=spec.hidden_widths[0] / spec.widths[0],
    )
    return classifier.features, list("1357")


def _convnext(backbone: BackboneSpec, _: _Norm) -> tuple[nn.Module, list[str]]:
    spec = cast(ConvNeXtSpec, backbone.convnext)
    stages = map(convnext.CNBlockConfig, spec.widths, [*spec.widths[1:], None], spec.depths)
    return convnext.ConvNeXt(list(stages)).features, list("1357")


_TRUNK_BUILDERS = {
    **dict.fromkeys(BLOCKS, _resnet),
    "mobilenet_v3_large": _mobilenet,
    "swin": _swin,
    "convnext": _convnext,
}
"""Each gives torchvision's own trunk, and the names of the layers whose outputs are its maps."""


def _pool(settings: PoolerSpec) -> MultiScaleRoIAlign:
    return MultiScaleRoIAlign(list("0123"), settings.bins, settings.sampling_ratio)
