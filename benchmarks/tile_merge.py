"""Times the merge of ever more tiles, each with as many objects: python -m benchmarks.tile_merge"""

import time

import numpy as np

from roiserve_common.boxes import clip_boxes, intersection_area
from roiserve_common.merge import CropDetections, merge_detections
from roiserve_common.tiles import tile_starts

_TILE, _SPACING, _OBJECT_SIDE = 512, 80, 40


def _pieces(side: int) -> CropDetections:
    """What a perfect model finds in the tiles of a square image that is full of small objects."""
    starts, parts = tile_starts(side, _TILE), [np.empty((0, 4))]
    tiles = [(x, y, x + _TILE, y + _TILE) for y in starts for x in starts]
    for tile in np.array(tiles):
        nearby = np.mgrid[0 : _TILE + _SPACING : _SPACING, 0 : _TILE + _SPACING : _SPACING]
        corners = nearby.reshape(2, -1).T + tile[:2] // _SPACING * _SPACING
        boxes = np.concatenate([corners, corners + _OBJECT_SIDE], axis=1)
        parts.append(clip_boxes(boxes[intersection_area(boxes, tile) > 0], tile))
    boxes, counts = np.concatenate(parts), list(map(len, parts))
    scores, class_ids = np.full(len(boxes), 0.9), np.zeros(len(boxes), np.int64)
    return CropDetections([(0, 0, side, side), *tiles], counts, boxes, scores, class_ids)


def main() -> None:
    print("| Tiles | Boxes | Objects | CPU seconds | Microseconds per box |")
    for side in (4_000, 12_000, 36_000):
        pieces, started = _pieces(side), time.process_time()
        objects = len(merge_detections(pieces).scores)
        seconds, boxes = time.process_time() - started, len(pieces.scores)
        figures = len(pieces.crops) - 1, boxes, objects, f"{seconds:.2f}"
        print("", *figures, f"{1e6 * seconds / boxes:.0f}", "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
