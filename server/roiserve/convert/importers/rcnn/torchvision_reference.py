"""torchvision's own model for a checkpoint, to check an import against."""

from collections.abc import Callable
from functools import partial

from torch import nn
from torchvision.models import mobilenet_v3_large, resnet
from torchvision.models.detection import (
    FasterRCNN,
    backbone_utils,
    faster_rcnn,
    keypoint_rcnn,
    mask_rcnn,
    rpn,
)
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from roiserve.convert.importers.rcnn.assembly.backbone import takes_grey
from roiserve.convert.importers.rcnn.description import FIRST_LATERAL, FIRST_STAGE
from roiserve.convert.importers.rcnn.from_file import ImportedFile
from roiserve.core.errors import ModelError
from roiserve.models.backbones.registry import TRUNKS
from roiserve.models.backbones.resnet import BLOCKS, WITH_BASIC_BLOCKS
from roiserve.spec import BackboneSpec
from roiserve.spec.imported import PoolerSpec

_Norm = Callable[[int], nn.Module] | None


def rebuild(file: ImportedFile) -> FasterRCNN:
    """torchvision's model for a checkpoint, on the settings that the import used."""
    spec, weights = file.model.spec, file.description.weights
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

    sizing, proposals, head = spec.preprocessing, spec.proposals, spec.roi_head
    channels = 1 if takes_grey(spec.backbone, weights) else 3
    width, classes = spec.backbone.channels, weights.class_count
    groups = spec.backbone.norm_groups
    trunk_norm = partial(nn.GroupNorm, groups) if groups else batch_norm
    pyramid_norm = norm_after(FIRST_LATERAL, spec.backbone.pyramid_norm_groups)
    anchors = rpn.AnchorGenerator(proposals.anchor_sizes, proposals.anchor_ratios)
    if head.convolutions or len(head.hidden_widths) != 2:
        norm = norm_after(f"{FIRST_STAGE}.convolutions.0", head.norm_groups)
        layers = ([head.convolution_width] * head.convolutions, head.hidden_widths, norm)
        box_head = faster_rcnn.FastRCNNConvFCHead((width, head.bins, head.bins), *layers)
    else:
        box_head = faster_rcnn.TwoMLPHead(width * head.bins**2, head.hidden_widths[0])
    model = FasterRCNN(
        _backbone(spec.backbone, channels, trunk_norm, pyramid_norm),
        min_size=sizing.short_side,
        max_size=sizing.long_side,
        image_mean=[value / 255 for value in sizing.mean[:channels]],
        image_std=[value / 255 for value in sizing.std[:channels]],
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
    try:  # it may hold a head that the import has left out
        missing = model.load_state_dict(file.state_dict.tensors, strict=False).missing_keys
    except RuntimeError as error:
        missing = [str(error)]
    if missing:
        raise ModelError(f"cannot rebuild torchvision's model to check against: {missing[0]}")
    return model.eval()


def _backbone(
    spec: BackboneSpec, channels: int, trunk_norm: _Norm, pyramid_norm: _Norm
) -> nn.Module:
    trunk, output_layers = _TRUNK_BUILDERS[spec.trunk](spec, trunk_norm)
    stem = trunk.get_submodule(TRUNKS[spec.trunk].stem)
    stem.weight = nn.Parameter(stem.get_parameter("weight")[:, :channels].clone())
    level_names = {layer: str(index) for index, layer in enumerate(output_layers)}
    widths = [level.channels for level in TRUNKS[spec.trunk].maps]
    return backbone_utils.BackboneWithFPN(  # type: ignore[no-any-return]
        trunk, level_names, widths, spec.channels, norm_layer=pyramid_norm
    )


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


_TRUNK_BUILDERS = {**dict.fromkeys(BLOCKS, _resnet), "mobilenet_v3_large": _mobilenet}
"""Each gives torchvision's own trunk, and the names of the layers whose outputs are its maps."""


def _pool(settings: PoolerSpec) -> MultiScaleRoIAlign:
    return MultiScaleRoIAlign(list("0123"), settings.bins, settings.sampling_ratio)
