"""YOLO: a text file a photo, with a line a box, in shares of the photo's sides."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from roiserve.errors import DataError
from roiserve.images.sizing import Size
from roiserve.training.datasets.photos import Annotation, Mark
from roiserve.training.datasets.tree import Tree, read_lines, read_text


def read_yolo(tree: Tree, faults: list[str]) -> list[Annotation]:
    texts = {path.with_suffix(""): path for path in tree.with_suffix(".txt")}
    files = {photo: _labels_of(photo, texts) for photo in tree.photos}
    if not any(files.values()):
        return []
    names = _class_names(tree)
    if names is None:
        faults.append(f"{tree.root} has no data.yaml, classes.txt or .names: classes keep numbers")
    paired = set(files.values())
    labelled_folders = {photo.parent for photo, file in files.items() if file}
    folders = {path.parent for path in paired if path} - {tree.root}
    for path in texts.values():
        if path.parent in folders and path not in paired and path.name.lower() != "classes.txt":
            faults.append(f"{path}: left out, since there is no photo of that name")
    return [  # by this layout's custom, a photo with no file has no objects
        Annotation(
            file or photo,
            photo.name,
            Size(1, 1),
            photo=photo,
            marks=_marks(file, names, faults) if file else [],
        )
        for photo, file in files.items()
        if photo.parent in labelled_folders
    ]


def _beside(photo: Path) -> Path:
    """The same path, with `labels` in place of the last `images`."""
    parts = list(photo.parts)
    places = [index for index, part in enumerate(parts[:-1]) if part.lower() == "images"]
    if places:
        parts[places[-1]] = "Labels" if parts[places[-1]][0] == "I" else "labels"
    return Path(*parts)


def _labels_of(photo: Path, texts: Mapping[Path, Path]) -> Path | None:
    return texts.get(_beside(photo).with_suffix("")) or texts.get(photo.with_suffix(""))


def _class_names(tree: Tree) -> dict[int, str] | None:
    for path in tree.with_suffix(".yaml", ".yml"):
        try:
            document = yaml.load(read_text(path), yaml.BaseLoader)  # a class `no` is not False
            names = document.get("names") if isinstance(document, dict) else None
            if isinstance(names, list | dict):
                pairs = enumerate(names) if isinstance(names, list) else names.items()
                return {int(number): str(name) for number, name in pairs}
        except (yaml.YAMLError, ValueError) as error:
            raise DataError(f"cannot read {path}: {error}") from error
    for path in tree.with_suffix(".names", ".labels", ".txt"):
        if path.suffix.lower() != ".txt" or path.name.lower() == "classes.txt":
            return dict(enumerate(read_lines(path)))
    return None


def _marks(path: Path, names: Mapping[int, str] | None, faults: list[str]) -> list[Mark]:
    marks = []
    for line in read_lines(path):
        try:
            number, *values = map(float, line.split())
            if not number.is_integer() or (names is not None and int(number) not in names):
                raise ValueError(f"there is no class {number:g}")
            marks.append(Mark(names[int(number)] if names else f"{number:g}", _corners(values)))
        except ValueError as error:
            faults.append(f"{path}: the line {line[:60]!r} is left out, since {error}")
    return marks


def _corners(values: list[float]) -> list[float]:
    if len(values) in (4, 5):  # a fifth is a score or a track's id
        x, y, width, height = values[:4]
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(values) < 4 or len(values) % 2:
        raise ValueError("it is neither a box nor a polygon")
    return [min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])]
