"""The PyTorch engine."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from roiserve.engines.engine import BatchResult, default_batch_size, warm_up_batches
from roiserve.engines.hardware import choose_device, choose_dtype
from roiserve.engines.self_check import check_kernels
from roiserve.engines.stage_clock import StageClock
from roiserve.images.decoding import DecodedImage
from roiserve.models.batch import Batching
from roiserve.models.detector import Detections, Model
from roiserve.models.layers import freeze

_log = logging.getLogger(__name__)


class TorchEngine:
    def __init__(self, model: Model, device: str = "auto", precision: str = "auto") -> None:
        """Takes over the model's detector, and freezes it."""
        self.name = model.name
        self.spec = model.spec
        self._device = choose_device(device)
        self._dtype = choose_dtype(precision, self._device)
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu:
            check_kernels(self._device)
        self.default_batch_size = default_batch_size(self._on_gpu)

        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self._detector = model.detector
        freeze(self._detector, self._device, self._dtype)
        self._batching = Batching(self.spec.preprocessing).to(self._device)
        self._clock = StageClock(self._detector, self._device)
        _log.info("%s runs on %s in %s", self.name, self._device, self._dtype)

    def warm_up(self, max_batch_size: int) -> None:
        for images in warm_up_batches(self.spec, max_batch_size, self._on_gpu):
            self.run(images)

    @torch.inference_mode()
    def run(self, images: Sequence[DecodedImage]) -> BatchResult:
        with torch.cuda.device(self._device) if self._on_gpu else nullcontext():
            on_host = self._enqueue(images)
            if self._on_gpu:
                torch.cuda.current_stream().synchronize()  # the only wait
        return BatchResult(on_host.found(images, self.spec.labels), self._clock.seconds())

    def _enqueue(self, images: Sequence[DecodedImage]) -> Detections:
        """Queues all the work from the upload to the download."""
        self._clock.start()
        batch = self._batching(images, self._dtype)
        self._clock.mark("resize")
        return Detections(*(part.to("cpu", non_blocking=True) for part in self._detector(batch)))
