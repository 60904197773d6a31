"""Reads a file of recorded answers.

It may be what our recording script writes, COCO results, or the output of `roiserve detect --json`.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from roiserve.comparison.predictions import UNUSED, Predictions
from roiserve.core.errors import DataError
from roiserve.core.masks import compress_runs
from roiserve.spec import describe_validation_error
from roiserve.system.parsers import parse_json
from roiserve_client import Box, Detection, Keypoint, Mask, Model
from roiserve_common.image_ids import ids_by_file_name, ids_from_names
from roiserve_common.masks import run_lengths

_USUAL_MIN_SCORES = (0.5, 0.3, 0.05, 0.0)
_USUAL_MAX_BOXES = 100
_VISIBILITY_FLAGS = {0, 1, 2}
_ANNOTATIONS_HINT = "Pass --annotations with the data set that it was made from."


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Rle(_Record):
    size: tuple[int, int]
    counts: str | list[Annotated[int, Field(ge=0, lt=2**32)]]

    def mask(self) -> Mask:
        counts = self.counts
        if not isinstance(counts, str):
            counts = compress_runs(np.array(counts, dtype=np.int64))
        mask = Mask(self.size, counts)
        runs = run_lengths(mask)
        if not runs or min(runs) < 0 or sum(runs) != self.size[0] * self.size[1]:
            raise ValueError("a mask's run lengths do not add up to its size")
        return mask


class CocoResult(_Record):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float
    segmentation: _Rle | None = None
    keypoints: list[float] = []

    def detection(self, label: str) -> Detection:
        x, y, width, height = self.bbox
        if len(self.keypoints) % 3:
            raise ValueError("keypoints must be three numbers each")
        xs, ys, scores = (self.keypoints[start::3] for start in range(3))
        if set(scores) <= _VISIBILITY_FLAGS:
            scores = [math.nan] * len(scores)  # which compare as neither near nor far
        points = map(Keypoint, xs, ys, scores)
        mask = self.segmentation.mask() if self.segmentation else None
        box = Box(x, y, x + width, y + height)
        return Detection(label, self.score, box, mask=mask, keypoints=tuple(points) or None)


class _Info(_Record):
    framework: str | None = None
    min_score: float | None = None
    max_boxes: int | None = None
    classes: int | None = None


class _Image(_Record):
    id: int | str
    file_name: str


class _Category(_Record):
    id: int
    name: str


class _Index(_Record):
    """The part of a COCO data set that says what its ids stand for."""

    images: list[_Image]
    categories: list[_Category] = []

    def image_ids(self, images: Sequence[Path], path: Path) -> dict[Path, int | str]:
        return ids_by_file_name(
            [(entry.file_name, entry.id) for entry in self.images], images, path
        )


class _CocoFile(_Index):
    info: _Info = _Info()
    annotations: list[CocoResult]


class _DetectRow(_Record):
    label: str
    score: float
    box: Box
    mask: _Rle | None = None
    keypoints: tuple[Keypoint, ...] | None = None

    def detection(self) -> Detection:
        mask = self.mask.mask() if self.mask else None
        return Detection(self.label, self.score, self.box, mask=mask, keypoints=self.keypoints)


class _DetectEntry(_Record):
    file: str
    page: int | None = None
    detections: list[_DetectRow] | None = None
    """None if the call failed."""


class Recording(NamedTuple):
    """One side's answers. An image that it failed on has none."""

    answers: Mapping[Path, Predictions]
    guessed_min_score: float
    """The threshold that the file seems to be cut at, or 0 if it states its own."""
    numbering: str = ""
    """How it numbers its classes, in words. Empty if their names are known."""

    def predict(self, image: Path, min_score: float, boxes_only: bool) -> Predictions | None:
        """What a model would have answered with these options."""
        if (recorded := self.answers.get(image)) is None:
            return None
        if boxes_only:
            bare = [replace(det, mask=None, keypoints=None) for det in recorded.detections]
            recorded = recorded._replace(detections=bare)
        return recorded.above(min_score)


def read_recording(
    path: Path, images: Sequence[Path], model: Model | None, annotations: Path | None = None
) -> Recording:
    """`model` is the other side's, and names the classes. `annotations` explains COCO's ids."""
    try:
        content = parse_json(path.read_bytes())
        if isinstance(content, list) and content and "file" in content[0]:
            entries = TypeAdapter(list[_DetectEntry]).validate_python(content)
            return _from_detect(entries, images, path)
        if isinstance(content, dict):
            file = _CocoFile.model_validate(content)
            if annotations:
                file.categories = _read_index(annotations).categories
            return _from_coco(file, file.image_ids(images, path), model)
        rows = TypeAdapter(list[CocoResult]).validate_python(content)
        if annotations:
            index = _read_index(annotations)
            file = _CocoFile(images=[], categories=index.categories, annotations=rows)
            return _from_coco(file, index.image_ids(images, annotations), model)
        ids = ids_from_names(images)
        if rows and {row.image_id for row in rows}.isdisjoint(ids.values()):
            raise ValueError(f"its image ids are not the photos' names. {_ANNOTATIONS_HINT}")
        return _from_coco(_CocoFile(images=[], annotations=rows), ids, model)
    except ValidationError as error:
        raise DataError(
            f"{path} is not a file of recorded answers. {describe_validation_error(error)}"
        ) from None
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"cannot use {path} as recorded answers: {error}") from None


