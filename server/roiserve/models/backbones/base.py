"""A backbone, and what each kind of trunk and neck declares about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from roiserve.spec import BackboneSpec

Shapes = Mapping[str, tuple[int, ...]]
"""The shapes of one part's tensors in a checkpoint, by their names within that part."""


class ShapeSpec(NamedTuple):
    """The form of one map: it is [N, channels, canvas height / stride, canvas width / stride]."""

    stride: int
    channels: int


class Backbone(nn.Module):
    """A trunk, such as a ResNet, and the neck that merges its maps."""

    def __init__(self, trunk: nn.Module, neck: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk
        self.neck = neck

    def forward(self, pixels: Tensor) -> Any:
        """Turns pixels [N, 3, H, W] into one feature map, or a pyramid of them."""
        return self.neck(self.trunk(pixels))


@dataclass(frozen=True, kw_only=True)
class TrunkEntry:
    """A row of `TRUNKS`: all that the importer, the heads and the engines know of a trunk."""

    build: Callable[[BackboneSpec], nn.Module]
    """Makes a module that maps pixels [N, 3, H, W] to a list of maps. It has no batch
    normalisation, since the importer folds each `<layer>.norm` into the convolution `<layer>`."""
    maps: Callable[[BackboneSpec], tuple[ShapeSpec, ...]]
    """What that module returns, finest first."""
    stem: str
    """The name of the convolution that reads the pixels."""
    recognise: Callable[[Shapes], bool]
    """Whether a checkpoint's trunk is this one."""
    activations_per_pixel: int
    """The memory that a whole detector on it takes, in values for each pixel of the canvas."""
    prefers_winograd: bool = False
    """Whether such a detector gains from Winograd's convolution, which only PyTorch has."""
    key_mapping: Mapping[str, str] = field(default_factory=dict)
    """Regular expressions and their replacements, for keys that the sources spell otherwise."""
    infer_fields: Callable[[Shapes], dict[str, Any]] = lambda _: {}
    """The further fields of its `BackboneSpec` that the shapes reveal."""


@dataclass(frozen=True, kw_only=True)
class NeckEntry:
    """A row of `NECKS`. Both `build` and `maps` take the trunk's maps."""

    build: Callable[[Sequence[ShapeSpec], BackboneSpec], nn.Module]
    maps: Callable[[Sequence[ShapeSpec], BackboneSpec], tuple[ShapeSpec, ...]]
    """What it returns, finest first. The heads need all of them to be equally wide."""
    recognise: Callable[[Shapes], bool]
    """Whether a checkpoint's neck is this one."""
