"""labelme: a JSON file an image, with its shapes in pixels of the upright image."""

import base64
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roiserve.core.errors import ImageError
from roiserve.core.images import Size
from roiserve.images.decoder import decode_full_size
from roiserve.system.parsers import parse_json
from roiserve.training.datasets.annotations import AnnotatedObject, Annotation
from roiserve.training.datasets.file_index import FileTree
from roiserve.training.datasets.segmentations import PolygonsWithHoles
from roiserve.training.datasets.text import Warnings, contains_ascii, number

IGNORED_REGION = "__ignore__"
_BACKGROUND = "_background_"
_POLYGONS = ("polygon", "rotation", "oriented_rectangle")
_CIRCLE_CORNERS = 32
_MAX_MASK_RUNS, _MAX_HOLES = 100_000, 1000
_Points = NDArray[np.float64]


def read_labelme(tree: FileTree, warnings: Warnings) -> list[Annotation]:
    annotations = []
    for path in tree.with_suffix(".json"):
        with warnings.skip_if_unreadable(path):
            data = path.read_bytes()
            if not contains_ascii(data, b'"shapes"') or contains_ascii(data, b'"file_name"'):
                continue
            document = parse_json(data)
            if isinstance(document, dict) and {"shapes", "imagePath"} <= document.keys():
                annotations.append(_read(path, document, warnings))
    return annotations


def _read(path: Path, document: Mapping[str, Any], warnings: Warnings) -> Annotation:
    # Shapes with one label and one group are the parts of one object.
    parts_by_object: dict[tuple[str, Hashable], list[tuple[_Points, list[Any]]]] = defaultdict(list)
    # As in labelme's own export, the background erases the shapes that were drawn before it.
    backgrounds: list[Any] = []
    backgrounds_before: dict[tuple[str, Hashable], int] = {}
    for index, shape in enumerate(document["shapes"]):
        label, group = str(shape["label"] or "").strip(), shape.get("group_id")
        try:
            part = _corners_and_polygons(shape)
        except (ValueError, TypeError, ImageError) as error:
            warnings.append(f"{path}: the {label} shape is left out, since {error}")
            continue
        if label == _BACKGROUND:
            corners, polygons = part
            (x1, y1), (x2, y2) = corners.min(0).tolist(), corners.max(0).tolist()
            backgrounds += polygons or [[x1, y1, x2, y1, x2, y2, x1, y2]]
            if len(backgrounds) > _MAX_HOLES:
                raise ValueError(f"it has more than {_MAX_HOLES:,} polygons of {_BACKGROUND}")
        else:
            key = label, index if group is None else str(group)
            parts_by_object[key].append(part)
            backgrounds_before.setdefault(key, len(backgrounds))

    objects = [
        _parse_object(key[0], parts, holes=backgrounds[backgrounds_before[key] :])
        for key, parts in parts_by_object.items()
    ]
    frame = Size(*(int(number(document.get(key) or 0)) for key in ("imageHeight", "imageWidth")))
    return Annotation(
        path,
        path.with_suffix("").as_posix(),  # as in VOC, `imagePath` may be stale
        frame if min(frame) > 1 else None,
        fallback_name=str(document["imagePath"]),
        objects=objects,
    )


def _parse_object(
    label: str, parts: list[tuple[_Points, list[Any]]], holes: list[Any]
) -> AnnotatedObject:
    corners = np.concatenate([corners for corners, _ in parts])
    box = [*corners.min(0).tolist(), *corners.max(0).tolist()]
    polygons = [polygon for _, polygons in parts for polygon in polygons]
    segmentation = PolygonsWithHoles(polygons, holes) if polygons and holes else polygons
    return AnnotatedObject(label, box, crowd=label == IGNORED_REGION, segmentation=segmentation)


def _corners_and_polygons(shape: Mapping[str, Any]) -> tuple[_Points, list[Any]]:
    """Points [N, 2] whose extent is the shape's box, and its mask as COCO's polygons, if any."""
    kind = shape.get("shape_type") or "polygon"
    if kind not in (*_POLYGONS, "rectangle", "circle", "mask"):
        raise ValueError(f"a {kind} has no area")
    points = np.array([(number(x), number(y)) for x, y in shape.get("points") or ()])
    if len(points) < 2 or not np.isfinite(points).all():
        raise ValueError("it lacks points, or they are not numbers")
    if kind == "rectangle":
        return points, []
    if kind == "mask":
        rectangles = _column_runs(base64.b64decode(shape.get("mask") or "")) + points[0].astype(int)
        return rectangles.reshape(-1, 2), rectangles.reshape(-1, 8).tolist()
    if kind == "circle":
        angles = np.linspace(0, 2 * math.pi, _CIRCLE_CORNERS, endpoint=False)
        directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        points = points[0] + math.dist(points[0], points[1]) * directions
    return points, [points.ravel().tolist()]


def _column_runs(png: bytes) -> _Points:
    """A bitmap's pixels as rectangles [N, 4 corners, 2], one for each run down a column."""
    columns = np.asarray(decode_full_size(png).getchannel(0)).T > 0
    x, y = np.nonzero(np.diff(columns, prepend=False, append=False))
    if not 0 < len(x) <= 2 * _MAX_MASK_RUNS:
        raise ValueError(f"its mask is empty, or has more than {_MAX_MASK_RUNS:,} runs")
    left, top, bottom = x[::2], y[::2], y[1::2]
    corners = [(left, top), (left + 1, top), (left + 1, bottom), (left, bottom)]
    return np.array(corners, np.float64).transpose(2, 0, 1)
