"""Recognises a folder's layout, and sorts its images into splits."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from roiserve.core.errors import DataError
from roiserve.training.datasets.annotations import Annotation, LabelledImage, labelled
from roiserve.training.datasets.coco import read_coco
from roiserve.training.datasets.file_index import Tree
from roiserve.training.datasets.labelme import IGNORED_REGION, read_labelme
from roiserve.training.datasets.mask_images import are_binary, read_mask_images, with_masks
from roiserve.training.datasets.splits import listed_splits
from roiserve.training.datasets.text import Faults
from roiserve.training.datasets.voc import read_voc
from roiserve.training.datasets.yolo import read_yolo

_log = logging.getLogger(__name__)
_LAYOUTS = {"Pascal VOC": read_voc, "COCO": read_coco, "YOLO": read_yolo, "labelme": read_labelme}
_MASKS_ALONE = "mask pictures"
_MAX_TIES = 3


@dataclass(frozen=True)
class Dataset:
    train: list[LabelledImage]
    """Those of a training split, or of none. No test image is among them."""
    val: list[LabelledImage]
    """A `trainval` split puts these in `train` too."""
    test: list[LabelledImage]


def read_dataset(root: Path) -> Dataset:
    """Logs a warning, with its file, for all that it leaves out or changes."""
    tree = Tree(root)
    faults = Faults()
    layout, annotations = _read_annotations(tree, faults)
    splits, by_image = listed_splits(tree, faults), _by_image(tree, annotations, faults)
    masks = {} if layout == _MASKS_ALONE else _masks_by_image(tree)
    by_blobs = are_binary(masks.values())
    has_training_list = any(names - {"val", "test"} for names in splits.values())

    images: dict[Path, LabelledImage] = {}
    for path, (annotation, *others) in by_image.items():
        places = (tree.split_of(path), *(tree.split_of(a.source) for a in (annotation, *others)))
        named = (*places, *(one.split for one in (annotation, *others)))
        splits[path] = splits.get(path, set()) | set(filter(None, named))
        whole = annotation
        if path in masks:
            whole = with_masks(annotation, masks[path], by_blobs, faults)
        if has_training_list and not splits[path]:
            faults.append(f"{annotation.source}: {path.name} is left out, since no split lists it")
        elif image := labelled(path, whole, faults):
            images[path] = image
        for other in others:
            if other.marks != annotation.marks:
                faults.append(f"{other.source}: {path.name} has its boxes from {annotation.source}")
    if bare := [path for path in tree.images if path not in by_image]:
        faults.append(f"{len(bare)} photos have no annotation and are left out, such as {bare[0]}")
    if crowds := _only_in_crowds(images.values()):
        faults.append(
            f"every {', '.join(crowds)} is marked as a crowd, so none is learnt or scored"
        )
    for fault in faults:
        _log.warning("warning: %s", fault)

    def of(*names: str) -> list[LabelledImage]:
        return [images[path] for path in sorted(images) if (splits[path] or {""}) & set(names)]

    train = [image for image in of("train", "trainval", "") if "test" not in splits[image.path]]
    val = [image for image in of("val") if "test" not in splits[image.path]]
    counts = (len(train), len(val), len(of("test")))
    _log.info("%s: %s, with %d training, %d validation and %d test photos", root, layout, *counts)
    if crowd_count := sum(int(image.crowd.sum()) for image in images.values()):
        _log.info("%d regions are marked as crowds, and are neither learnt nor scored", crowd_count)
    return Dataset(train, val, of("test"))


def _masks_by_image(tree: Tree) -> dict[Path, Path]:
    candidates = {mask: tree.find_images(f"{stem}.png", mask) for mask, stem in tree.masks.items()}
    return {images[0]: mask for mask, images in candidates.items() if len(images) == 1}


def _only_in_crowds(images: Collection[LabelledImage]) -> list[str]:
    labels = {label for image in images for label in image.labels}
    objects = {label for image in images for label in compress(image.labels, ~image.crowd)}
    return sorted(labels - objects - {IGNORED_REGION})


def _read_annotations(tree: Tree, faults: list[str]) -> tuple[str, list[Annotation]]:
    """A folder may hold an earlier export too. The layout with boxes on the most images counts."""
    describe_validation_error: dict[str, Faults] = defaultdict(Faults)
    found = {
        layout: read(tree, describe_validation_error[layout]) for layout, read in _LAYOUTS.items()
    }
    if not any(found.values()):  # otherwise they only give the boxes their masks
        found[_MASKS_ALONE] = read_mask_images(tree, describe_validation_error[_MASKS_ALONE])
    chosen = max(found, key=lambda key: (sum(bool(a.marks) for a in found[key]), len(found[key])))
    unreadable = next(
        filter(None, (one.unreadable for one in describe_validation_error.values())), None
    )
    if unreadable and not found[chosen]:
        raise DataError(unreadable)
    if not found[chosen]:
        raise DataError(
            f"{tree.root} has {len(tree.images)} photos, but no annotations as Pascal VOC's XML, "
            f"COCO's or labelme's JSON, YOLO's text files, or pictures of masks"
        )
    faults += describe_validation_error[chosen]
    for layout, others in found.items():
        if layout == chosen:
            continue
        if unreadable := describe_validation_error[layout].unreadable:
            faults.append(unreadable)
        if others:
            faults.append(
                f"{others[0].source} and any other {layout} files are ignored for {chosen}"
            )
    return chosen, found[chosen]


def _by_image(
    tree: Tree, annotations: list[Annotation], faults: list[str]
) -> dict[Path, list[Annotation]]:
    by_image = defaultdict(list)
    for one in annotations:
        found = [one.image] if one.image else []
        for name in (one.image_name, one.other_name):
            found = found or tree.find_images(name, one.source, one.split)
        if len(found) == 1:
            by_image[found[0]].append(one)
        else:
            ties = " or ".join(map(str, found[:_MAX_TIES]))
            cause = f"it could be {ties}" if found else "there is no such photo"
            faults.append(f"{one.source}: {Path(one.image_name).name} is left out, since {cause}")
    return by_image
