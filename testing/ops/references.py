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


def _bilinear(planes, y, x):
    """From the cell at or before the point, or from the last but one."""
    rows, columns = planes.shape[1:]
    top, left = (max(min(math.floor(at), size - 2), 0) for at, size in ((y, rows), (x, columns)))
    bottom, right = min(top + 1, rows - 1), min(left + 1, columns - 1)
    upper, lower = (
        planes[:, row, left] * (1 - (x - left)) + planes[:, row, right] * (x - left)
        for row in (top, bottom)
    )
    return upper * (1 - (y - top)) + lower * (y - top)


def roi_align_grid(maps, rois, bins, scale, pool=None):
    if pool:
        points = roi_align_grid(maps, rois, (bins[0] + 1, bins[1] + 1), scale)
        return getattr(torch.nn.functional, f"{pool}_pool2d")(points, 2, stride=1)
    pooled = []
    for image, x1, y1, x2, y2 in rois.tolist():
        for row, column in np.ndindex(*bins):
            y = y1 * scale + row * max((y2 - y1) * scale + 1, 0) / (bins[0] - 1)
            x = x1 * scale + column * max((x2 - x1) * scale + 1, 0) / (bins[1] - 1)
            inside = 0 <= y < maps.shape[2] and 0 <= x < maps.shape[3]
            pooled.append(_bilinear(maps[int(image)], y, x) * inside)
    return torch.stack(pooled).view(len(rois), *bins, -1).permute(0, 3, 1, 2)


def deform_ps_roi_pool(maps, rois, offset, bins, scale, groups, samples, trans_std):
    """Autograd finds the offsets' gradient."""
    grouped = maps.unflatten(1, (offset.shape[1] // 2, -1, *groups))
    moves, parts = offset.unflatten(1, (-1, 2)), offset.shape[2:]

    def points(low, high, index, count, move, cells):
        low, high = (math.copysign(math.floor(abs(x) + 0.5), x) for x in (low, high))
        size = max((high + 1 - low) * scale, 0.1)
        steps = index + torch.arange(samples, dtype=maps.dtype) / samples
        every = low * scale - 0.5 + steps * size / count + move * trans_std * size
        return every[(every >= -0.5) & (every <= cells - 0.5)].clamp(0, cells - 1)

    pooled = []
    for box, (image, x1, y1, x2, y2) in enumerate(rois.tolist()):
        for y, x, klass in np.ndindex(*bins, moves.shape[1]):
            dx, dy = moves[box, klass, :, y * parts[0] // bins[0], x * parts[1] // bins[1]]
            ys = points(y1, y2, y, bins[0], dy, maps.shape[2])
            xs = points(x1, x2, x, bins[1], dx, maps.shape[3])
            group = (y * groups[0] // bins[0], x * groups[1] // bins[1])
            planes = grouped[int(image), klass, :, *group]
            by_row, by_column = (
                (1 - (at[:, None] - torch.arange(cells)).abs()).relu().sum(0) / max(len(at), 1)
                for at, cells in ((ys, maps.shape[2]), (xs, maps.shape[3]))
            )
            pooled.append(by_row @ planes @ by_column)
    return torch.stack(pooled).view(len(rois), *bins, -1).permute(0, 3, 1, 2)


def deform_roi_align(maps, rois, offset, scale, samples):
    """Each bin is torchvision's align of the whole box, moved by that bin's offset."""
    maps, rois, bins = maps.double(), rois.double(), offset.shape[2:]
    pooled = maps.new_empty(len(rois), maps.shape[1], *bins)
    for y, x in np.ndindex(*bins):
        move = (offset[:, :, y, x] * (rois[:, 3:] - rois[:, 1:3])).repeat(1, 2)
        moved = torch.cat([rois[:, :1], rois[:, 1:] + move], dim=1)
        whole = torchvision.ops.roi_align(maps, moved, tuple(bins), scale, samples, aligned=True)
        pooled[..., y, x] = whole[..., y, x]
    return pooled.float()


def soft_nms(boxes, scores, labels, threshold, sigma, least, steps):
    """One image's kept indices and their scores, by figure 2 of Bodla et al., 2017."""
    overlaps = torchvision.ops.box_iou(boxes, boxes) * (labels[:, None] == labels)
    factors = (
        (-overlaps.square() / sigma).exp() if sigma else 1 - overlaps * (overlaps >= threshold)
    )
    scores, left, kept = scores.clone(), torch.arange(len(boxes)), []
    while len(left) and len(kept) < steps:
        kept.append(int(left[scores[left].argmax()]))
        left = left[left != kept[-1]]
        scores[left] *= factors[kept[-1], left]
        left = left[scores[left] >= least]
    return kept, scores[kept]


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


def hog(image, cell):
    """Felzenszwalb et al., 2010, section 6, with the edges as their own code has them."""
    sides = image.shape[1:]
    counts = [math.floor(side / cell + 0.5) for side in sides]
    pixels = [torch.arange(1, count * cell - 1) for count in counts]
    y, x = torch.meshgrid(
        *(a.clamp(max=b - 2) for a, b in zip(pixels, sides, strict=True)), indexing="ij"
    )
    dx, dy = image[:, y, x + 1] - image[:, y, x - 1], image[:, y + 1, x] - image[:, y - 1, x]
    energy, colour = (dx * dx + dy * dy).max(0, keepdim=True)
    dx, dy = dx.gather(0, colour)[0].double(), dy.gather(0, colour)[0].double()
    turns = torch.atan2(dy, dx + 1e-9 * dy.sign()) * 9 / math.pi
    votes = torch.nn.functional.one_hot(turns.round().long() % 18, 18) * energy[0, ..., None].sqrt()
    down, across = (
        (1 - ((at + 0.5) / cell - 0.5 - torch.arange(count)[:, None]).abs()).clamp(min=0)
        for at, count in zip(pixels, counts, strict=True)
    )
    directions = torch.einsum("ry,yxd,cx->rcd", down, votes, across)
    both = torch.cat([directions, directions[..., :9] + directions[..., 9:]], 2)
    blocks = both[..., 18:].square().sum(2).unfold(0, 2, 1).unfold(1, 2, 1).sum((2, 3)) + 1e-4
    around = torch.stack([blocks[1:, 1:], blocks[:-1, 1:], blocks[1:, :-1], blocks[:-1, :-1]], 2)
    capped = (both[1:-1, 1:-1, None] / around[..., None].sqrt()).clamp(max=0.2)
    return torch.cat([capped.sum(2) / 2, 0.2357 * capped[..., :18].sum(3)], 2).permute(2, 0, 1)


def place_parts(responses, anchors, costs, levels, stride, reach):
    moves = torch.cartesian_prod(*[torch.arange(-reach, reach + 1)] * 2)
    dy, dx = -moves.T.float()
    paid, sums = costs @ torch.stack([dx * dx, dx, dy * dy, dy]), []
    for top, left, height, width, rows, columns in levels:
        windows = stride * torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        y, x = (windows[:, None, None] + anchors.flatten(0, 1)[:, None] + moves).unbind(3)
        maps = torch.arange(len(responses))[:, None]
        found = responses[maps, top + y.clamp(0, height - 1), left + x.clamp(0, width - 1)]
        sums.append((found - paid).amax(2).unflatten(1, anchors.shape[:2]).sum(2))
    return torch.cat(sums).T
