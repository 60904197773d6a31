"""What calls return. Programs import these classes from the package's top level."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grpc

from roiserve_common.errors import Error
from roiserve_common.geometry import Box
from roiserve_common.masks import Mask
from roiserve_common.proto import messages

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_MAIN_STAGES = {"decode": 0, "queue": 1, "infer": 2}


class Keypoint(NamedTuple):
    """A point on an object, in the frame of `Box`."""

    x: float
    y: float
    score: float
    """A logit for torchvision's models, and a probability for Detectron2's."""


@dataclass(frozen=True)
class Detection:
    label: str
    score: float
    box: Box
    class_id: int | None = field(default=None, compare=False)
    """The position of `label` in the model's `labels`. An older server does not send it."""
    mask: Mask | None = None
    keypoints: tuple[Keypoint, ...] | None = None
    """Like `mask`, this is None if the model has none, or with `boxes_only`."""


@dataclass(frozen=True)
class Result:
    width: int
    height: int
    detections: list[Detection]
    """Best score first."""
    model: str
    batch_size: int
    """How many images, this one included, the model ran together."""
    model_digest: str = ""
    """The SHA-256 of the weights that answered."""
    model_version: str = ""
    """A digest of those weights, the model's settings and its precision."""
    request_id: str = field(default="", compare=False)
    """The id in the server's log."""
    timings: dict[str, float] = field(default_factory=dict, compare=False)
    """The seconds in each stage: decode, queue, infer, and then any parts of infer."""
    page: int | None = None
    """The page that the call asked for, from 1. A PDF's result always has one."""
    points_per_pixel: float | None = None
    """For a PDF, what turns pixels into points from the page's top left corner, as it is shown."""

    def to_numpy(self) -> dict[str, Any]:
        """The N objects as arrays, named as the arguments of `supervision.Detections`.

        They are `xyxy` [N, 4], `confidence` [N], `class_id` [N] and `mask`, which is bool
        [N, height, width] or None. `data` has `class_name` [N], and any `keypoints` [N, points, 3].
        """
        import numpy as np

        found = self.detections
        masks = [detection.mask.to_array() for detection in found if detection.mask]
        class_ids = [detection.class_id for detection in found]
        data = {"class_name": np.array([detection.label for detection in found], np.str_)}
        if any(detection.keypoints for detection in found):
            data["keypoints"] = np.array([detection.keypoints for detection in found], np.float32)
        return {
            "xyxy": np.array([detection.box for detection in found], np.float32).reshape(-1, 4),
            "confidence": np.array([detection.score for detection in found], np.float32),
            "class_id": None if None in class_ids else np.array(class_ids, np.int64),
            "mask": np.stack(masks) if masks else None,
            "data": data,
        }


@dataclass(frozen=True)
class Model:
    name: str
    family: str
    labels: list[str]
    min_score: float
    """The lowest that a call may ask for."""
    max_boxes: int
    """The most that a call without tiles may ask for."""
    digest: str = ""
    version: str = ""
    """What `Result.model_version` holds, until the model is reloaded."""
    plan: str = ""
    """How it runs, in words."""
    input_width: int = 0
    input_height: int = 0
    """The most that it sees of a landscape image."""
    extra_outputs: list[str] = field(default_factory=list)
    """What it gives beyond boxes: masks, keypoints, both or neither."""
    category_ids: list[int] = field(default_factory=list)
    """Each label's id in COCO results."""
    tile: int = 0
    """The `tile` of a call that gives none. 0 means that images are run whole."""
    is_default: bool = False
    """Whether it answers calls that name no model."""
    bands: list[int] = field(default_factory=list)
    range: list[float] = field(default_factory=list)
    """The `bands` and `range` of a call that gives none, if the model was trained with them."""
    is_tuned: bool = False
    """Whether `roiserve tune` has traded some of its accuracy for speed."""


def read_result(response: messages.DetectResponse, page: int | None = None) -> Result:
    return Result(
        response.width,
        response.height,
        list(map(_read_detection, response.detections)),
        response.model,
        response.batch_size,
        response.model_digest,
        response.model_version,
        response.request_id,
        dict(sorted(response.timings.items(), key=_stage_order)),
        page,
    )


def _read_detection(message: messages.Detection) -> Detection:
    box = message.box
    return Detection(
        message.label,
        message.score,
        Box(box.x1, box.y1, box.x2, box.y2),
        message.class_id if message.HasField("class_id") else None,
        Mask((message.mask.height, message.mask.width), message.mask.counts)
        if message.HasField("mask")
        else None,
        tuple(Keypoint(point.x, point.y, point.score) for point in message.keypoints) or None,
    )


def _stage_order(timing: tuple[str, float]) -> tuple[int, str]:
    """A map has no order on the wire."""
    stage, _ = timing
    return _MAIN_STAGES.get(stage, len(_MAIN_STAGES)), stage


def read_outcome(result: messages.DetectResult, page: int | None = None) -> Result | Error:
    if result.HasField("error"):
        return Error(_CODES.get(result.error.code, grpc.StatusCode.UNKNOWN), result.error.message)
    return read_result(result.response, page)


def read_models(response: messages.ListModelsResponse) -> list[Model]:
    return [
        Model(
            model.name,
            model.family,
            list(model.labels),
            model.min_score,
            model.max_boxes,
            model.digest,
            model.version,
            model.plan,
            model.input_width,
            model.input_height,
            list(model.extra_outputs),
            list(model.category_ids),
            model.tile,
            model.is_default if model.HasField("is_default") else position == 0,
            list(model.bands),
            list(model.range),
            model.is_tuned,
        )
        for position, model in enumerate(response.models)
    ]


def find_model(name: str | None, models: list[Model]) -> Model:
    """The model that a call with this name would reach. Raises what that call would raise."""
    if not models:
        raise Error(grpc.StatusCode.NOT_FOUND, "this server has no model yet")
    for model in models:
        if model.name == name or (model.is_default and not name):
            return model
    cause = f"no model is named {name!r}" if name else "there is no default model, so name one"
    served = ", ".join(model.name for model in models)
    raise Error(grpc.StatusCode.NOT_FOUND, f"{cause}; this server has {served}")
