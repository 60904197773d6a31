"""YOLO: a text file for each image, with a line for each box, in shares of the image's sides."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from roiserve.core.images import Size
from roiserve.system.parsers import MAX_SETTINGS_BYTES, parse_json, parse_yaml, read_bounded
from roiserve.training.datasets.annotations import AnnotatedObject, Annotation
from roiserve.training.datasets.file_index import IMAGE_FOLDERS, FileTree
from roiserve.training.datasets.text import Warnings, fail_if_unreadable, number, read_lines

_NAMES_KEY = re.compile(rb"""\bnames["']?\s*:""")
_MAX_QUAD_POINTS = 2  # an oriented box has four corners, and so two points after four numbers


class _Classes(NamedTuple):
    source: Path
    names: Mapping[int, str]
    has_keypoints: bool = False


def read_yolo(tree: FileTree, warnings: Warnings) -> list[Annotation]:
    texts = {path.with_suffix(""): path for path in tree.with_suffix(".txt")}
    files = {image: _label_file(image, texts) for image in tree.images}
    paired = set(filter(None, files.values()))
    if not paired:
        return []
    classes_below = _classes_by_folder(tree)
    if not classes_below:
        warnings.append(
            f"{tree.root} has no data.yaml, classes.txt or .names: classes keep numbers"
        )
    folders = {path.parent for path in paired} - {tree.root}
    for path in texts.values():
        if path.parent in folders and path not in paired and path.name.lower() != "classes.txt":
            warnings.append(f"{path}: left out, since there is no photo of that name")

    annotations = []
    labelled_folders = {image.parent for image, file in files.items() if file}
    for image, file in files.items():
        if file:
            with warnings.skip_if_unreadable(file):
                # Each folder may number its classes its own way.
                nearest = next(filter(None, map(classes_below.get, file.parents)), None)
                objects = _parse_objects(file, nearest, warnings)
                annotations.append(
                    Annotation(file, image.name, Size(1, 1), image=image, objects=objects)
                )
        elif image.parent in labelled_folders:  # by this layout's custom, it has no objects
            annotations.append(Annotation(image, image.name, Size(1, 1), image=image))
    _resolve_pose_lines(annotations, warnings)
    return annotations


def _resolve_pose_lines(annotations: list[Annotation], warnings: Warnings) -> None:
    """With no `kpt_shape`, a long line is a polygon, or a box and its keypoints. Decides which."""
    objects = (obj for annotation in annotations for obj in annotation.objects)
    lines = [obj.segmentation[0] for obj in objects if obj.segmentation]
    if any(map(_is_surely_a_pose, lines)):
        for annotation in annotations:
            annotation.objects = list(map(_as_pose_if_flagged, annotation.objects))
    elif len(set(map(len, lines))) == 1 and all(map(_could_be_a_pose, lines)):
        source = next(x.source for x in annotations if any(obj.segmentation for obj in x.objects))
        warnings.append(
            f"{source}: its lines are read as polygons, but each could be a box with keypoints. If "
            f"so, put kpt_shape in a data.yaml."
        )


def _as_pose_if_flagged(obj: AnnotatedObject) -> AnnotatedObject:
    if obj.segmentation and _has_visibility_flags(values := obj.segmentation[0]):
        return AnnotatedObject(obj.label, _corners(values[:4]))
    return obj


def _has_visibility_flags(values: list[float]) -> bool:
    """Whether a box is followed by x, y and a flag of 0, 1 or 2 for each point."""
    return len(values) > 4 and len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _is_surely_a_pose(values: list[float]) -> bool:
    """A polygon has pairs of shares, so neither an odd count nor a 2."""
    return _has_visibility_flags(values) and (len(values) % 2 == 1 or 2 in values[6::3])


def _could_be_a_pose(values: list[float]) -> bool:
    x1, y1, x2, y2 = _corners(values[:4])
    points = [point for point in zip(values[4::2], values[5::2], strict=True) if any(point)]
    is_inside = all(x1 <= x <= x2 and y1 <= y <= y2 for x, y in points)
    return _has_visibility_flags(values) or (len(points) > _MAX_QUAD_POINTS and is_inside)


