"""What calls return."""

from dataclasses import dataclass
from typing import NamedTuple

from roiserve_client._proto import messages


class Box(NamedTuple):
    """Edges in pixels of the upright image, from its top left corner. The width is x2 - x1."""

    x1: float
    y1: float
    x2: float
    y2: float


@dataclass(frozen=True)
class Detection:
    label: str
    score: float
    box: Box


@dataclass(frozen=True)
class Result:
    width: int
    height: int
    detections: list[Detection]
    """Best score first."""
    model: str
    batch_size: int
    """How many images, this one included, the model ran together."""


@dataclass(frozen=True)
class Model:
    name: str
    family: str
    labels: list[str]
    min_score: float
    """The lowest that a call may ask for."""
    max_boxes: int
    """The most that a call may ask for."""


def read_result(response: messages.DetectResponse) -> Result:
    detections = [
        Detection(one.label, one.score, Box(one.box.x1, one.box.y1, one.box.x2, one.box.y2))
        for one in response.detections
    ]
    return Result(response.width, response.height, detections, response.model, response.batch_size)


def read_models(response: messages.ListModelsResponse) -> list[Model]:
    return [
        Model(model.name, model.family, list(model.labels), model.min_score, model.max_boxes)
        for model in response.models
    ]
