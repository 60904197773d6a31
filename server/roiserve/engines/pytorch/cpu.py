"""The PyTorch engine on a CPU."""

from collections.abc import Sequence

import torch

from roiserve.core.images import DecodedImage
from roiserve.engines.device_errors import translate_device_errors
from roiserve.engines.engine import DTYPES, BatchResult, Engine, WaitFn
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.stage_timer import StageTimer, stage_hooks
from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize import optimize_for_cpu
from roiserve.optimize.calibration import calibration_digest
from roiserve.store.folder import Model

_PIXELS_PER_THREAD = 150_000


class CpuEngine(Engine):
    """Runs a batch a few images at a time, since more would push each other out of the cache."""

    def __init__(self, model: Model, plan: Plan) -> None:
        """Takes over the model's detector."""
        super().__init__(model.name, model.spec, torch.device("cpu"), plan)
        self.digest, self._detector = model.digest, model.detector
        self.extra_outputs = model.detector.extra_outputs
        dtype = DTYPES[plan.precision]
        int8 = model.calibration if plan.precision == "int8" else None
        self._ranges_digest = calibration_digest(int8) if int8 else None
        with translate_device_errors(self.device):
            optimize_for_cpu(self._detector, dtype, int8)
        self._collator = Collator(self.spec.preprocessing, self.device, dtype)
        largest_area = self.sizing.short_side * self.sizing.long_side
        self._chunk_size = max(1, _PIXELS_PER_THREAD * torch.get_num_threads() // largest_area)

    @property
    def precision_tags(self) -> tuple[str, ...]:
        ranges = (self._ranges_digest,) if self._ranges_digest else ()
        return (*super().precision_tags, *ranges)

    def _batch_sizes_to_prepare(self) -> Sequence[int]:
        return range(min(self._chunk_size, self.plan.batch_size), 0, -1)

    def _start(self, images: Sequence[DecodedImage]) -> WaitFn:
        timer, instances = StageTimer(on_gpu=False), []
        for first in range(0, len(images), self._chunk_size):
            chunk = images[first : first + self._chunk_size]
            batch = self._collator(chunk, limit_rows=bool(self.extra_outputs))
            timer.mark("resize")
            with stage_hooks(self._detector, timer.mark):
                detections = self._detector.forward(batch)
            instances += detections.instances(chunk, self.spec.labels)
        return lambda: BatchResult(instances, timer.seconds())