def read_yaml(path: Path) -> dict[str, Any]:
    """Every value is text, so that a class named `no` is not False. Empty if it is not YOLO's."""
    with fail_if_unreadable(path):
        with path.open("rb") as file:
            if not _NAMES_KEY.search(file.read(MAX_SETTINGS_BYTES).replace(b"\0", b"")):
                return {}
        document = parse_yaml(read_bounded(path), yaml.BaseLoader)
    return document if isinstance(document, dict) and "names" in document else {}


def _label_file(image: Path, texts: Mapping[Path, Path]) -> Path | None:
    """Under `labels` in the place of `images`, or beside the image."""
    parts = list(image.with_suffix("").parts)
    for index in [index for index, part in enumerate(parts[:-1]) if part in IMAGE_FOLDERS][-1:]:
        parts[index] = IMAGE_FOLDERS[parts[index]]
    return texts.get(Path(*parts)) or texts.get(image.with_suffix(""))


def _classes_by_folder(tree: FileTree) -> dict[Path, _Classes]:
    """For each folder, the most trusted file of class names anywhere below it."""
    by_folder: dict[Path, _Classes] = {}
    for classes in _class_files(tree):
        for folder in classes.source.parents:
            by_folder.setdefault(folder, classes)
    return by_folder


def _class_files(tree: FileTree) -> Iterator[_Classes]:
    """Files that give each class's number come before those that only have an order."""
    yamls = tree.with_suffix(".yaml", ".yml")
    for path in sorted(yamls, key=lambda path: (len(path.parts), path.stem != "data")):
        settings = read_yaml(path)
        if isinstance(names := settings.get("names"), list | dict):
            pairs = enumerate(names) if isinstance(names, list) else names.items()
            with fail_if_unreadable(path):
                numbered = {int(key): _name(name) for key, name in pairs if str(key).isdecimal()}
            yield _Classes(path, numbered, "kpt_shape" in settings)
    for path in tree.with_suffix(".json"):
        if path.name == "notes.json" and (numbered := _label_studio_classes(path)):
            yield _Classes(path, numbered)
    for path in tree.with_suffix(".names", ".labels", ".txt"):
        if path.suffix.lower() != ".txt" or path.name.lower() == "classes.txt":
            with fail_if_unreadable(path):
                lines = read_lines(path)
            yield _Classes(path, dict(enumerate(lines)))


def _label_studio_classes(path: Path) -> dict[int, str]:
    with fail_if_unreadable(path):
        notes = parse_json(read_bounded(path))
        categories = notes.get("categories", ()) if isinstance(notes, dict) else ()
        return {int(category["id"]): _name(category["name"]) for category in categories}


def _name(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a class's name is not text")
    return value


def _parse_objects(
    path: Path, classes: _Classes | None, warnings: Warnings
) -> list[AnnotatedObject]:
    objects, causes = [], []
    for line in read_lines(path, MAX_SETTINGS_BYTES):
        try:
            objects.append(_parse_object(line, classes))
        except ValueError as error:
            causes.append(f"the line {line[:60]!r} is left out, since {error}")
    if causes and not objects:  # or its image would be taken to have no objects
        raise ValueError(f"no line is a box; {causes[0]}")
    warnings += (f"{path}: {cause}" for cause in causes)
    return objects


def _parse_object(line: str, classes: _Classes | None) -> AnnotatedObject:
    class_id, *values = map(number, line.split())
    if any(map(math.isnan, (class_id, *values))):
        raise ValueError("it is not numbers with spaces between")
    if not class_id.is_integer() or (classes and int(class_id) not in classes.names):
        raise ValueError(f"there is no class {class_id:g}")
    name = classes.names[int(class_id)] if classes else f"{class_id:g}"
    values = values[:4] if classes and classes.has_keypoints else values
    box = _corners(values[:4] if _is_surely_a_pose(values) else values)
    return AnnotatedObject(name, box, segmentation=[values] if len(values) > 5 else None)


def _corners(values: list[float]) -> list[float]:
    if len(values) in (4, 5):  # a fifth is a score or a track's id
        x, y, width, height = values[:4]
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(values) < 4 or len(values) % 2:
        raise ValueError("it is neither a box nor a polygon")
    return [min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])]
