"""Keeps a model's answers for a raster's windows, and merges them into the raster's objects."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from roiserve_client._maps.masks import union
from roiserve_client._rasters.raster import Window
from roiserve_client.results import Detection, Keypoint
from roiserve_common.boxes import Array
from roiserve_common.geometry import Box
from roiserve_common.merge import CropDetections, best_keypoints, merge_detections


class WindowResult:
    """One window's objects in the raster's frame. They are arrays, since there may be millions."""

    def __init__(
        self, window: Window, found: Sequence[Detection] = (), shown_at: tuple[int, int] = (1, 1)
    ) -> None:
        """`shown_at` is the width and the height of the image that the objects were found in."""
        scale, origin = np.divide(window.size, shown_at), np.array(window[:2])
        corners = np.array([detection.box for detection in found]).reshape(-1, 2, 2)
        self.window = window
        self.boxes = (corners * scale + origin).reshape(-1, 4)
        self.scores = np.array([detection.score for detection in found])
        self.class_ids = np.array([detection.class_id for detection in found], np.int64)
        self.masks = [(detection.mask, window) for detection in found if detection.mask]
        self.keypoints = [
            np.array(detection.keypoints) * (*scale, 1) + (*origin, 0)
            for detection in found
            if detection.keypoints
        ]


def merge_windows(
    results: Sequence[WindowResult], labels: Sequence[str], min_scores: Mapping[str, float]
) -> Iterator[Detection]:
    """Best score first. The first answer is for the whole raster, and any others are its tiles'."""
    boxes = np.concatenate([result.boxes for result in results])
    scores = np.concatenate([result.scores for result in results])
    class_ids = np.concatenate([result.class_ids for result in results])
    masks = list(chain.from_iterable(result.masks for result in results))
    keypoints = list(chain.from_iterable(result.keypoints for result in results))
    windows, counts = (
        [result.window for result in results],
        [len(result.scores) for result in results],
    )

    for box, score, rows in zip(
        *merge_detections(CropDetections(windows, counts, boxes, scores, class_ids))
    ):
        class_id = int(class_ids[rows[0]])
        if score >= min_scores[labels[class_id]]:
            yield Detection(
                labels[class_id],
                float(score),
                Box(*box.tolist()),
                class_id,
                union((masks[row] for row in rows), windows[0].size[::-1]) if masks else None,
                _keypoints([keypoints[row] for row in rows]) if keypoints else None,
            )


def _keypoints(of_fragments: list[Array]) -> tuple[Keypoint, ...]:
    return tuple(Keypoint(*point) for point in best_keypoints(np.array(of_fragments)).tolist())
