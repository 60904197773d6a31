"""Results in the form that COCO's tools score."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath
from typing import Any

from roiserve_client._credentials import File
from roiserve_client._errors import Error, invalid
from roiserve_client._results import Detection, Model, Result
from roiserve_client._text import printable


class CocoResults:
    """Made before any image is sent, so that a fault here costs no work."""

    def __init__(
        self, path: File, annotations: File | None, photos: Sequence[Path], model: Model
    ) -> None:
        """Ids are those of `annotations`, or else the files' names and the model's own."""
        self._path, labels = Path(path), model.labels
        if self._path.is_dir() or not os.access(self._path.parent, os.W_OK):
            raise invalid(f"cannot write {path}")
        if annotations is None:
            ids = model.category_ids or range(1, len(labels) + 1)  # an older server sends none
            self._categories: dict[str, Any] = dict(zip(labels, ids, strict=True))
            numbered = all(photo.stem.isascii() and photo.stem.isdigit() for photo in photos)
            self._images = {photo: int(photo.stem) if numbered else photo.stem for photo in photos}
        else:
            if self._path.resolve() == Path(annotations).resolve():
                raise invalid(f"the results would overwrite the annotations, {annotations}")
            self._images, self._categories = _ids_in(Path(annotations), photos)
            if self._categories.keys().isdisjoint(labels):
                raise invalid(f"{annotations} has none of the model's labels: {', '.join(labels)}")
        first_with: dict[Any, Path] = {}
        for photo, image_id in self._images.items():
            if first_with.setdefault(image_id, photo) != photo:
                raise invalid(f"{first_with[image_id]} and {photo} would both be image {image_id}")

    def write(self, outcomes: Mapping[Path, Result | Error]) -> None:
        found = [
            (photo, one)
            for photo, outcome in outcomes.items()
            if isinstance(outcome, Result)
            for one in outcome.detections
        ]
        rows = [
            {
                "image_id": self._images[photo],
                "category_id": self._categories[one.label],
                "bbox": [*one.box[:2], one.box.x2 - one.box.x1, one.box.y2 - one.box.y1],
                "score": one.score,
                **_extras(one),
            }
            for photo, one in found
            if one.label in self._categories
        ]
        self._path.write_text(json.dumps(rows))
        if unknown := sorted({one.label for _, one in found} - self._categories.keys()):
            message = f"{self._path} leaves out {', '.join(unknown)}: no such category"
            warnings.warn(printable(message), stacklevel=4)


def _extras(detection: Detection) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    if detection.mask:
        extras["segmentation"] = detection.mask.rle
    if detection.keypoints:  # the third number says that a point is given, and is not scored
        extras["keypoints"] = [number for x, y, _ in detection.keypoints for number in (x, y, 1)]
    return extras


def _ids_in(annotations: Path, photos: Sequence[Path]) -> tuple[dict[Path, Any], dict[str, Any]]:
    by_name = defaultdict(list)
    try:
        coco = json.loads(annotations.read_bytes())
        categories = {one["name"]: one["id"] for one in coco["categories"]}
        for image in coco["images"]:
            parts = PurePosixPath(image["file_name"].replace("\\", "/")).parts
            by_name[parts[-1]].append((parts, image["id"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise invalid(f"cannot read {annotations} as COCO annotations: {error!r}") from None
    images = {}
    for photo in photos:
        named, own = by_name[photo.name], photo.absolute().parts
        shared = [_shared_ending(own, parts) for parts, _ in named]
        named = [one for one, length in zip(named, shared, strict=True) if length == max(shared)]
        if len(named) > 1:
            named = [(parts, id) for parts, id in named if len(parts) == max(shared)]
        if len(named) != 1:
            raise invalid(f"{annotations} does not have exactly one image for {photo}")
        images[photo] = named[0][1]
    return images, categories


def _shared_ending(first: Sequence[str], second: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(eq, reversed(first), reversed(second)))))
