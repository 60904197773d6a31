"""YOLOv3 (Redmon and Farhadi, 2018), and other networks of Darknet's layers."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

import roiserve_ops
from roiserve.models.detector import Detections, Detector, ImageBatch
from roiserve.models.layers.boxes import clip_boxes, is_large_enough
from roiserve.models.layers.conv import Conv
from roiserve.spec import darknet as spec

_LEAK = 0.1
_MIN_SIDE = 1e-3
_CANDIDATES = 4096


class Darknet(nn.Module):
    """Runs Darknet's layers on pixels [N, 3, H, W], and returns the `yolo` layers' inputs."""

    def __init__(self, settings: spec.DarknetSpec) -> None:
        super().__init__()
        layers, shapes = settings.layers, spec.shapes(settings.layers, settings.preprocessing)
        self.layers, self.convolutions = layers, nn.ModuleDict()
        self._sources = _fuse_shortcuts(layers)
        self._last_reader = {
            source: index for index, sources in enumerate(self._sources) for source in sources
        }
        for index, layer in enumerate(layers):
            if isinstance(layer, spec.Convolution):
                self.convolutions[str(index)] = Conv(
                    *(shapes[index - 1].channels, layer.filters, layer.size, layer.stride),
                    padding=layer.padding,
                    groups=layer.groups,
                    relu=layer.activation != "linear",
                    negative_slope=_LEAK if layer.activation == "leaky" else 0.0,
                    residual_last=len(self._sources[index]) == 2,
                )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        outputs, grids = {-1: pixels}, []
        for index, (layer, sources) in enumerate(zip(self.layers, self._sources, strict=True)):
            outputs[index] = self._apply_layer(
                index, layer, [outputs[source] for source in sources]
            )
            if isinstance(layer, spec.Yolo):
                grids.append(outputs[index])
            for source in sources:
                if self._last_reader[source] == index:
                    outputs.pop(source, None)
        return grids

    def _apply_layer(self, index: int, layer: spec.Layer, inputs: list[Tensor]) -> Tensor:
        match layer:
            case spec.Convolution():
                output: Tensor = self.convolutions[str(index)](*inputs)
                return output
            case spec.Shortcut() if len(inputs) > 1:
                return inputs[0] + inputs[1]
            case spec.Route() if len(inputs) > 1:
                return torch.cat(inputs, 1)
            case spec.Upsample():
                larger: Tensor = functional.interpolate(inputs[0], scale_factor=layer.stride)
                return larger
            case spec.MaxPool():
                return _max_pool(inputs[0], layer.size, layer.stride)
        return inputs[0]


def _fuse_shortcuts(layers: Sequence[spec.Layer]) -> list[Sequence[int]]:
    """The layers that each layer reads.

    A convolution that only a shortcut reads takes over that shortcut's sum, so that one kernel can
    do both. The shortcut is then left with one source, which it passes on.
    """
    sources = [layer.sources(index) for index, layer in enumerate(layers)]
    reader_counts = Counter(chain.from_iterable(sources))
    for index, (layer, following) in enumerate(pairwise(layers)):
        is_pair = isinstance(layer, spec.Convolution) and isinstance(following, spec.Shortcut)
        if is_pair and reader_counts[index] == 1:
            _, skipped_from = sources[index + 1]
            sources[index], sources[index + 1] = (index - 1, skipped_from), (index,)
    return sources


def _max_pool(input: Tensor, size: int, stride: int) -> Tensor:
    """Max pooling as in Darknet, which pads by size - 1, with any odd cell right and below."""
    if size == stride == 2:  # spares the copy
        return functional.max_pool2d(input, 2, ceil_mode=True)
    if size % 2 == 0:
        input = functional.pad(input, (0, 1, 0, 1), value=-torch.inf)
    return functional.max_pool2d(input, size, stride, (size - 1) // 2)


class YoloPostprocessor(nn.Module):
    """Decodes the grids into boxes, suppresses them, and takes off any letterbox."""

    anchors: Tensor

    def __init__(self, settings: spec.DarknetSpec) -> None:
        super().__init__()
        heads = [layer for layer in settings.layers if isinstance(layer, spec.Yolo)]
        self.thresholds, self.classes = settings.thresholds, len(settings.labels)
        self.centre_scales = [head.centre_scale for head in heads]
        anchors = torch.tensor([anchor for head in heads for anchor in head.anchors])
        self.register_buffer("anchors", anchors, persistent=False)

    def forward(self, grids: Sequence[Tensor], batch: ImageBatch) -> Detections:
        height, width = batch.pixels.shape[2:]
        kept = roiserve_ops.select_from_grids(
            grids,
            self.anchors,
            (height, width),
            min_score=self.thresholds.min_score,
            iou_threshold=self.thresholds.iou_threshold,
            pre_nms_top_n=max(_CANDIDATES, self.thresholds.max_boxes),
            post_nms_top_n=self.thresholds.max_boxes,
            centre_scales=self.centre_scales,
            wanted=batch.class_mask,
        )
        # A letterboxed image lies in the middle of its canvas.
        margins = torch.stack([width - batch.sizes[:, 1], height - batch.sizes[:, 0]], 1) / 2
        boxes = clip_boxes(kept.boxes - margins.floor().repeat(1, 2)[:, None], batch.sizes)
        # Boxes that lay wholly in the border go. No IoU is above 1, so the others keep their order.
        inside = roiserve_ops.select_boxes(
            boxes,
            kept.scores * is_large_enough(boxes, _MIN_SIDE),
            min_score=self.thresholds.min_score,
            iou_threshold=1.0,
            pre_nms_top_n=self.thresholds.max_boxes,
            post_nms_top_n=self.thresholds.max_boxes,
        )
        labels = kept.indices.gather(1, inside.indices.clamp(min=0)) % self.classes
        return Detections(inside.boxes, inside.scores, labels, inside.counts)


class YoloDetector(Detector):
    """A YOLOv3: Darknet's layers, and then selection from their grids."""

    def __init__(self, settings: spec.DarknetSpec) -> None:
        super().__init__()
        self.backbone = Darknet(settings)
        self.suppression = YoloPostprocessor(settings)

    def forward(self, batch: ImageBatch) -> Detections:
        detections: Detections = self.suppression(self.backbone(batch.pixels), batch)
        return detections
