"""torchvision in eager mode, with no server, and with its images decoded ahead and on the device.

It has no R-FCN, so that peer is our network on torchvision's operators.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from benchmarks.compare.models import decode
from benchmarks.gpu_check.results import DEVICE, IMAGES, IS_REHEARSAL, MODELS, record
from benchmarks.timing import median_milliseconds
from roiserve.models.layers.boxes import apply_deltas
from roiserve.models.two_stage.box_heads.base import BINS, DELTA_SCALE, SAMPLING_RATIO
from roiserve.store.folder import load_model

_BATCH_SIZES = (1,) if IS_REHEARSAL else (1, 8, 16)
_PRECISIONS = ("fp32",) if IS_REHEARSAL else ("fp32", "fp16")
_ROUNDS = 1 if IS_REHEARSAL else 5
Results = list[dict[str, Tensor]]


class TorchvisionRfcn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        model = load_model(str(MODELS / "rfcn"))
        self.spec: Any = model.spec
        self.network: Any = model.detector
        sizing: Any = self.spec.preprocessing
        mean, std = ([value / 255 for value in values] for values in (sizing.mean, sizing.std))
        self.transform = GeneralizedRCNNTransform(
            sizing.short_side, sizing.long_side, mean, std, sizing.canvas_step
        )

    def forward(self, images: Sequence[Tensor]) -> Results:
        batch, _ = self.transform(images)
        head, sizes = self.network.roi_head, batch.image_sizes
        features = self.network.backbone(batch.tensors)
        logits, deltas, anchors = self.network.proposals.score_anchors(features)
        proposed = map(partial(self._propose, anchors), logits.float(), deltas.float(), sizes)
        proposals, objectness = zip(*proposed, strict=True)

        all_deltas = self._vote(head.box_maps(features), proposals)
        boxes = [
            ops.clip_boxes_to_image(apply_deltas(some, their_deltas * DELTA_SCALE), size)
            for some, their_deltas, size in zip(proposals, all_deltas, sizes, strict=True)
        ]
        votes = self._vote(head.class_maps(features), boxes)
        return list(map(self._suppress, boxes, votes, objectness))

    def _propose(
        self, anchors: Tensor, logits: Tensor, deltas: Tensor, size: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        settings = self.spec.proposals
        logits, best = logits.topk(settings.pre_nms_top_n)
        boxes = ops.clip_boxes_to_image(apply_deltas(anchors[best], deltas[best]), size)
        kept = ops.nms(boxes, logits, settings.iou_threshold)[: settings.post_nms_top_n]
        return boxes[kept], logits[kept].sigmoid()

    def _vote(self, maps: Tensor, boxes: Sequence[Tensor]) -> Sequence[Tensor]:
        scale = self.network.roi_head.scale
        pooled: Tensor = ops.ps_roi_align(maps.float(), list(boxes), BINS, scale, SAMPLING_RATIO)
        return torch.split(pooled.mean((2, 3)), [len(some) for some in boxes])

    def _suppress(self, boxes: Tensor, votes: Tensor, objectness: Tensor) -> dict[str, Tensor]:
        limits = self.spec.thresholds
        scores = (functional.softmax(votes, 1)[:, 1:].square() * objectness[:, None]) ** (1 / 3)
        rows, labels = torch.where(scores >= limits.min_score)
        boxes, scores = boxes[rows], scores[rows, labels]
        kept = ops.batched_nms(boxes, scores, labels, limits.iou_threshold)[: limits.max_boxes]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


def _fpn() -> nn.Module:
    model: nn.Module = fasterrcnn_resnet50_fpn(weights_backbone=None)
    model.load_state_dict(torch.load(MODELS / "torchvision.pth"))
    return model


@torch.inference_mode()
def _detect(model: nn.Module, images: list[Tensor], precision: str) -> object:
    with torch.autocast(images[0].device.type, enabled=precision == "fp16"):
        return [{name: part.cpu() for name, part in answer.items()} for answer in model(images)]


def main() -> None:
    device = torch.device(DEVICE)
    image = decode((IMAGES / "0.jpg").read_bytes()).to(device)
    peers: dict[str, Callable[[], nn.Module]] = {"fpn": _fpn, "rfcn": TorchvisionRfcn}
    for name, make in peers.items():
        model = make().eval().to(device).to(memory_format=torch.channels_last)
        for precision, size in product(_PRECISIONS, _BATCH_SIZES):
            run = partial(_detect, model, [image] * size, precision)
            (milliseconds,) = median_milliseconds([run], device, _ROUNDS)
            speed = {"ms": milliseconds, "images_per_second": 1000 * size / milliseconds}
            record("torchvision", model=name, precision=precision, batch=size, **speed)


if __name__ == "__main__":
    main()
