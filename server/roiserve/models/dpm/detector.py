"""The detector for a deformable part model (Felzenszwalb et al., 2010)."""

from functools import partial

import torch
from torch import Tensor

from roiserve.core.images import Size
from roiserve.models.detector import Detections, Detector, ImageBatch
from roiserve.models.dpm.boxes import DpmPostprocessor
from roiserve.models.dpm.features import HogPyramid
from roiserve.models.dpm.layout import root_levels
from roiserve.models.dpm.scores import Filters, Placement
from roiserve.spec import DpmSpec

# An object has many good windows, so a larger image, which may hold more objects, needs more.
_PIXELS_PER_CANDIDATE, _MIN_CANDIDATES, _MAX_CANDIDATES = 75, 4096, 32768


class DpmDetector(Detector):
    """Slides a mixture of star models over each image's HOG pyramid.

    A score is the logistic of the margin. There is one label, so the class mask is not read.
    """

    def __init__(self, spec: DpmSpec) -> None:
        super().__init__()
        self.spec = spec
        self.pyramid = HogPyramid(spec)
        self.filters = Filters(spec)
        self.placement = Placement(spec)
        self.suppression = DpmPostprocessor(spec)

    def forward(self, batch: ImageBatch) -> Detections:
        images, _, height, width = batch.pixels.shape
        if not root_levels(Size(height, width), self.spec):
            return Detections.zeros(images, self.spec.thresholds.max_boxes, batch.sizes.device)
        by_image = map(self._detect, batch.pixels, batch.sizes.split(1))
        columns = zip(*(detections.by_name().values() for detections in by_image), strict=True)
        boxes, scores, labels, counts = map(torch.cat, columns)
        return Detections(boxes, scores, labels, counts)

    def _detect(self, image: Tensor, size: Tensor) -> Detections:
        mosaic, layout = self.pyramid(image)
        responses = self.filters(mosaic)
        by_area = min(image[0].numel() // _PIXELS_PER_CANDIDATE, _MAX_CANDIDATES)
        max_windows = max(by_area, _MIN_CANDIDATES, self.spec.thresholds.max_boxes)
        windows = self.placement(responses, layout, max_windows)
        part_centres = partial(self.placement.part_centres, responses)
        detections: Detections = self.suppression(windows, part_centres, size)
        return detections
