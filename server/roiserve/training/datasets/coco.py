"""COCO: a JSON file a split."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from roiserve.core.images import Size
from roiserve.system.parsers import parse_json
from roiserve.training.datasets.annotations import LABEL_STUDIO, AnnotatedObject, Annotation
from roiserve.training.datasets.file_index import FileTree, parse_split
from roiserve.training.datasets.segmentations import segmentation_box
from roiserve.training.datasets.text import Warnings, contains_ascii, number

_OTHER_TASKS = ("captions", "panoptic", "stuff", "image_info")
_KEYPOINTS = "person_keypoints"
_SUPERVISION_SUPERCATEGORY = "common-objects"


def read_coco(tree: FileTree, warnings: Warnings) -> list[Annotation]:
    """A split's file of keypoints counts only if no other file has boxes for that split."""
    files = tree.with_suffix(".json")
    keypoint_files = [path for path in files if path.name.startswith(_KEYPOINTS)]
    others = [path for path in files if not path.name.startswith(_KEYPOINTS)]
    annotations = _read_files(others, warnings)
    covered = {annotation.split for annotation in annotations if annotation.objects}
    if needed := [path for path in keypoint_files if parse_split(path.stem) not in covered]:
        annotations = _read_files(needed, warnings) + annotations
    return annotations


def _read_files(files: Iterable[Path], warnings: Warnings) -> list[Annotation]:
    annotations = []
    for path in files:
        with warnings.skip_if_unreadable(path):
            data = b"" if path.name.startswith(_OTHER_TASKS) else path.read_bytes()
            if not contains_ascii(
                data, b'"file_name"'
            ):  # some other JSON, which need not even be valid
                continue
            document = parse_json(data)
            if isinstance(document, dict) and {"images", "categories"} <= document.keys():
                annotations += _read(path, document, warnings)
    return annotations


def _read(path: Path, document: Mapping[str, Any], warnings: Warnings) -> list[Annotation]:
    items = document.get("annotations") or []
    if items and not any("bbox" in item or item.get("segmentation") for item in items):
        return []  # they are tags of whole images
    names = {str(entry["id"]): str(entry["name"] or "").strip() for entry in document["categories"]}
    info, split = document.get("info"), parse_split(path.stem)
    is_label_studio = isinstance(info, dict) and info.get("contributor") == LABEL_STUDIO
    by_id = {}
    for image in document["images"]:
        frame = Size(*(int(number(image.get(side) or 0)) for side in Size._fields))
        if str(image["id"]) in by_id:
            raise ValueError(f"two images have the id {image['id']}")
        name = str(image["file_name"])
        by_id[str(image["id"])] = Annotation(
            path,
            name,
            frame if min(frame) > 1 else None,
            split,
            fallback_name=unquote(name),  # it may be the end of a URL
            has_upright_boxes=is_label_studio,
        )
    is_supervision_export = any(
        entry.get("supercategory") == _SUPERVISION_SUPERCATEGORY for entry in document["categories"]
    )
    if false_crowds := [item for item in items if _is_false_crowd(item, is_supervision_export)]:
        warnings.append(
            f"{path}: {len(false_crowds)} masks that are marked as crowds count as objects, since "
            f"supervision marks any mask with a hole or several parts so"
        )
        for item in false_crowds:
            item["iscrowd"] = 0
    for item in items:
        image, category = str(item.get("image_id")), str(item.get("category_id"))
        if image in by_id and category in names:
            by_id[image].objects.append(_parse_object(names[category], item))
        else:
            unknown = f"image {image}" if image not in by_id else f"category {category}"
            warnings.append(
                f"{path}: box {item.get('id')} is left out, since there is no {unknown}"
            )
    return list(by_id.values())


def _is_false_crowd(item: Mapping[str, Any], is_supervision_export: bool) -> bool:
    """COCO's own flag is a number. Older versions of supervision are known by their boolean."""
    flag = item.get("iscrowd")
    is_suspect = flag is True or (is_supervision_export and flag == 1)
    return is_suspect and isinstance(item.get("segmentation"), dict)


def _parse_object(label: str, item: Mapping[str, Any]) -> AnnotatedObject:
    segmentation, crowd = item.get("segmentation"), item.get("iscrowd") in (1, "1")
    degrees = 0.0
    if isinstance(attributes := item.get("attributes"), dict):  # as CVAT writes them
        if not segmentation:
            degrees = number(attributes.get("rotation") or 0)
        elif isinstance(segmentation, dict):  # there, `iscrowd` only means run lengths
            crowd = attributes.get("is_crowd") in (True, "true")
    bbox = item.get("bbox")
    box = _corners(bbox)
    if segmentation and (not bbox or bbox == [0] * 4):
        box = segmentation_box(segmentation)
    return AnnotatedObject(label, box, crowd=crowd, segmentation=segmentation, degrees=degrees)


def _corners(bbox: Any) -> list[float]:
    if not (isinstance(bbox, list) and len(bbox) == 4):
        return [math.nan] * 4
    x, y, width, height = map(number, bbox)
    return [x, y, x + width, y + height]
