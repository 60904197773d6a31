"""What `model.json` holds. docs/models.md describes each field."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    StringConstraints,
    model_validator,
)

from roiserve.images.sizing import Sizing

FORMAT_VERSION = 1

_Fraction = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(gt=0, le=20_000)]
_Side = Annotated[int, Field(gt=0, le=8192)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Preprocessing(_Section):
    short_side: _Side
    long_side: _Side
    canvas_step: Annotated[_Side, Field(multiple_of=32)]
    reduced_decoding: bool
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    @property
    def sizing(self) -> Sizing:
        return Sizing(self.short_side, self.long_side, self.canvas_step, self.reduced_decoding)


class BackboneSource(_Section):
    """A safetensors file on the Hugging Face hub that holds a ResNet-50 under `prefix`."""

    repository: str
    revision: str
    file: str
    prefix: str
    sha256: str


class Proposals(_Section):
    anchor_sizes: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
    anchor_ratios: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
    pre_nms_top_n: _Count
    post_nms_top_n: _Count
    iou_threshold: _Fraction


class Thresholds(_Section):
    min_score: Annotated[_Fraction, Field(gt=0)]
    iou_threshold: _Fraction
    max_boxes: _Count


class ModelSpec(_Section):
    format_version: Literal[1]
    family: Literal["rfcn"]
    labels: Annotated[
        tuple[Annotated[str, StringConstraints(min_length=1)], ...], Field(min_length=1)
    ]
    preprocessing: Preprocessing
    backbone: BackboneSource
    proposals: Proposals
    thresholds: Thresholds

    @model_validator(mode="after")
    def _labels_differ(self) -> Self:
        if repeated := sorted({name for name in self.labels if self.labels.count(name) > 1}):
            raise ValueError(f"labels repeats {', '.join(repeated)}")
        return self
