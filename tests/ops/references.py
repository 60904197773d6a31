"""Slow, obvious versions of the operators that torchvision has no twin for."""

import math

import numpy as np
import torch
import torchvision
from torchvision.models.detection._utils import BoxCoder


def random_boxes(*shape, extent=100.0, largest=60.0):
    corners = torch.rand(*shape, 2) * extent
    return torch.cat([corners, corners + 1 + torch.rand(*shape, 2) * largest], dim=-1)


def ps_roi_pool(maps, rois, bins, scale, groups):
    """Edges are worked out in the maps' own precision, since that decides where they fall."""
    number = np.float64 if maps.dtype == torch.float64 else np.float32

    def cells(low, high, index, count):
        low, high = (number(math.copysign(math.floor(abs(x) + 0.5), x)) for x in (low, high))
        start = low * number(scale)
        size = max((high + 1) * number(scale) - start, number(0.1)) / number(count)
        first, last = number(index) * size + start, number(index + 1) * size + start
        return slice(max(math.floor(first), 0), max(math.ceil(last), 0))

    grouped = maps.unflatten(1, (-1, *groups))
    pooled = []
    for image, x1, y1, x2, y2 in rois.tolist():
        for y, x in np.ndindex(*bins):
            planes = grouped[int(image), :, y * groups[0] // bins[0], x * groups[1] // bins[1]]
            window = planes[:, cells(y1, y2, y, bins[0]), cells(x1, x2, x, bins[1])].flatten(1)
            pooled.append(window.sum(1) / max(window.shape[1], 1))
    return torch.stack(pooled).view(len(rois), *bins, -1).permute(0, 3, 1, 2)


def nms_by_label(boxes, scores, labels, threshold):
    kept = torch.zeros(len(boxes), dtype=torch.bool)
    for label in labels.unique():
        (members,) = torch.where(labels == label)
        kept[members[torchvision.ops.nms(boxes[members], scores[members], threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[kept[order]]


def propose(scores, deltas, anchors, size, threshold, before, after, min_size):
    """One image, by the steps of torchvision's region proposal network."""
    best = scores.argsort(descending=True, stable=True)[:before]
    boxes = BoxCoder((1.0, 1.0, 1.0, 1.0)).decode_single(deltas[best], anchors[best])
    boxes = torchvision.ops.clip_boxes_to_image(boxes, size)
    large = torchvision.ops.remove_small_boxes(boxes, min_size)
    kept = large[torchvision.ops.nms(boxes[large], scores[best][large], threshold)][:after]
    return best[kept], boxes[kept]
