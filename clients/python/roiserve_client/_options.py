"""What a call may ask for beside its image, and how that goes into a request."""

import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Optional, TypedDict, Union

from roiserve_common.bands import parse_bands, parse_range
from roiserve_common.errors import invalid
from roiserve_common.thresholds import split_min_scores

MinScore = Union[float, Mapping[str, float]]
"""One threshold, or one for each label, where "*" stands for the other classes."""
_PLAIN_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class Options(TypedDict, total=False):
    """The keywords that every form of `detect` takes."""

    max_boxes: Optional[int]
    """The most boxes to return. By default, the model's limit."""
    labels: Optional[Collection[str]]
    """The classes to look for. By default, all."""
    bgr: bool
    """Whether an array has blue first, as OpenCV's do."""
    request_id: Optional[str]
    """An id for the server's log, of up to 64 letters, digits and ._- marks."""
    boxes_only: bool
    """Whether to leave out masks and keypoints, which saves their time."""
    tile: Optional[int]
    """Cuts a large image into tiles whose longer side spans this many pixels, to find small
    objects. 0 runs it whole. By default, the model's `tile`."""
    page: Optional[int]
    """Which page of a PDF or a TIFF to read, from 1. A file of several pages needs it."""
    bands: Optional[Sequence[int]]
    """The bands to show as red, green and blue, or one to show as grey, from 1. By default, the
    model's `bands`, or else the image's own colours."""
    range: Optional[Sequence[float]]
    """The sample values of black and white. By default, the model's `range`, or else one that
    suits the image."""


_FOR_THE_CLIENT = ("bgr", "request_id")
_WHOLE_NUMBERS = ("max_boxes", "tile", "page")


def request_fields(min_score: Optional[MinScore], options: Options) -> dict[str, Any]:
    """Checks the options, and gives them as fields of a `DetectRequest`."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if not _PLAIN_ID.fullmatch(str(fields.get("request_id", "none"))):
        raise invalid("request_id must be 1 to 64 letters, digits, dots, dashes or underscores")
    for name in _WHOLE_NUMBERS:
        count = fields.get(name, 0)
        if not (isinstance(count, Integral) and abs(int(count)) < 1 << 31):
            raise invalid(f"{name} must be a whole number that fits 32 bits, not {count!r}")
    if (labels := fields.get("labels")) is not None:
        fields["labels"] = [labels] if isinstance(labels, str) else list(labels)
        if not fields["labels"]:
            raise invalid("labels is empty; to look for every class, pass None")
    for name, checked in (("bands", parse_bands), ("range", parse_range)):
        try:
            if name in fields:
                fields[name] = checked(fields[name])
        except ValueError as error:
            raise invalid(str(error)) from None
    for name in _FOR_THE_CLIENT:
        fields.pop(name, None)
    return fields | threshold_fields(min_score)


def threshold_fields(min_score: Optional[MinScore]) -> dict[str, Any]:
    """A request's `min_score` and `class_min_scores`."""
    if not isinstance(min_score, Mapping):
        return {"min_score": min_score}
    if not all(isinstance(k, str) and isinstance(v, Real) for k, v in min_score.items()):
        raise invalid("min_score must be a number, or a mapping from labels to numbers")
    default, by_class = split_min_scores(min_score)
    return {"min_score": default, "class_min_scores": by_class}
