"""The data set that `detect --coco-dataset` writes, for a labelling tool or for training."""

import hashlib
import io
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from roiserve_client._coco import category_ids, find_class_id, require_json_path
from roiserve_client._coco_annotations import annotation_fields
from roiserve_client._pages import Page, as_stored, open_stored
from roiserve_client._spare_paths import has_content, path_beside, path_for_results
from roiserve_client.cli.entries import Entry, Pixels
from roiserve_client.cli.output_paths import distinct_paths
from roiserve_client.cli.sources import Sources, dataset_images, dataset_root
from roiserve_client.results import Model, Result
from roiserve_common.errors import invalid
from roiserve_common.files import atomic_write
from roiserve_common.image_files import IMAGE_SUFFIXES

_CHUNK_BYTES = 1 << 20
_DESCRIPTION = "Predictions by roiserve detect"
_DIGEST_KEY = "labels_sha256"


class CocoDataset:
    """A JSON file whose images all lie below one folder, so that the two can be moved together.

    An image that is there already stays where it is. Other images are copied in, and pages saved.
    """

    action = "add it to the data set"

    def __init__(self, path: Path, sources: Sources, model: Model) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        require_json_path(path)
        if not _is_replaceable(path):
            raise invalid(
                f"--coco-dataset would overwrite {path}, which it did not write, or whose labels "
                f"were changed since; name another file"
            )
        self._path, self._model, self._image_count = path, model, len(sources.images)
        self._root = dataset_root(path).resolve()
        outside = {
            image: _suffix_for(image) for image in sources.images if not self._is_inside(image)
        }
        self._copies = distinct_paths(self._root / dataset_images(path).name, outside)
        self._unsaved = set(self._copies)
        self._results: dict[Page, Result] = {}

    def save(self, entry: Entry, result: Result, pixels: Pixels) -> None:
        """Never replaces an image, since labels that were corrected since may belong to it."""
        image = Page(entry.source, entry.page)
        if (copy := self._copies.get(image)) is None:
            return
        keeps_format = image.file.suffix.lower() in IMAGE_SUFFIXES
        with _as_file(pixels, keeps_format) as original:
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(copy) as file:
                    shutil.copyfileobj(original, file)
            elif not _has_same_bytes(copy, original):
                raise invalid(f"{copy} is another image; delete it, or name another data set")
        self._unsaved.remove(image)

    def add(self, entry: Entry) -> None:
        image = Page(entry.source, entry.page)
        if isinstance(entry.outcome, Result) and image not in self._unsaved:
            self._results[image] = entry.outcome

    def finish(self) -> None:
        if not self._results:  # a run in which everything failed must not replace an earlier one's
            return
        if _is_replaceable(self._path):
            self._path = path_for_results(self._path, len(self._results), self._image_count)
        else:
            self._path = path_beside(self._path, "its labels were changed during the run")
        with atomic_write(self._path) as file:
            file.write(json.dumps(self._document(), separators=(",", ":")).encode())

    def summary_lines(self) -> Iterator[str]:
        if count := len(self._results):
            yield f"Wrote {self._path}, with {count} {'image' if count == 1 else 'images'}"

    def _is_inside(self, image: Page) -> bool:
        is_image = image.number is None and image.file.suffix.lower() in IMAGE_SUFFIXES
        if not (
            is_image
            and image.file.is_file()
            and _resolve_folders(image.file).is_relative_to(self._root)
        ):
            return False
        parts = _resolve_folders(image.file).relative_to(self._root).parts
        return not any(part.startswith(".") for part in parts)  # readers skip hidden files

    def _document(self) -> dict[str, Any]:
        ids = category_ids(self._model)
        images, annotations = list[dict[str, Any]](), list[dict[str, Any]]()
        for image_id, (image, result) in enumerate(self._results.items(), 1):
            path = self._copies.get(image) or _resolve_folders(image.file)
            name = path.relative_to(self._root).as_posix()
            size = {"width": result.width, "height": result.height}
            images.append({"id": image_id, "file_name": name, **size})
            for detection in result.detections:
                category = ids[find_class_id(detection, self._model)]
                own = {"id": len(annotations) + 1, "image_id": image_id, "category_id": category}
                annotations.append(own | annotation_fields(detection))
        points = max((annotation.get("num_keypoints", 0) for annotation in annotations), default=0)
        labels = {
            "images": images,
            "categories": [
                _category(number, label, points) for number, label in zip(ids, self._model.labels)
            ],
            "annotations": annotations,
        }
        description = f"{_DESCRIPTION}, from the model {self._model.name}"
        info = {"description": description, _DIGEST_KEY: _digest(labels)}
        return {"info": info, "licenses": [], **labels}


def _digest(document: dict[str, Any]) -> str:
    """Of all that a labelling tool would correct, however the file is laid out."""
    labels = [document[key] for key in ("images", "categories", "annotations")]
    return hashlib.sha256(json.dumps(labels, sort_keys=True).encode()).hexdigest()


def _is_replaceable(path: Path) -> bool:
    """Whether it holds nothing, or only the labels that an earlier run wrote."""
    if not has_content(path):
        return True
    try:
        document = json.loads(path.read_bytes())
        return bool(document["info"][_DIGEST_KEY] == _digest(document))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def _category(number: int, label: str, points: int) -> dict[str, Any]:
    category: dict[str, Any] = {"id": number, "name": label, "supercategory": ""}
    if points:  # the model has no names for them
        category |= {"keypoints": [str(point) for point in range(1, points + 1)], "skeleton": []}
    return category


def _resolve_folders(image: Path) -> Path:
    """Its path without links among the folders. The image itself may be one."""
    return image.parent.resolve() / image.name


def _suffix_for(image: Page) -> str:
    suffix = image.as_file.suffix
    return suffix if suffix.lower() in IMAGE_SUFFIXES else ".png"


def _as_file(pixels: Pixels, keeps_format: bool) -> BinaryIO:
    """The very file that the model was sent, if its name can say what it is, or else a PNG."""
    if keeps_format and (file := as_stored(pixels.original)) is not None:
        return open_stored(file)
    pixels.image.save(buffer := io.BytesIO(), "PNG")
    buffer.seek(0)
    return buffer


def _has_same_bytes(path: Path, original: BinaryIO) -> bool:
    with path.open("rb") as file:
        while chunk := original.read(_CHUNK_BYTES):
            if file.read(len(chunk)) != chunk:
                return False
        return not file.read(1)
