"""What every family's `model.json` has."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
)

from roiserve.core.images import DecodeOptions
from roiserve.core.masks import MaskPasteConfig
from roiserve.images.tiles import MAX_TILE, MIN_TILE
from roiserve.spec.coco import COCO_IDS, are_coco_names
from roiserve_common.bands import parse_bands, parse_range

BASE_FORMAT_VERSION = 1
TILES_AND_MASKS_FORMAT_VERSION = 2
NEWEST_FORMAT_VERSION = 3
"""Each version only adds fields. Those of version 3 are for imported and for tuned models."""
_VERSION_2_FIELDS = ("tile", "mask_head")
_FIELDS_WRITTEN_IF_SET = ("bands", "range", "tuning")

MAX_LABELS = 50_000
_MAX_VALIDATION_ERRORS = 8

Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(gt=0, le=20_000)]
Side = Annotated[int, Field(gt=0, le=8192)]
NormGroups = Annotated[int, Field(ge=0, le=8192)]
"""The groups of a part's GroupNorm layers. Zero means that it has none."""


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Thresholds(FrozenModel):
    min_score: Annotated[Fraction, Field(gt=0)]
    iou_threshold: Fraction
    max_boxes: Count


class TuningSpec(FrozenModel):
    """What `roiserve tune` was allowed to lose, and what it measured, in points of AP."""

    max_loss: float
    loss: float
    allows_fp16: bool = True
    """False if fp16 lost too much, so that a GPU serves it in float32."""


class Spec(FrozenModel):
    native_size: ClassVar[bool] = False
    """Whether each image runs at its own size: unpadded, alone, in float32 and in no CUDA graph."""

    format_version: Literal[1, 2, 3]
    family: str
    labels: Annotated[
        tuple[Annotated[str, StringConstraints(min_length=1)], ...],
        Field(min_length=1, max_length=MAX_LABELS),
    ]
    """Names may repeat, as Open Images' do. A class is known by its place here."""
    thresholds: Thresholds
    tile: Literal[0] | Annotated[int, Field(ge=MIN_TILE, le=MAX_TILE)] = 0
    """The default for a request's `tile`."""
    bands: Annotated[tuple[int, ...], AfterValidator(lambda x: x and parse_bands(x))] = ()
    range: Annotated[tuple[float, float], AfterValidator(parse_range)] | None = None
    """The defaults for a request's `bands` and `range`: what the model was trained on."""
    tuning: TuningSpec | None = None

    def to_json(self) -> str:
        """The text of `model.json`. It leaves out unused fields that its version once lacked."""
        optional = _FIELDS_WRITTEN_IF_SET + (_VERSION_2_FIELDS if self.format_version == 1 else ())
        unused = {name for name in optional if not getattr(self, name, None)}
        return self.model_dump_json(indent=2, exclude=unused)

    @property
    def decode_options(self) -> DecodeOptions:
        """How its images are read, unless a request says otherwise."""
        return DecodeOptions(bands=self.bands, range=self.range)

    @property
    def mask_rule(self) -> MaskPasteConfig | None:
        """How its masks are laid over an image, if it has any."""
        return None

    @property
    def coco_ids(self) -> Sequence[int]:
        """Each label's category id in COCO results."""
        return COCO_IDS if are_coco_names(self.labels) else range(1, len(self.labels) + 1)


def require_divisible_by_groups(groups: int, *widths: int) -> None:
    if groups and any(width % groups for width in widths):
        raise ValueError(f"its channels cannot be normalised in {groups} equal groups")


def describe_validation_error(error: ValidationError) -> str:
    faults = (
        (".".join(map(str, one["loc"])), one["msg"].removeprefix("Value error, "))
        for one in error.errors()[:_MAX_VALIDATION_ERRORS]
    )
    return "; ".join(f"{field}: {cause}" if field else cause for field, cause in faults)
