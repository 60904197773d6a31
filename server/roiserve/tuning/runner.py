"""Runs candidates on samples: many at once on shared maps, or one alone in its engine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch

from roiserve.comparison.predictions import Predictions
from roiserve.core.images import Crop, DecodedImage, RowLimit, Size
from roiserve.core.instances import Instances
from roiserve.engines.engine import DTYPES, Engine
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.models.detector import Detections, Detector, ImageBatch
from roiserve.models.preprocessing.collate import Collator
from roiserve.models.retinanet import RetinaNet
from roiserve.models.two_stage.detector import TwoStageDetector
from roiserve.optimize import optimize_for_cpu, optimize_for_cuda
from roiserve.optimize.calibration import Calibration
from roiserve.optimize.int8_pyramid import fpn_activation_range
from roiserve.store.folder import Model
from roiserve.tuning.candidates import (
    Candidate,
    TunableSpec,
    candidate_model,
    candidate_spec,
)
from roiserve.tuning.samples import Sample

SCORED_EXTRAS = RowLimit(min_score=0.3)
"""The objects whose masks and keypoints are compared. More would take most of the time."""


class _Group(NamedTuple):
    """Candidates that differ only in their proposals, the most first, and that one's detector."""

    candidates: list[Candidate]
    detector: Detector
    has_byte_maps: bool


class Runner:
    """Makes a model's candidates, and runs them on one device."""

    def __init__(self, model: Model, device: torch.device, ranges: Calibration) -> None:
        """`ranges` are for int8, and may be empty."""
        assert isinstance(model.spec, TunableSpec)
        self.model, self.device, self.ranges = model, device, ranges
        self.spec: TunableSpec = model.spec

    def plain_model(self, candidate: Candidate) -> Model:
        return candidate_model(self.model, candidate, self.ranges)

    def engine(self, candidate: Candidate, gpu_batch_size: int = 1) -> Engine:
        """A GPU's engine has graphs only for batches, which is when it is timed."""
        model, plan = self.plain_model(candidate), Plan(precision=candidate.precision.name)
        if self.device.type != "cuda":
            return CpuEngine(model, plan)
        plan = replace(plan, batch_size=gpu_batch_size, graphs=gpu_batch_size > 1, fusion=True)
        return CudaEngine(model, self.device, plan)

    def predict(self, engine: Engine, sample: Sample, view: Crop | None = None) -> Predictions:
        """The answer for a sample, or for a view of it, in the frame of the sample."""
        image = sample.decode_part(view, engine.sizing) if view else sample.decode(engine.sizing)
        (found,) = engine.run([replace(image, row_limit=SCORED_EXTRAS)]).instances
        return self._predictions(found.shifted(view.x1, view.y1) if view else found, sample.size)

    def _predictions(self, found: Instances, size: Size) -> Predictions:
        """An answer in which only the objects within `SCORED_EXTRAS` have masks and keypoints."""
        count = int((found.scores >= SCORED_EXTRAS.min_score).sum())
        return Predictions.with_extras_for_best(count, found, size, self.spec)

    def sweep(
        self, candidates: Sequence[Candidate], samples: Sequence[Sample]
    ) -> Iterator[dict[Candidate, Predictions]]:
        """Each sample's answers from candidates that share their precision and their sides.

        The backbone runs once for a sample, and the box head once for each choice of levels.
        """
        in_order = sorted(candidates, key=lambda x: (x.levels, -x.proposals))
        groups = [self._group(list(same)) for _, same in groupby(in_order, lambda x: x.levels)]
        settings = candidate_spec(self.spec, in_order[0]).preprocessing
        collator = Collator(settings, self.device, DTYPES[in_order[0].precision.name])
        for sample in samples:
            image = replace(sample.decode(settings.sizing), row_limit=SCORED_EXTRAS)
            with torch.inference_mode():
                batch = collator([image], limit_rows=True)
                found = dict(_detect_with_all(groups, batch))
            yield {candidate: self._on_host(x, image) for candidate, x in found.items()}

    def _group(self, candidates: list[Candidate]) -> _Group:
        model, precision = self.plain_model(candidates[0]), candidates[0].precision.name
        detector, dtype = model.detector, DTYPES[precision]
        int8 = model.calibration if precision == "int8" else None
        has_byte_maps = int8 is not None and fpn_activation_range(detector, int8) is not None
        if self.device.type == "cuda":
            optimize_for_cuda(detector, self.device, dtype, voting=False, fusion=False)
        else:
            optimize_for_cpu(detector, dtype, int8)
        return _Group(candidates, detector, has_byte_maps)

    def _on_host(self, found: Detections, image: DecodedImage) -> Predictions:
        on_host = Detections.unpacked(found.packed().cpu(), self.model.detector.extra_outputs)
        return self._predictions(on_host.instances([image], self.spec.labels)[0], image.original)


def _detect_with_all(
    groups: Sequence[_Group], batch: ImageBatch
) -> Iterator[tuple[Candidate, Detections]]:
    """The groups that have the most levels must come first."""
    computed: dict[bool, tuple[int, Any]] = {}
    for candidates, detector, has_byte_maps in groups:
        first_level = candidates[0].levels.pooling
        if has_byte_maps not in computed:
            computed[has_byte_maps] = first_level, detector.get_submodule("backbone")(batch.pixels)
        first_computed, features = computed[has_byte_maps]
        if first_level > first_computed:
            features = features[first_level - first_computed :]

        if isinstance(detector, RetinaNet):
            yield candidates[0], detector.detect(features, batch)
            continue
        assert isinstance(detector, TwoStageDetector)
        regions = detector.score_regions(features, batch.sizes, batch.pixels.shape[2:])
        for candidate in candidates:
            kept = detector.select_objects(features, regions.first(candidate.proposals), batch)
            yield candidate, detector.add_extras(features, kept, batch)
