"""The `model.json` of a YOLO model."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from roiserve.core.images import Size
from roiserve.images.size_policy import FixedSizePolicy
from roiserve.spec.common import Count, FrozenModel, Side, Spec

_Small = Annotated[int, Field(gt=0, le=64)]
_BOX_FIELDS = 5
_MAX_LAYERS = 2000
# For one map. YOLOv3's largest has 32 values per pixel of its input.
_MAX_VALUES_PER_PIXEL, _VALUES_ALWAYS_ALLOWED = 256, 1 << 24


class FixedCanvas(FrozenModel):
    mean: ClassVar = (0.0, 0.0, 0.0)
    std: ClassVar = (255.0, 255.0, 255.0)
    letterbox_value: ClassVar[float | None] = 0.5

    width: Side
    height: Side
    fit: Literal["stretch", "letterbox"]

    @property
    def sizing(self) -> FixedSizePolicy:
        size, stretches = Size(self.height, self.width), self.fit == "stretch"
        return FixedSizePolicy(
            min(size), max(size), 1, False, "torchvision", size=size, stretches=stretches
        )


class _Layer(FrozenModel):
    def sources(self, index: int) -> Sequence[int]:
        """The layers that it reads, if it is number `index`. The pixels are number -1."""
        return (index - 1,)


class Convolution(_Layer):
    kind: Literal["convolutional"]
    filters: Count
    size: _Small
    stride: _Small
    padding: Annotated[int, Field(ge=0, le=64)]
    groups: Count
    activation: Literal["linear", "leaky", "relu"]


class Shortcut(_Layer):
    kind: Literal["shortcut"]
    source: NonNegativeInt

    def sources(self, index: int) -> Sequence[int]:
        return (index - 1, self.source)


class Route(_Layer):
    kind: Literal["route"]
    layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, max_length=64)]

    def sources(self, index: int) -> Sequence[int]:
        return self.layers


class Upsample(_Layer):
    kind: Literal["upsample"]
    stride: _Small


class MaxPool(_Layer):
    kind: Literal["maxpool"]
    size: _Small
    stride: _Small


class Dropout(_Layer):
    kind: Literal["dropout"]


class Yolo(_Layer):
    kind: Literal["yolo"]
    anchors: Annotated[tuple[tuple[PositiveFloat, PositiveFloat], ...], Field(min_length=1)]
    centre_scale: PositiveFloat


Layer = Convolution | Shortcut | Route | Upsample | MaxPool | Dropout | Yolo


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


def shapes(layers: Sequence[Layer], canvas: FixedCanvas) -> dict[int, Shape]:
    """Of each layer's output, and the pixels. Raises `ValueError` for a layer that does not fit."""
    known = {-1: Shape(3, canvas.height, canvas.width)}
    max_values = max(_MAX_VALUES_PER_PIXEL * canvas.height * canvas.width, _VALUES_ALWAYS_ALLOWED)
    for index, layer in enumerate(layers):
        if max(layer.sources(index)) >= index:
            raise ValueError(f"layer {index} ({layer.kind}) reads a later layer")
        if any(isinstance(layers[source], Yolo) for source in layer.sources(index) if source >= 0):
            raise ValueError(f"layer {index} ({layer.kind}) reads a yolo layer's output")
        inputs = [known[source] for source in layer.sources(index)]
        if not (shape := _output_shape(layer, inputs)) or min(shape) < 1:
            listed = " and ".join("x".join(map(str, one)) for one in inputs)
            odd = canvas.width % 32 or canvas.height % 32
            hint = "; most networks need a width and height that 32 divides" if odd else ""
            raise ValueError(f"layer {index} ({layer.kind}) cannot take maps of {listed}{hint}")
        if math.prod(shape) > max_values:
            raise ValueError(
                f"layer {index} ({layer.kind}) gives a map of {'x'.join(map(str, shape))}, which "
                f"is over the limit of {_MAX_VALUES_PER_PIXEL} values per pixel of the input"
            )
        known[index] = shape
    return known


def _output_shape(layer: Layer, inputs: Sequence[Shape]) -> Shape | None:
    channels, *sides = inputs[0]
    match layer:
        case Convolution() if channels % layer.groups or layer.filters % layer.groups:
            return None
        case Convolution():
            spans = (side + 2 * layer.padding - layer.size for side in sides)
            return Shape(layer.filters, *(span // layer.stride + 1 for span in spans))
        case Shortcut() if inputs[0] != inputs[1]:
            return None
        case Route():
            alike = len({one[1:] for one in inputs}) == 1
            return Shape(sum(one.channels for one in inputs), *sides) if alike else None
        case Upsample():
            return Shape(channels, *(side * layer.stride for side in sides))
        case MaxPool():
            return Shape(channels, *((side - 1) // layer.stride + 1 for side in sides))
    return inputs[0]


class DarknetSpec(Spec):
    family: Literal["yolov3"]
    preprocessing: FixedCanvas
    layers: Annotated[
        tuple[Annotated[Layer, Field(discriminator="kind")], ...], Field(max_length=_MAX_LAYERS)
    ]

    @property
    def has_grouped_convs(self) -> bool:
        return any(isinstance(one, Convolution) and one.groups > 1 for one in self.layers)

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        known, classes = shapes(self.layers, self.preprocessing), len(self.labels)
        heads = {index: one for index, one in enumerate(self.layers) if isinstance(one, Yolo)}
        if not 1 <= len(heads) <= 8:
            raise ValueError(f"there must be from 1 to 8 yolo layers, not {len(heads)}")
        for index, head in heads.items():
            if known[index].channels != (needed := len(head.anchors) * (_BOX_FIELDS + classes)):
                raise ValueError(
                    f"layer {index} (yolo) gets {known[index].channels} channels, but "
                    f"{len(head.anchors)} anchors and {classes} labels need {needed}"
                )
        return self
