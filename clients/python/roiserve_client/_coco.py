"""Results in the form that COCO's tools score."""

from __future__ import annotations

import json
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from roiserve_client._images import MAP_SUFFIXES
from roiserve_client._pages import Page
from roiserve_client._spare_paths import path_for_results
from roiserve_client.results import Detection, Model, Result
from roiserve_common.credentials import File
from roiserve_common.errors import Error, invalid
from roiserve_common.files import atomic_write, require_writable
from roiserve_common.image_files import IMAGE_SUFFIXES
from roiserve_common.image_ids import ids_by_file_name, ids_from_names
from roiserve_common.terminal import printable


class CocoResults:
    """Made before any image is sent, so that a fault here costs no work."""

    def __init__(
        self,
        path: File,
        annotations: File | None,
        images: Sequence[Page],
        model: Model,
        one_page_each: bool,
    ) -> None:
        """Ids are those of `annotations`, or else the files' names and the model's own.

        With `one_page_each`, a page goes by its file's name, unless the annotations name the page.
        """
        self._path, labels = Path(path), model.labels
        self._model = model
        self._results: dict[Page, Result] = {}
        require_json_path(self._path)
        names = {image: image.file if one_page_each else image.as_file for image in images}
        if annotations is None:
            self._categories: dict[int, Any] = dict(enumerate(category_ids(model)))  # by class id
            ids = ids_from_names(list(names.values()))
            self._images: dict[Page, Any] = {image: ids[name] for image, name in names.items()}
        else:
            if self._path.resolve() == Path(annotations).resolve():
                raise invalid(f"the results would overwrite the annotations, {annotations}")
            self._images, self._categories = _ids_in(Path(annotations), names, labels)
            if not self._categories:
                raise invalid(f"{annotations} has none of the model's labels: {', '.join(labels)}")

    def add(self, image: Page, outcome: Result | Error) -> None:
        if isinstance(outcome, Result):
            self._results[image] = outcome

    def write(self) -> None:
        if not self._results:  # a run in which everything failed must not replace an earlier one's
            return
        found = [
            (image, detection, self._categories.get(find_class_id(detection, self._model)))
            for image, result in self._results.items()
            for detection in result.detections
        ]
        rows = [
            {
                "image_id": self._images[image],
                "category_id": category,
                "bbox": [
                    *detection.box[:2],
                    detection.box.x2 - detection.box.x1,
                    detection.box.y2 - detection.box.y1,
                ],
                "score": detection.score,
                **_extras(detection),
            }
            for image, detection, category in found
            if category is not None
        ]
        path = path_for_results(self._path, len(self._results), len(self._images))
        with atomic_write(path) as file:
            file.write(json.dumps(rows).encode())
        if unknown := sorted(
            {detection.label for _, detection, category in found if category is None}
        ):
            message = f"{path} leaves out {', '.join(unknown)}: no such category"
            warnings.warn(printable(message), stacklevel=4)


def category_ids(model: Model) -> Sequence[int]:
    return model.category_ids or range(1, len(model.labels) + 1)  # an older server sends none


def find_class_id(detection: Detection, model: Model) -> int:
    if detection.class_id is None:  # an older server sends none, and its names never repeat
        return model.labels.index(detection.label)
    return detection.class_id


def coco_results(
    path: File | None,
    annotations: File | None,
    images: Sequence[Page],
    model: Model,
    one_page_each: bool = False,
) -> CocoResults | None:
    """The results to fill, if a file is named for them."""
    if annotations and not path:
        raise invalid("annotations give ids to COCO results, but no file is named for those")
    return CocoResults(path, annotations, images, model, one_page_each) if path else None


def require_json_path(path: Path) -> None:
    """Refuses an input's name too, which the flag takes if its own value was forgotten."""
    if path.suffix.lower() in {*IMAGE_SUFFIXES, *MAP_SUFFIXES, ".pdf"}:
        raise invalid(f"COCO files are JSON, but {path} is named like a photo or a document")
    require_writable(path)


def _extras(detection: Detection) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    if detection.mask:
        extras["segmentation"] = detection.mask.rle
    if detection.keypoints:  # the third number says that a point is given, and is not scored
        extras["keypoints"] = [number for x, y, _ in detection.keypoints for number in (x, y, 1)]
    return extras


def _ids_in(
    annotations: Path, names: Mapping[Page, Path], labels: Sequence[str]
) -> tuple[dict[Page, Any], dict[int, Any]]:
    """Each image's id, and the category id of each class that has one."""
    try:
        coco = json.loads(annotations.read_bytes())
        categories = _category_ids(coco, labels, annotations)
        images = [(str(entry["file_name"]), entry["id"]) for entry in coco["images"]]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise invalid(f"cannot read {annotations} as COCO annotations: {error!r}") from None
    listed = {PureWindowsPath(file_name).name for file_name, _ in images}  # with either slash
    names = {page: page.as_file if page.as_file.name in listed else names[page] for page in names}
    ids = ids_by_file_name(images, list(names.values()), annotations)
    return {image: ids[name] for image, name in names.items()}, categories


def _category_ids(coco: Any, labels: Sequence[str], annotations: Path) -> dict[int, Any]:
    """Matches classes to categories by name. Those that share a name are matched in order."""
    classes_named, ids_named = defaultdict(list), defaultdict(list)
    for class_id, label in enumerate(labels):
        classes_named[label].append(class_id)
    for category in coco["categories"]:
        ids_named[category["name"]].append(category["id"])
    in_use = {annotation.get("category_id") for annotation in coco.get("annotations") or ()}

    categories: dict[int, Any] = {}
    for name in classes_named.keys() & ids_named.keys():
        classes, ids = classes_named[name], sorted(set(ids_named[name]))
        if len(ids) != len(classes):  # Roboflow adds an empty parent, often of the same name
            ids = [category_id for category_id in ids if category_id in in_use] or ids[-1:]
        if len(ids) == 1:
            ids *= len(classes)
        if len(ids) != len(classes):
            raise invalid(
                f"{annotations} has {len(ids)} categories named {name!r}, but the model has "
                f"{len(classes)}, so they cannot be matched. Give each a name of its own."
            )
        categories.update(zip(classes, ids))
    return categories
