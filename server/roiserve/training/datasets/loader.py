"""Recognises a folder's layout, and sorts its images into splits."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from roiserve.core.errors import DataError, NoAnnotationsError
from roiserve.training.datasets.annotations import Annotation, LabelledImage, to_labelled_image
from roiserve.training.datasets.coco import read_coco
from roiserve.training.datasets.file_index import FileTree
from roiserve.training.datasets.labelme import IGNORED_REGION, read_labelme
from roiserve.training.datasets.mask_images import are_binary, attach_masks, read_mask_images
from roiserve.training.datasets.splits import listed_splits
from roiserve.training.datasets.text import Warnings
from roiserve.training.datasets.voc import read_voc
from roiserve.training.datasets.yolo import read_yolo

_log = logging.getLogger(__name__)
_LAYOUTS = {"Pascal VOC": read_voc, "COCO": read_coco, "YOLO": read_yolo, "labelme": read_labelme}
_MASK_ONLY_LAYOUT = "mask pictures"
_MAX_CANDIDATES_TO_LIST = 3


@dataclass(frozen=True)
class Dataset:
    train: list[LabelledImage]
    """Those of a training split, or of none. No test image is among them."""
    val: list[LabelledImage]
    """A `trainval` split puts these in `train` too."""
    test: list[LabelledImage]


def read_dataset(root: Path) -> Dataset:
    """Logs a warning, with its file, for all that it leaves out or changes."""
    tree = FileTree(root)
    warnings = Warnings()
    layout, annotations = _read_annotations(tree, warnings)
    splits, by_image = listed_splits(tree, warnings), _group_by_image(tree, annotations, warnings)
    masks = {} if layout == _MASK_ONLY_LAYOUT else _masks_by_image(tree)
    connected_components = are_binary(masks.values())
    has_training_list = any(names - {"val", "test"} for names in splits.values())

    images: list[LabelledImage] = []
    for path, (first, *others) in by_image.items():
        named = [tree.folder_split(path)]
        for annotation in (first, *others):
            named += (annotation.split, tree.folder_split(annotation.source))
        splits[path] = splits.get(path, set()) | set(filter(None, named))
        masked = (
            attach_masks(first, masks[path], connected_components, warnings)
            if path in masks
            else first
        )
        if has_training_list and not splits[path]:
            warnings.append(f"{first.source}: {path.name} is left out, since no split lists it")
        elif image := to_labelled_image(path, masked, warnings):
            images.append(image)
        for other in others:
            if other.objects != first.objects:
                warnings.append(f"{other.source}: {path.name} has its boxes from {first.source}")
    if rest := [path for path in tree.images if path not in by_image]:
        warnings.append(
            f"{len(rest)} photos have no annotation and are left out, such as {rest[0]}"
        )
    if crowds := ", ".join(_crowd_only_labels(images)):
        warnings.append(f"every {crowds} is marked as a crowd, so none is learnt or scored")
    for warning in warnings:
        _log.warning("warning: %s", warning)

    data = _sort_into_splits(images, splits)
    counts = (len(data.train), len(data.val), len(data.test))
    _log.info("%s: %s, with %d training, %d validation and %d test photos", root, layout, *counts)
    if crowd_count := sum(int(image.crowd.sum()) for image in images):
        _log.info("%d regions are marked as crowds, and are neither learnt nor scored", crowd_count)
    return data


def _sort_into_splits(images: list[LabelledImage], splits: dict[Path, set[str]]) -> Dataset:
    data = Dataset([], [], [])
    for image in sorted(images, key=lambda image: image.path):
        names = splits[image.path] or {"train"}
        if "test" in names:
            data.test.append(image)
            continue
        if names & {"train", "trainval"}:
            data.train.append(image)
        if "val" in names:
            data.val.append(image)
    return data


def _masks_by_image(tree: FileTree) -> dict[Path, Path]:
    candidates = {mask: tree.find_images(f"{stem}.png", mask) for mask, stem in tree.masks.items()}
    return {images[0]: mask for mask, images in candidates.items() if len(images) == 1}


def _crowd_only_labels(images: Collection[LabelledImage]) -> list[str]:
    labels = {label for image in images for label in image.labels}
    objects = {label for image in images for label in compress(image.labels, ~image.crowd)}
    return sorted(labels - objects - {IGNORED_REGION})


def _read_annotations(tree: FileTree, warnings: list[str]) -> tuple[str, list[Annotation]]:
    """A folder may hold an earlier export too. The layout with boxes on the most images counts."""
    layout_warnings: dict[str, Warnings] = defaultdict(Warnings)
    found = {layout: read(tree, layout_warnings[layout]) for layout, read in _LAYOUTS.items()}
    if not any(found.values()):  # otherwise they only give the boxes their masks
        found[_MASK_ONLY_LAYOUT] = read_mask_images(tree, layout_warnings[_MASK_ONLY_LAYOUT])
    chosen = max(found, key=lambda key: (sum(bool(a.objects) for a in found[key]), len(found[key])))
    if not found[chosen]:
        for layout in found:
            if unreadable := layout_warnings[layout].unreadable:
                raise DataError(unreadable)
        raise NoAnnotationsError(
            f"{tree.root} has {len(tree.images)} photos, but no annotations as Pascal VOC's XML, "
            f"COCO's or labelme's JSON, YOLO's text files, or pictures of masks"
        )
    annotations = found.pop(chosen)
    warnings += layout_warnings[chosen]
    for layout, others in found.items():
        if unreadable := layout_warnings[layout].unreadable:
            warnings.append(unreadable)
        if others:
            source = others[0].source
            warnings.append(f"{source} and any other {layout} files are ignored for {chosen}")
    return chosen, annotations


def _group_by_image(
    tree: FileTree, annotations: list[Annotation], warnings: list[str]
) -> dict[Path, list[Annotation]]:
    by_image = defaultdict(list)
    for annotation in annotations:
        images = [annotation.image] if annotation.image else []
        for name in (annotation.image_name, annotation.fallback_name):
            images = images or tree.find_images(name, annotation.source, annotation.split)
        if len(images) == 1:
            by_image[images[0]].append(annotation)
        else:
            ties = " or ".join(map(str, images[:_MAX_CANDIDATES_TO_LIST]))
            cause = f"it could be {ties}" if images else "there is no such photo"
            name = Path(annotation.image_name).name
            warnings.append(f"{annotation.source}: {name} is left out, since {cause}")
    return by_image