def _read_index(path: Path) -> _Index:
    try:
        return _Index.model_validate(parse_json(path.read_bytes()))
    except ValidationError as error:
        raise DataError(
            f"{path} is not a COCO data set. {describe_validation_error(error)}"
        ) from None
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {path}: {error}") from None


def _from_detect(entries: Sequence[_DetectEntry], images: Sequence[Path], path: Path) -> Recording:
    names = {image.name for image in images}
    if paged := [entry.file for entry in entries if entry.page and Path(entry.file).name in names]:
        raise ValueError(
            f"it has the pages of {paged[0]}, and only single images can be compared. "
            f"`roiserve detect --coco-dataset` saves each page as one."
        )
    files = [(entry.file, index) for index, entry in enumerate(entries)]
    entry_indices = ids_by_file_name(files, images, path)
    found = {
        image: [row.detection() for row in rows]
        for image, index in entry_indices.items()
        if (rows := entries[index].detections) is not None
    }
    scores = [[row.score for row in entry.detections or ()] for entry in entries]
    return _infer_limits(found, _Info(), scores)


def _from_coco(file: _CocoFile, ids: Mapping[Path, int | str], model: Model | None) -> Recording:
    by_image = defaultdict(list)
    for row in file.annotations:
        by_image[row.image_id].append(row)
    labels = _labels(file, model)
    found = {
        image: [row.detection(labels[row.category_id]) for row in by_image.get(image_id, ())]
        for image, image_id in ids.items()
    }
    scores = [[row.score for row in rows] for rows in by_image.values()]
    recording = _infer_limits(found, file.info, scores)
    if model or file.categories:
        return recording
    return recording._replace(numbering=f"as {file.info.framework or 'COCO results'} would")


def _labels(file: _CocoFile, model: Model | None) -> Mapping[int, str]:
    """The label for each of a file's class numbers."""
    numbers, framework = {row.category_id for row in file.annotations}, file.info.framework
    names = {category.id: category.name for category in file.categories}
    if not model:
        if framework:  # which numbers a data set's categories in order
            in_order = (names[category] for category in sorted(names))
            names = dict(enumerate(in_order, _first_class(framework)))
        return {number: names.get(number, str(number)) for number in numbers}
    if framework:  # the numbers are those of the source's head, which may have spare classes
        return dict.fromkeys(numbers, UNUSED) | _labels_in_head(file.info, model)
    if not names:
        names = dict(zip(model.category_ids, model.labels, strict=True))
    elif set(names.values()).isdisjoint(model.labels) and len(names) == len(model.labels):
        names = dict(zip(sorted(names), model.labels, strict=True))  # as the frameworks number them
    if unknown := numbers - names.keys():
        raise ValueError(f"no class is known for its category {min(unknown)}. {_ANNOTATIONS_HINT}")
    return names


def _labels_in_head(info: _Info, model: Model) -> dict[int, str]:
    """The label for each named class of the source's head."""
    first = _first_class(info.framework)
    # An import that leaves classes out keeps their places in its category ids. Without gaps, those
    # ids may be COCO's.
    has_gaps = info.classes != len(model.labels)
    ids = model.category_ids if has_gaps else range(1, len(model.labels) + 1)
    return {number - 1 + first: label for number, label in zip(ids, model.labels, strict=True)}


def _first_class(framework: str | None) -> int:
    return 1 if framework == "torchvision" else 0


def _infer_limits(
    found: Mapping[Path, list[Detection]], info: _Info, scores: Sequence[Sequence[float]]
) -> Recording:
    """Guesses any limits that a file does not state, from the `scores` of all its images."""
    lowest = min((score for of_image in scores for score in of_image), default=0.0)
    guess = next((usual for usual in _USUAL_MIN_SCORES if usual <= lowest), 0.0)
    min_score = guess if info.min_score is None else info.min_score
    max_boxes = info.max_boxes or max([_USUAL_MAX_BOXES, *map(len, scores)])
    answers = {
        image: Predictions(detections, min_score, max_boxes) for image, detections in found.items()
    }
    return Recording(answers, guess if info.min_score is None else 0.0)
