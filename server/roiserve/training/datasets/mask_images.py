"""Masks as images, where each pixel holds its object's number, as in VOC and Penn-Fudan."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from roiserve.core.images import Size
from roiserve.training.datasets.annotations import Annotation, Mark
from roiserve.training.datasets.file_index import CLASS_MASKS, OBJECT_MASKS, Tree
from roiserve.training.datasets.segmentations import extent_of
from roiserve.training.datasets.text import UNREADABLE, Faults, essential, read_lines
from roiserve_common.boxes import iou
from roiserve_common.limits import MAX_PIXELS

_WHITE = 255
_MAX_SHARE_OF_SOFT_EDGES = 0.5
_MAX_OBJECTS = 10_000
_MIN_IOU_WITH_ITS_BOX = 0.5
_Numbers = NDArray[np.int64]


class _Object(NamedTuple):
    rle: dict[str, Any]
    first_pixel: int
    """Counted down the columns."""


def read_mask_images(tree: Tree, faults: Faults) -> list[Annotation]:
    """Annotations for a folder that has masks and no boxes."""
    annotations, class_names = [], cache(_class_names)
    by_blobs = are_binary(tree.masks)
    for path, stem in tree.masks.items():
        names = class_names(_beside_mask_folder(path)) if OBJECT_MASKS in path.parts else {}
        with faults.leaving_out(path):
            size, objects = _objects_in(path, by_blobs)
            labels = _labels(path, size, objects, names)
            marks = [
                Mark(label, extent_of(one.rle), segmentation=one.rle)
                for label, one in zip(labels, objects, strict=True)
            ]
            annotations.append(Annotation(path, stem + path.suffix, size, marks=marks))
    return annotations


def with_masks(annotation: Annotation, path: Path, by_blobs: bool, faults: Faults) -> Annotation:
    """Gives each box that has no mask the object in this image that fills it best."""
    marks = list(annotation.marks)
    bare = [row for row, mark in enumerate(marks) if not mark.segmentation]
    if not bare:
        return annotation
    with faults.leaving_out(path):
        size, objects = _objects_in(path, by_blobs)
        scale = np.tile(np.divide((annotation.frame or size)[::-1], size[::-1]), 2)
        boxes = np.array([marks[row].box for row in bare])
        best_overlaps = np.full(len(boxes), _MIN_IOU_WITH_ITS_BOX)
        for one in objects:
            overlaps = np.nan_to_num(iou(np.array(extent_of(one.rle)) * scale, boxes))
            box = overlaps.argmax()
            if overlaps[box] >= best_overlaps[box]:
                best_overlaps[box] = overlaps[box]
                marks[bare[box]] = marks[bare[box]]._replace(segmentation=one.rle)
        if unmatched := len(objects) - sum(bool(marks[row].segmentation) for row in bare):
            faults.append(f"{path}: {unmatched} of its objects fit no box, and are left out")
    return replace(annotation, marks=marks)


def _objects_in(path: Path, by_blobs: bool) -> tuple[Size, list[_Object]]:
    """The image's size, and each object's run lengths, from one pass over its pixels."""
    numbers = _object_numbers(path)
    if by_blobs:
        numbers, _ = ndimage.label(numbers, structure=np.ones((3, 3)))
    size, pixels = Size(*numbers.shape), numbers.ravel(order="F")
    starts = np.flatnonzero(np.diff(pixels, prepend=-1))
    ends, owners = np.append(starts[1:], size.area), pixels[starts]
    by_owner = np.argsort(owners, kind="stable")
    present, firsts = np.unique(owners[by_owner], return_index=True)
    if len(present) > _MAX_OBJECTS:
        raise ValueError(f"it has more than {_MAX_OBJECTS:,} different values, so is not a mask")
    objects = []
    for number, own in zip(present.tolist(), np.split(by_owner, firsts[1:]), strict=True):
        if number:
            edges = np.stack([starts[own], ends[own]], axis=1).ravel()
            counts = np.diff(edges, prepend=0, append=size.area).tolist()
            objects.append(_Object({"size": size, "counts": counts}, int(edges[0])))
    return size, objects


def are_binary(masks: Iterable[Path]) -> bool:
    """Whether a folder's masks only tell foreground from background, so each blob is an object."""
    for path in masks:
        with suppress(*UNREADABLE):  # it is reported when it is read for its objects
            if OBJECT_MASKS in path.parts or np.count_nonzero(np.unique(_object_numbers(path))) > 1:
                return False
    return True


def _object_numbers(path: Path) -> _Numbers:
    """[height, width], with 0 for the background, a void outline and the outside of soft edges."""
    numbers = _read_numbers(path)[0]
    is_white = numbers == _WHITE
    others = numbers[(numbers != 0) & ~is_white]
    are_counted = len(others) > 0 and others.max() == len(np.unique(others)) < _WHITE - 1
    if OBJECT_MASKS in path.parts or are_counted:
        return np.where(is_white, 0, numbers)
    if 0 < len(others) < _MAX_SHARE_OF_SOFT_EDGES * is_white.sum() and others.min() > 0:
        return np.asarray(_WHITE * (numbers > _WHITE // 2), np.int64)
    return numbers


def _read_numbers(path: Path) -> tuple[_Numbers, _Numbers]:
    """Each pixel's number [height, width], and its colour as one number. RGB has only colours."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            rgb = np.asarray(image.convert("RGB"))
            if len(image.getbands()) == 1:
                return np.asarray(image, np.int64), _packed(rgb)
            is_grey = (rgb == rgb[..., :1]).all()
            return rgb[..., 0].astype(np.int64) if is_grey else _packed(rgb), _packed(rgb)
    except Image.DecompressionBombError as error:
        raise ValueError(error) from None


def _packed(rgb: NDArray[Any]) -> _Numbers:
    """Colours [..., 3] as numbers that no index has, but for black's 0."""
    packed = rgb @ np.array([1 << 16, 1 << 8, 1], np.int64)
    return np.asarray(-packed - (packed > 0))


def _labels(path: Path, size: Size, objects: list[_Object], names: Mapping[int, str]) -> list[str]:
    """Each object's class, from the image of classes beside it, if there are names for those."""
    if not names:
        return ["person" if path.parent.name == "PedMasks" else "object"] * len(objects)
    folder = _beside_mask_folder(path)
    indices, colours = _read_numbers(folder / CLASS_MASKS / path.relative_to(folder / OBJECT_MASKS))
    if indices.shape != size:
        raise ValueError(f"its picture in {CLASS_MASKS} has another size")
    classes = (colours if min(names) < 0 else indices).ravel(order="F")
    return [names.get(int(classes[one.first_pixel]), "") for one in objects]


def _beside_mask_folder(path: Path) -> Path:
    return next(folder for folder in path.parents if folder.name == OBJECT_MASKS).parent


def _class_names(folder: Path) -> dict[int, str]:
    """By colour in CVAT's `labelmap.txt`, or by index in labelme's `class_names.txt`."""
    if (path := folder / "labelmap.txt").exists():
        with essential(path):
            rows = [line.split(":") for line in read_lines(path) if not line.startswith("#")]
            colours = _packed(np.array([colour.split(",") for _, colour, *_ in rows], np.int64))
            return dict(zip(colours.tolist(), (row[0] for row in rows), strict=True))
    if (path := folder / "class_names.txt").exists():
        with essential(path):
            return dict(enumerate(read_lines(path)))
    return {}
