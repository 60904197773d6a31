"""Mixtures of star-shaped deformable part models (Felzenszwalb et al., 2010)."""

from functools import partial

import torch
from torch import Tensor

from roiserve.images.sizing import Size
from roiserve.models.batch import ImageBatch
from roiserve.models.detector import Detections, Detector
from roiserve.models.dpm.boxes import WindowSelection
from roiserve.models.dpm.features import FeaturePyramid
from roiserve.models.dpm.layout import root_levels
from roiserve.models.dpm.scoring import Filters, Placement
from roiserve.models.spec import DpmSpec

# An object has many good windows, so a larger image, with room for more objects, needs more.
_PIXELS_A_CANDIDATE, _FEWEST_CANDIDATES, _MOST_CANDIDATES = 75, 4096, 32768


class PartDetector(Detector):
    """A score is the logistic of the margin. With one label, `wanted` has nothing to leave out."""

    def __init__(self, spec: DpmSpec) -> None:
        super().__init__()
        self.spec = spec
        self.pyramid = FeaturePyramid(spec)
        self.filters = Filters(spec)
        self.placement = Placement(spec)
        self.suppression = WindowSelection(spec)

    def forward(self, batch: ImageBatch) -> Detections:
        images, _, height, width = batch.pixels.shape
        if not root_levels(Size(height, width), self.spec):
            nothing = Detections.empty(images, self.spec.thresholds.max_boxes, batch.sizes.device)
            return Detections(*(part.zero_() for part in nothing))
        each = map(self._detect, batch.pixels, batch.sizes.split(1))
        return Detections(*map(torch.cat, zip(*each, strict=True)))

    def _detect(self, image: Tensor, size: Tensor) -> Detections:
        mosaic, layout = self.pyramid(image)
        responses = self.filters(mosaic)
        by_area = min(image[0].numel() // _PIXELS_A_CANDIDATE, _MOST_CANDIDATES)
        most = max(by_area, _FEWEST_CANDIDATES, self.spec.thresholds.max_boxes)
        windows = self.placement(responses, layout, most)
        part_centres = partial(self.placement.part_centres, responses)
        detections: Detections = self.suppression(windows, part_centres, size)
        return detections
