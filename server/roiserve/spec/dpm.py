"""The `model.json` of a deformable part model."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from roiserve.images.size_policy import NativeSizePolicy
from roiserve.spec.common import FrozenModel, Side, Spec

_Cells = Annotated[int, Field(gt=0, le=64)]


class NativeSize(FrozenModel):
    mean: ClassVar = (0.0, 0.0, 0.0)
    std: ClassVar = (1.0, 1.0, 1.0)
    letterbox_value: ClassVar[float | None] = None

    short_side: Side
    long_side: Side

    @property
    def sizing(self) -> NativeSizePolicy:
        return NativeSizePolicy(self.short_side, self.long_side, 1, True, "detectron2")


class Component(FrozenModel):
    """One view of the object. Pairs are rows and columns."""

    window: tuple[_Cells, _Cells]
    anchors: Annotated[
        tuple[tuple[NonNegativeInt, NonNegativeInt], ...], Field(min_length=1, max_length=64)
    ]
    """Where each part rests in the window, in cells of half the size."""


class DpmSpec(Spec):
    native_size: ClassVar[bool] = True

    family: Literal["dpm"]
    preprocessing: NativeSize
    origin: Literal["opencv", "voc-release5"]
    cell_size: Annotated[_Cells, Field(multiple_of=2)]
    levels_an_octave: Annotated[int, Field(gt=0, le=32)]
    extra_octave: bool
    part_size: tuple[_Cells, _Cells]
    components: Annotated[tuple[Component, ...], Field(min_length=1, max_length=256)]
    box_regression: bool

    @property
    def largest_window(self) -> tuple[int, int]:
        rows, columns = zip(*(one.window for one in self.components), strict=True)
        return max(rows), max(columns)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if len(self.labels) != 1:
            raise ValueError(f"a DPM has one label, not {len(self.labels)}")
        if self.extra_octave and self.cell_size % 4:
            raise ValueError("with extra_octave, cell_size must be a multiple of 4")
        if len({len(one.anchors) for one in self.components}) > 1:
            raise ValueError("every component needs the same number of parts")
        for one in self.components:
            for axis in (0, 1):
                if (
                    max(at[axis] for at in one.anchors) + self.part_size[axis]
                    > 2 * one.window[axis]
                ):
                    raise ValueError("a part rests outside its component's window")
        return self
