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
from roiserve.training.datasets.annotations import AnnotatedObject, Annotation
from roiserve.training.datasets.file_index import CLASS_MASKS, OBJECT_MASKS, FileTree
from roiserve.training.datasets.segmentations import segmentation_box
from roiserve.training.datasets.text import READ_ERRORS, Warnings, fail_if_unreadable, read_lines
from roiserve_common.boxes import iou
from roiserve_common.limits import MAX_PIXELS

_WHITE = 255
_MAX_SHARE_OF_SOFT_EDGES = 0.5
_MAX_OBJECTS = 10_000
_MIN_IOU_WITH_ITS_BOX = 0.5
_Numbers = NDArray[np.int64]


class _InstanceMask(NamedTuple):
    rle: dict[str, Any]
    first_pixel: int
    """Counted down the columns."""


def read_mask_images(tree: FileTree, warnings: Warnings) -> list[Annotation]:
    """Annotations for a folder that has masks and no boxes."""
    annotations, class_names = [], cache(_class_names)
    connected_components = are_binary(tree.masks)
    for path, stem in tree.masks.items():
        names = class_names(_voc_root(path)) if OBJECT_MASKS in path.parts else {}
        with warnings.skip_if_unreadable(path):
            size, masks = _read_instances(path, connected_components)
            labels = _instance_labels(path, size, masks, names)
            objects = [
                AnnotatedObject(label, segmentation_box(mask.rle), segmentation=mask.rle)
                for label, mask in zip(labels, masks, strict=True)
            ]
            annotations.append(Annotation(path, stem + path.suffix, size, objects=objects))
    return annotations


def attach_masks(
    annotation: Annotation, path: Path, connected_components: bool, warnings: Warnings
) -> Annotation:
    """Gives each box that has no mask the object in this image that fills it best."""
    objects = list(annotation.objects)
    unmasked = [row for row, obj in enumerate(objects) if not obj.segmentation]
    if not unmasked:
        return annotation
    with warnings.skip_if_unreadable(path):
        size, masks = _read_instances(path, connected_components)
        scale = np.tile(np.divide((annotation.frame or size)[::-1], size[::-1]), 2)
        boxes = np.array([objects[row].box for row in unmasked])
        best_overlaps = np.full(len(boxes), _MIN_IOU_WITH_ITS_BOX)
        for mask in masks:
            overlaps = np.nan_to_num(iou(np.array(segmentation_box(mask.rle)) * scale, boxes))
            best = overlaps.argmax()
            if overlaps[best] >= best_overlaps[best]:
                best_overlaps[best] = overlaps[best]
                objects[unmasked[best]] = objects[unmasked[best]]._replace(segmentation=mask.rle)
        if unmatched := len(masks) - sum(bool(objects[row].segmentation) for row in unmasked):
            warnings.append(f"{path}: {unmatched} of its objects fit no box, and are left out")
    return replace(annotation, objects=objects)


def _read_instances(path: Path, connected_components: bool) -> tuple[Size, list[_InstanceMask]]:
    """The image's size, and each object's run lengths, from one pass over its pixels."""
    numbers = _read_instance_ids(path)
    if connected_components:
        numbers, _ = ndimage.label(numbers, structure=np.ones((3, 3)))
    size, pixels = Size(*numbers.shape), numbers.ravel(order="F")
    starts = np.flatnonzero(np.diff(pixels, prepend=-1))
    ends, owners = np.append(starts[1:], size.area), pixels[starts]
    by_owner = np.argsort(owners, kind="stable")
    present, firsts = np.unique(owners[by_owner], return_index=True)
    if len(present) > _MAX_OBJECTS:
        raise ValueError(f"it has more than {_MAX_OBJECTS:,} different values, so is not a mask")
    masks = []
    for number, runs in zip(present.tolist(), np.split(by_owner, firsts[1:]), strict=True):
        if number:
            edges = np.stack([starts[runs], ends[runs]], axis=1).ravel()
            counts = np.diff(edges, prepend=0, append=size.area).tolist()
            masks.append(_InstanceMask({"size": size, "counts": counts}, int(edges[0])))
    return size, masks


def are_binary(paths: Iterable[Path]) -> bool:
    """Whether a folder's masks only tell foreground from background, so each blob is an object."""
    for path in paths:
        with suppress(*READ_ERRORS):  # it is reported when it is read for its objects
            if (
                OBJECT_MASKS in path.parts
                or np.count_nonzero(np.unique(_read_instance_ids(path))) > 1
            ):
                return False
    return True


def _read_instance_ids(path: Path) -> _Numbers:
    """[height, width], with 0 for the background, a void outline and the outside of soft edges."""
    numbers = _read_label_map(path)[0]
    is_white = numbers == _WHITE
    others = numbers[(numbers != 0) & ~is_white]
    are_consecutive_ids = len(others) > 0 and others.max() == len(np.unique(others)) < _WHITE - 1
    if OBJECT_MASKS in path.parts or are_consecutive_ids:
        return np.where(is_white, 0, numbers)
    if 0 < len(others) < _MAX_SHARE_OF_SOFT_EDGES * is_white.sum() and others.min() > 0:
        return np.asarray(_WHITE * (numbers > _WHITE // 2), np.int64)
    return numbers


def _read_label_map(path: Path) -> tuple[_Numbers, _Numbers]:
    """Each pixel's number [height, width], and its colour as one number. RGB has only colours."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            rgb = np.asarray(image.convert("RGB"))
            colours = _pack_colours(rgb)
            if len(image.getbands()) == 1:
                return np.asarray(image, np.int64), colours
            is_grey = (rgb == rgb[..., :1]).all()
            return rgb[..., 0].astype(np.int64) if is_grey else colours, colours
    except Image.DecompressionBombError as error:
        raise ValueError(error) from None


def _pack_colours(rgb: NDArray[Any]) -> _Numbers:
    """Colours [..., 3] as numbers that no index has, but for black's 0."""
    packed = rgb @ np.array([1 << 16, 1 << 8, 1], np.int64)
    return np.asarray(-packed - (packed > 0))


def _instance_labels(
    path: Path, size: Size, masks: list[_InstanceMask], names: Mapping[int, str]
) -> list[str]:
    """Each object's class, from the image of classes beside it, if there are names for those."""
    if not names:
        return ["person" if path.parent.name == "PedMasks" else "object"] * len(masks)
    folder = _voc_root(path)
    indices, colours = _read_label_map(
        folder / CLASS_MASKS / path.relative_to(folder / OBJECT_MASKS)
    )
    if indices.shape != size:
        raise ValueError(f"its picture in {CLASS_MASKS} has another size")
    classes = (colours if min(names) < 0 else indices).ravel(order="F")
    return [names.get(int(classes[mask.first_pixel]), "") for mask in masks]


def _voc_root(path: Path) -> Path:
    return next(folder for folder in path.parents if folder.name == OBJECT_MASKS).parent


def _class_names(folder: Path) -> dict[int, str]:
    """By colour in CVAT's `labelmap.txt`, or by index in labelme's `class_names.txt`."""
    if (path := folder / "labelmap.txt").exists():
        with fail_if_unreadable(path):
            rows = [line.split(":") for line in read_lines(path) if not line.startswith("#")]
            rgb = np.array([colour.split(",") for _, colour, *_ in rows], np.int64)
            return dict(zip(_pack_colours(rgb).tolist(), (row[0] for row in rows), strict=True))
    if (path := folder / "class_names.txt").exists():
        with fail_if_unreadable(path):
            return dict(enumerate(read_lines(path)))
    return {}
