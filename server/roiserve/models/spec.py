"""What `model.json` holds. docs/models.md describes each field."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    StringConstraints,
    ValidationError,
    model_validator,
)

from roiserve.images.sizing import Resizing, Sizing

FORMAT_VERSION = 1

TrainedFamily = Literal["rfcn", "deformable-rfcn", "faster-rcnn"]
Origin = Literal["torchvision", "detectron2", "mmdetection"]
TrunkName = Literal["resnet18", "resnet34", "resnet50", "resnet101", "mobilenet_v3_large"]

_Fraction = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(gt=0, le=20_000)]
_Side = Annotated[int, Field(gt=0, le=8192)]
_Numbers = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Preprocessing(_Section):
    short_side: _Side
    long_side: _Side
    canvas_step: Annotated[_Side, Field(multiple_of=32)]
    reduced_decoding: bool
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    resizing: Resizing = "roiserve"

    @property
    def sizing(self) -> Sizing:
        sides = (self.short_side, self.long_side, self.canvas_step)
        return Sizing(*sides, self.reduced_decoding, self.resizing)


class Thresholds(_Section):
    min_score: Annotated[_Fraction, Field(gt=0)]
    iou_threshold: _Fraction
    max_boxes: _Count


class _Spec(_Section):
    format_version: Literal[1]
    family: str
    labels: Annotated[
        tuple[Annotated[str, StringConstraints(min_length=1)], ...], Field(min_length=1)
    ]
    preprocessing: Preprocessing
    thresholds: Thresholds

    @model_validator(mode="after")
    def _labels_differ(self) -> Self:
        if repeated := sorted({name for name in self.labels if self.labels.count(name) > 1}):
            raise ValueError(f"labels repeats {', '.join(repeated)}")
        return self


class BackboneSource(_Section):
    """A safetensors file on the Hugging Face hub that holds a ResNet-50 under `prefix`."""

    repository: str
    revision: str
    file: str
    prefix: str
    sha256: str


class Proposals(_Section):
    anchor_sizes: _Numbers
    anchor_ratios: _Numbers
    pre_nms_top_n: _Count
    post_nms_top_n: _Count
    iou_threshold: _Fraction


class TrainedSpec(_Spec):
    """A model that `roiserve train` makes."""

    family: TrainedFamily
    backbone: BackboneSource | None
    """None if the ResNet-50 was trained too, and so lies in the folder."""
    proposals: Proposals


class PyramidBackbone(_Section):
    trunk: TrunkName
    stride_in_1x1: bool

    @property
    def strides(self) -> tuple[int, ...]:
        """Of the pyramid's levels."""
        return (4, 8, 16, 32, 64) if self.trunk.startswith("resnet") else (32, 32, 64)


class PyramidProposals(_Section):
    convolutions: Annotated[int, Field(ge=1, le=8)]
    anchor_sizes: tuple[_Numbers, ...]
    anchor_ratios: tuple[_Numbers, ...]
    pre_nms_top_n: _Count
    post_nms_top_n: _Count
    iou_threshold: _Fraction
    min_score: _Fraction


class PyramidHead(_Section):
    levels: Annotated[int, Field(ge=1, le=5)]
    canonical_scale: PositiveFloat
    canonical_level: Annotated[int, Field(ge=0, le=30)]
    bins: Annotated[int, Field(gt=0, le=64)]
    sampling_ratio: Annotated[int, Field(le=64)]
    convolutions: Annotated[int, Field(ge=0, le=8)]
    hidden_widths: tuple[_Side, ...]
    delta_weights: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]


class ImportedSpec(_Spec):
    """Another framework's Faster R-CNN with a feature pyramid."""

    family: Literal["faster-rcnn-fpn"]
    origin: Origin
    backbone: PyramidBackbone
    proposals: PyramidProposals
    roi_head: PyramidHead

    @model_validator(mode="after")
    def _levels_agree(self) -> Self:
        strides = self.backbone.strides
        sizes, ratios = self.proposals.anchor_sizes, self.proposals.anchor_ratios
        if not len(sizes) == len(ratios) == len(strides):
            raise ValueError(f"anchor_sizes and anchor_ratios need {len(strides)} levels each")
        if len({len(s) * len(r) for s, r in zip(sizes, ratios, strict=True)}) > 1:
            raise ValueError("every level needs the same number of anchors")
        if len(set(strides[: self.roi_head.levels])) < self.roi_head.levels:
            raise ValueError("roi_head.levels is more than the pyramid has at different strides")
        return self


ModelSpec = TrainedSpec | ImportedSpec


def faults_of(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'top'}: {e['msg']}" for e in error.errors())
