"""The PyTorch engine."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from roiserve.engines.engine import BatchResult
from roiserve.engines.hardware import choose_device, choose_dtype
from roiserve.engines.self_check import check_kernels
from roiserve.engines.stage_clock import StageClock
from roiserve.images.decoding import DecodedImage
from roiserve.images.sizing import Size
from roiserve.models.batch import Batching
from roiserve.models.detector import Detections, Found, Model
from roiserve.models.layers import freeze

_log = logging.getLogger(__name__)

# Photos and video frames, on their side and upright.
_COMMON_SHAPES = (Size(3, 4), Size(2, 3), Size(9, 16), Size(4, 3), Size(3, 2), Size(16, 9))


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
        # A CPU is busy with one image already, so a large batch would only add to the wait.
        self.default_batch_size = 16 if self._on_gpu else 4

        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self._detector = model.detector
        freeze(self._detector, self._device, self._dtype)
        preprocessing = self.spec.preprocessing
        self._batching = Batching(preprocessing.mean, preprocessing.std).to(self._device)
        self._clock = StageClock(self._detector, self._device)
        _log.info("%s runs on %s in %s", self.name, self._device, self._dtype)

    def warm_up(self, max_batch_size: int) -> None:
        sizing = self.spec.preprocessing.sizing
        sizes = {sizing.canvas(size): size for size in map(sizing.resized, _COMMON_SHAPES)}
        # cuDNN plans anew for each batch size. On a CPU that is cheap, and a run is not.
        for count in range(max_batch_size if self._on_gpu else 1, 0, -1):
            for canvas, size in sizes.items():
                self.run([DecodedImage(np.zeros((*size, 3), np.uint8), size, size, canvas)] * count)

    @torch.inference_mode()
    def run(self, images: Sequence[DecodedImage]) -> BatchResult:
        with torch.cuda.device(self._device) if self._on_gpu else nullcontext():
            on_host = self._enqueue(images)
            if self._on_gpu:
                torch.cuda.current_stream().synchronize()  # the only wait
        rows = zip(images, *on_host, strict=True)
        return BatchResult([self._found(*row) for row in rows], self._clock.seconds())

    def _enqueue(self, images: Sequence[DecodedImage]) -> Detections:
        """Queues all the work from the upload to the download."""
        self._clock.start()
        batch = self._batching(images, self._dtype)
        self._clock.mark("resize")
        return Detections(*(part.to("cpu", non_blocking=True) for part in self._detector(batch)))

    def _found(
        self, image: DecodedImage, boxes: Tensor, scores: Tensor, labels: Tensor, count: Tensor
    ) -> list[Found]:
        original, resized = (np.tile(size[::-1], 2) for size in (image.original, image.resized))
        corners = boxes[:count].numpy() / resized * original  # in this order, an edge stays exact
        names = (self.spec.labels[label] for label in labels[:count].tolist())
        return list(map(Found, names, scores[:count].tolist(), corners.tolist()))
