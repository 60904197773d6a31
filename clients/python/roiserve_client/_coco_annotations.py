"""A detection as an annotation of a COCO data set, with its mask as polygons."""

from typing import Any

from roiserve_client.results import Detection
from roiserve_common.compat import pairwise
from roiserve_common.masks import run_lengths
from roiserve_common.polygons import Polygon, Ring

_VISIBLE = 2


def annotation_fields(detection: Detection) -> dict[str, Any]:
    """All but the ids."""
    x1, y1, x2, y2 = (round(edge, 2) for edge in detection.box)
    width, height = round(x2 - x1, 2), round(y2 - y1, 2)
    polygons = detection.mask.polygons() if detection.mask else []
    mask_area = sum(run_lengths(detection.mask)[1::2]) if detection.mask else 0
    fields = {
        "bbox": [x1, y1, width, height],
        "area": mask_area or round(width * height, 2),
        "segmentation": [
            [n for point in _as_one_ring(polygon) for n in point] for polygon in polygons
        ],
        "iscrowd": 0,
        "score": detection.score,
    }
    if points := detection.keypoints:
        numbers = [n for x, y, _ in points for n in (round(x, 2), round(y, 2), _VISIBLE)]
        fields |= {"keypoints": numbers, "num_keypoints": len(points)}
    return fields


def _as_one_ring(polygon: Polygon) -> Ring:
    """COCO's polygons have no holes, so each is joined to the outline by a cut of no width.

    The cut runs left from the hole's first corner. Taking the holes from the left means that the
    edge which it meets is already part of the ring.
    """
    ring, *holes = polygon
    for hole in sorted(holes, key=min):
        x, y = corner = min(hole)
        edge_x, edge = max(
            (start[0], index)
            for index, (start, end) in enumerate(pairwise([*ring, ring[0]]), 1)
            if start[0] < x and (start[1] <= y) != (end[1] <= y)
        )
        first = hole.index(corner)
        detour = [(edge_x, y), *hole[first:], *hole[: first + 1], (edge_x, y)]
        ring = [*ring[:edge], *detour, *ring[edge:]]
    return ring
