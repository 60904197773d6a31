"""The settings that tuning may change, the values that it tries, and the model that each gives."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, TypeVar

import torch

from roiserve.models.backbones.registry import TRUNKS, output_maps
from roiserve.models.families import FAMILIES
from roiserve.optimize.calibration import Calibration
from roiserve.spec import NEWEST_FORMAT_VERSION, ImportedSpec, RcnnSpec, RetinaNetSpec, TrainedSpec
from roiserve.spec.imported import PYRAMID_STEP
from roiserve.spec.rcnn import PoolerSpec
from roiserve.store.folder import Model

TunableSpec = TrainedSpec | RcnnSpec | RetinaNetSpec
_Value = TypeVar("_Value")
_SCALES = (7 / 8, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4)
_PROPOSAL_COUNTS = (500, 300, 200, 150, 100, 70, 50, 30, 20)
_MAX_LEVELS_TO_SKIP = 2
_PYRAMID_LAYER = re.compile(r"(backbone\.neck\.(?:lateral|output)\.)(\d+)(.*)")


class Precision(NamedTuple):
    name: str = "fp32"
    float_layers: frozenset[str] = frozenset()
    """The convolutions that int8 leaves in float32, by their names in the original model."""

    def __str__(self) -> str:
        count = len(self.float_layers)
        return f"{self.name}, but for {count} layer{'s' * (count > 1)}" if count else self.name


class Sides(NamedTuple):
    """The limits on an image's sides when the model sees it."""

    short: int
    long: int


class Levels(NamedTuple):
    """The finest levels of the original pyramid that are still used, where 0 is its first."""

    pooling: int = 0
    """The levels below this one are not even computed."""
    proposing: int = 0
    """Never less than `pooling`, since that would save nothing."""


class Candidate(NamedTuple):
    """One way to run the model."""

    precision: Precision
    sides: Sides
    levels: Levels
    proposals: int
    """Zero for a model that has no second stage."""


def exact_candidate(spec: TunableSpec) -> Candidate:
    """The model as it is."""
    sides = Sides(spec.preprocessing.short_side, spec.preprocessing.long_side)
    proposals = 0 if isinstance(spec, RetinaNetSpec) else spec.proposals.post_nms_top_n
    return Candidate(Precision(), sides, Levels(), proposals)


def sides_to_try(spec: TunableSpec) -> list[Sides]:
    """The model's own, and then smaller ones. They are whole steps, so that little is padding."""
    own = exact_candidate(spec).sides
    if isinstance(spec, ImportedSpec) and not spec.preprocessing.resizes:
        return [own]
    scaled = {
        Sides(*(PYRAMID_STEP * round(scale * side / PYRAMID_STEP) for side in own))
        for scale in _SCALES
    }
    smaller = [sides for sides in scaled if min(sides) > 0 and sides < own]
    return [own, *sorted(smaller, reverse=True)]


def proposal_counts_to_try(spec: TunableSpec) -> list[int]:
    own = exact_candidate(spec).proposals
    return [own, *(count for count in _PROPOSAL_COUNTS if count < own)]


def levels_to_try(spec: TunableSpec) -> list[Levels]:
    if not isinstance(spec, ImportedSpec):
        return [Levels()]
    skips = range(min(_MAX_LEVELS_TO_SKIP + 1, len(output_maps(spec.backbone))))
    pairs = [Levels(*pair) for pair in combinations_with_replacement(skips, 2)]
    pairs = [levels for levels in pairs if levels.pooling <= _removable_levels(spec)]
    if isinstance(spec, RetinaNetSpec):  # whose one head reads every level that there is
        return [levels for levels in pairs if levels.pooling == levels.proposing]
    return pairs


def _removable_levels(spec: RcnnSpec | RetinaNetSpec) -> int:
    """How many of the finest levels could go, with no effect on the others."""
    has_layers_by_level = isinstance(spec, RcnnSpec) and spec.roi_head.deformable_pooling
    if spec.backbone.neck != "fpn" or has_layers_by_level:
        return 0
    merged_levels = len(TRUNKS[spec.backbone.trunk].maps(spec.backbone)) - spec.backbone.first_map
    pooled_up_to = [head.pooled_levels.stop for _, head in spec if isinstance(head, PoolerSpec)]
    return min([merged_levels, *pooled_up_to]) - 1


def candidate_spec(spec: TunableSpec, candidate: Candidate) -> TunableSpec:
    """The `model.json` of a candidate."""
    fields: dict[str, Any] = spec.model_dump() | {"format_version": NEWEST_FORMAT_VERSION}
    fields["preprocessing"].update(short_side=candidate.sides.short, long_side=candidate.sides.long)
    proposals, removed = fields["proposals"], candidate.levels.pooling
    if candidate.proposals:
        proposals["post_nms_top_n"] = candidate.proposals
    if isinstance(spec, ImportedSpec):
        fields["backbone"]["first_map"] += removed
        for name in ("anchor_sizes", "anchor_ratios"):
            proposals[name] = proposals[name][removed:]
    if isinstance(spec, RcnnSpec):
        first_proposing = max(spec.proposals.first_level, candidate.levels.proposing)
        proposals["first_level"] = first_proposing - removed
    for name, head in spec:
        if isinstance(head, PoolerSpec):
            first = max(head.first_level, removed)
            fields[name].update(first_level=first - removed, levels=head.pooled_levels.stop - first)
    return type(spec).model_validate(fields)


def candidate_model(model: Model, candidate: Candidate, ranges: Calibration) -> Model:
    """A plain model with weights of its own. `ranges` are the original's, for int8."""
    assert isinstance(model.spec, TunableSpec)
    spec, removed = candidate_spec(model.spec, candidate), candidate.levels.pooling
    with torch.random.fork_rng(devices=[]):  # building draws weights, which are then replaced
        detector = FAMILIES[spec.family].build(spec)
    weights = _without_finest_levels(model.detector.state_dict(), removed)
    detector.load_state_dict({name: value.clone() for name, value in weights.items()}, assign=True)
    float_layers = candidate.precision.float_layers
    quantised = {name: value for name, value in ranges.items() if name not in float_layers}
    calibration = _without_finest_levels(quantised, removed)
    return replace(model, spec=spec, detector=detector, calibration=calibration, precisions=())


def _without_finest_levels(by_name: Mapping[str, _Value], removed: int) -> dict[str, _Value]:
    """Leaves out the entries of a pyramid's first layers, and numbers its others from 0 again."""
    kept = {}
    for name, value in by_name.items():
        match = _PYRAMID_LAYER.fullmatch(name)
        if not match:
            kept[name] = value
        elif (index := int(match[2]) - removed) >= 0:
            kept[f"{match[1]}{index}{match[3]}"] = value
    return kept
