"""torchvision's own model for a checkpoint, to check an import against."""

from collections.abc import Callable
from functools import partial

from PIL import Image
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

from roiserve.comparison.predictions import UNUSED, Predictions
from roiserve.comparison.recordings import CocoResult
from roiserve.convert.importers.rcnn.infer_spec import FIRST_STAGE, STEM, class_count, is_grey
from roiserve.convert.importers.rcnn.layouts import Layout
from roiserve.convert.importers.recorder import run_torchvision
from roiserve.core.errors import ModelError
from roiserve.models.backbones.resnet import BLOCKS, WITH_BASIC_BLOCKS
from roiserve.spec import ImportedSpec
from roiserve.spec.imported import PoolerSpec

_Norm = Callable[[int], nn.Module] | None


def torchvisions_answer(model: FasterRCNN, image: Image.Image, spec: ImportedSpec) -> Predictions:
    """The model's own result, under the spec's labels."""
    numbers = spec.coco_ids if spec.roi_head.unused_classes else range(1, len(spec.labels) + 1)
    names = dict(zip(numbers, spec.labels, strict=True))
    rows = [CocoResult(image_id=0, **one) for one in run_torchvision(model, image)]
    detections = [row.detection(names.get(row.category_id, UNUSED)) for row in rows]
    return Predictions(detections, spec.thresholds.min_score, spec.thresholds.max_boxes)


def rebuild(spec: ImportedSpec, layout: Layout, epsilon: float) -> FasterRCNN:
    """torchvision's model for a checkpoint, on the settings that the import used."""

    def norm_after(layer: str, groups: int) -> _Norm:
        if groups:
            return partial(nn.GroupNorm, groups)
        has_norm = f"{layer}.norm.weight" in layout.weights
        return partial(FrozenBatchNorm2d, eps=epsilon) if has_norm else None

    sizing, proposals, head = spec.preprocessing, spec.proposals, spec.roi_head
    channels, width, classes = (
        1 if is_grey(layout) else 3,
        spec.backbone.channels,
        class_count(layout),
    )
    anchors = rpn.AnchorGenerator(proposals.anchor_sizes, proposals.anchor_ratios)
    if head.convolutions or len(head.hidden_widths) != 2:
        norm = norm_after(f"{FIRST_STAGE}.convolutions.0", head.norm_groups)
        layers = ([head.convolution_width] * head.convolutions, head.hidden_widths, norm)
        box_head = faster_rcnn.FastRCNNConvFCHead((width, head.bins, head.bins), *layers)
    else:
        box_head = faster_rcnn.TwoMLPHead(width * head.bins**2, head.hidden_widths[0])
    model = FasterRCNN(
        _backbone(spec, channels, norm_after, epsilon),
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
        missing = model.load_state_dict(layout.state_dict, strict=False).missing_keys
    except RuntimeError as error:
        missing = [str(error)]
    if missing:
        raise ModelError(f"cannot rebuild torchvision's model to check against: {missing[0]}")
    return model.eval()


def _backbone(
    spec: ImportedSpec, channels: int, norm_after: Callable[[str, int], _Norm], epsilon: float
) -> nn.Module:
    settings = spec.backbone
    pyramid_norm = norm_after("backbone.neck.lateral.0", settings.pyramid_norm_groups)
    if settings.trunk in BLOCKS:
        trunk = resnet.ResNet(
            resnet.BasicBlock if settings.trunk in WITH_BASIC_BLOCKS else resnet.Bottleneck,
            BLOCKS[settings.trunk],
            groups=settings.groups,
            width_per_group=settings.width_per_group,
            norm_layer=norm_after(STEM, settings.norm_groups),
        )
        stem = trunk.conv1
        layers = {f"layer{index + 1}": str(index) for index in range(4)}
        widths = [64 * trunk.layer1[0].expansion << index for index in range(4)]
    else:
        trunk = mobilenet_v3_large(norm_layer=partial(FrozenBatchNorm2d, eps=epsilon)).features
        stem, layers, widths = trunk[0][0], {"13": "0", "16": "1"}, [160, 960]
    stem.weight = nn.Parameter(stem.weight[:, :channels].clone())
    return backbone_utils.BackboneWithFPN(  # type: ignore[no-any-return]
        trunk, layers, widths, settings.channels, norm_layer=pyramid_norm
    )


def _pool(settings: PoolerSpec) -> MultiScaleRoIAlign:
    return MultiScaleRoIAlign(list("0123"), settings.bins, settings.sampling_ratio)
