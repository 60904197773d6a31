"""The contract between a model family and everything that runs it."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from roiserve.core.images import Size
from roiserve.core.instances import KEYPOINTS, ExtraOutput, Instances

BOX_OUTPUTS = ("boxes", "scores", "labels", "counts")
"""The outputs that every detector has. In an exported graph, any extras follow them."""


class ImageBatch(NamedTuple):
    """A detector's input: N images, each padded to the same canvas."""

    pixels: Tensor
    """[N, 3, canvas height, canvas width], normalised, and padded as the model asks."""
    sizes: Tensor
    """float32 [N, 2]: each image's height and width without the padding."""
    class_mask: Tensor | None = None
    """bool [N, classes]: which to look for in each image. None means all."""
    row_limits: Tensor | None = None
    """float32 [N, 2]: each image's `RowLimit`. With None, no shape inside depends on the data."""


class ResizedImage(Protocol):
    """An image's size as it came, and as the model saw it."""

    @property
    def original(self) -> Size: ...
    @property
    def resized(self) -> Size: ...


class Detections(NamedTuple):
    """A detector's output: each image's objects, best first.

    They are padded to a fixed K rows, so that no size depends on the data.
    """

    boxes: Tensor
    """float32 [N, K, 4] as x1, y1, x2, y2, in pixels of the resized image and clipped to it."""
    scores: Tensor
    """float32 [N, K]"""
    labels: Tensor
    """int64 [N, K]: positions in the model's labels."""
    counts: Tensor
    """int64 [N]: how many of the K rows are real."""
    extras: Mapping[str, Tensor] = MappingProxyType({})
    """float32 [N, K, ...] for each of the detector's `extra_outputs`, by name."""

    @classmethod
    def zeros(
        cls, images: int, rows: int, device: torch.device, extras: Sequence[ExtraOutput] = ()
    ) -> "Detections":
        return cls(
            torch.zeros(images, rows, 4, device=device),
            torch.zeros(images, rows, device=device),
            torch.zeros(images, rows, dtype=torch.int64, device=device),
            torch.zeros(images, dtype=torch.int64, device=device),
            {name: torch.zeros(images, rows, *shape, device=device) for name, shape in extras},
        )

    def by_name(self) -> dict[str, Tensor]:
        """Every tensor, in the order of an exported graph's outputs."""
        box_tensors = (self.boxes, self.scores, self.labels, self.counts)
        return {**dict(zip(BOX_OUTPUTS, box_tensors, strict=True)), **self.extras}

    def packed(self) -> Tensor:
        """Every tensor in one, float32 [N, M], so that one copy can bring them to the host."""
        parts = self.by_name().values()
        return torch.cat([part.reshape(len(part), -1).float() for part in parts], dim=1)

    @classmethod
    def unpacked(cls, packed: Tensor, extras: Sequence[ExtraOutput] = ()) -> "Detections":
        """The inverse of `packed`."""
        extra_widths = [math.prod(extra.shape) for extra in extras]
        rows = (packed.shape[1] - 1) // (6 + sum(extra_widths))
        widths = [4 * rows, rows, rows, 1, *(rows * width for width in extra_widths)]
        boxes, scores, labels, counts, *rest = packed.split(widths, dim=1)
        by_name = {
            name: values.unflatten(1, (rows, *shape))
            for (name, shape), values in zip(extras, rest, strict=True)
        }
        return cls(
            boxes.unflatten(1, (rows, 4)), scores, labels.long(), counts[:, 0].long(), by_name
        )

    def instances(
        self, images: Sequence[ResizedImage], class_names: Sequence[str]
    ) -> list[Instances]:
        """Each image's real rows, scaled to its original size. The tensors must be on the host."""
        boxes, scores, labels = self.boxes.numpy(), self.scores.numpy(), self.labels.numpy()
        extras = {name: values.numpy() for name, values in self.extras.items()}
        results = []
        for index, (image, count) in enumerate(zip(images, self.counts.tolist(), strict=True)):
            real = (index, slice(count))
            # Copies, since a view would hold the whole batch's memory, which may be pinned.
            own_extras = {name: values[real].copy() for name, values in extras.items()}
            own_boxes = boxes[real].copy()
            _scale_to_original(own_boxes.reshape(count, 2, 2), image)
            if KEYPOINTS in own_extras:
                _scale_to_original(own_extras[KEYPOINTS][..., :2], image)
            columns = (own_boxes, scores[real].copy(), labels[real].copy())
            results.append(Instances(*columns, class_names, own_extras))
        return results


def _scale_to_original(points: NDArray[np.float32], image: ResizedImage) -> None:
    """Scales x and y [..., 2] in place. Dividing first keeps a point on an edge exactly there."""
    points[...] = points / image.resized[::-1] * image.original[::-1]


class Detector(nn.Module):
    """A network that finds the objects in a batch of images.

    No image's result may depend on the others. An engine times each child module as a stage.
    """

    extra_outputs: tuple[ExtraOutput, ...] = ()
    """What it gives beyond boxes. The export, the engines and the protocols read this."""

    def forward(self, batch: ImageBatch) -> Detections:
        raise NotImplementedError

    def find_boxes(self, batch: ImageBatch) -> tuple[Detections, Any]:
        """The detections without their extras, and the features from which those are made."""
        return self.forward(batch), None
