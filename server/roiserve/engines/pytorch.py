"""The PyTorch engine."""

import logging
from collections.abc import Sequence

import torch

from roiserve.engines.cuda_graphs import Recordings
from roiserve.engines.engine import BatchResult, Engine, Finish
from roiserve.engines.faults import sorted_faults
from roiserve.engines.hardware import choose_device, choose_dtype
from roiserve.engines.stages import StageClock, run_in_stages
from roiserve.errors import DeviceMemoryError
from roiserve.images.decoding import DecodedImage
from roiserve.models.batch import Batching
from roiserve.models.detector import Detections, Model
from roiserve.models.layers import freeze

_log = logging.getLogger(__name__)


def torch_engine(model: Model, device: str = "auto", precision: str = "auto") -> Engine:
    """Takes over the model's detector, and freezes it."""
    kind = _CudaEngine if choose_device(device).type == "cuda" else _TorchEngine
    return kind(model, device, precision)


class _TorchEngine(Engine):
    def __init__(self, model: Model, device: str, precision: str) -> None:
        super().__init__(model.name, model.spec, device)
        self.digest, self._detector = model.digest, model.detector
        self._dtype = choose_dtype(precision, self.device)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        with sorted_faults(self.device):
            freeze(self._detector, self.device, self._dtype)
            self._batching = Batching(self.spec.preprocessing).to(self.device)
        _log.info("%s runs on %s in %s", self.name, self.device, self._dtype)

    def _start(self, images: Sequence[DecodedImage]) -> Finish:
        clock = StageClock(on_gpu=False)
        batch = self._batching(images, self._dtype)
        clock.mark("resize")
        detections = run_in_stages(self._detector, batch, clock.mark)
        return lambda: BatchResult(detections.found(images, self.spec.labels), clock.seconds())


class _CudaEngine(_TorchEngine):
    """Queues a batch's work from upload to download without waiting for any of it."""

    def __init__(self, model: Model, device: str, precision: str) -> None:
        super().__init__(model, device, precision)
        self._uploads, self._compute = (torch.cuda.Stream(self.device) for _ in range(2))
        for stream in (self._uploads, self._compute):  # the weights went up on another
            stream.wait_stream(torch.cuda.current_stream(self.device))
        self._recordings = Recordings(self._detector, len(self.spec.labels))
        self._has_spare_memory = True

    def _sizes_to_prepare(self, max_batch_size: int) -> Sequence[int]:
        """Powers of two and the sizes halfway between. A batch is padded to the next."""
        steps = {size << power for size in (2, 3) for power in range(max_batch_size.bit_length())}
        return sorted({min(size, max_batch_size) for size in (1, *steps)}, reverse=True)

    def prepare(self, images: Sequence[DecodedImage]) -> None:
        try:
            with sorted_faults(self.device), torch.inference_mode(), self._compute:
                batch = self._batching(images, self._dtype)
                self._detector(batch)
                if self._has_spare_memory:
                    self._recordings.add(batch)
                self._compute.synchronize()
        except DeviceMemoryError:
            if not self._give_up_recordings():
                raise

    def start(self, images: Sequence[DecodedImage]) -> Finish:
        try:
            return super().start(images)
        except DeviceMemoryError:
            if not self._give_up_recordings():
                raise
        return super().start(images)

    def _give_up_recordings(self) -> bool:
        """They hold the largest batch's memory for good, which no other shape can then use."""
        if not self._has_spare_memory:
            return False
        _log.warning("%s is short of memory, so %s runs without graphs", self.device, self.name)
        self._has_spare_memory = False
        self._recordings = Recordings(self._detector, len(self.spec.labels))
        return True

    def _start(self, images: Sequence[DecodedImage]) -> Finish:
        with self._uploads:  # while the batch before this one is computed
            clock = StageClock(on_gpu=True)
            batch = self._batching(images, self._dtype)
            clock.mark("resize")
        self._compute.wait_stream(self._uploads)
        for tensor in batch:
            if tensor is not None:
                tensor.record_stream(self._compute)
        with self._compute:
            clock.mark("")
            if recording := self._recordings.find(batch):
                detections = recording.replay(batch, clock.mark)
            else:
                detections = run_in_stages(self._detector, batch, clock.mark)
            on_host = Detections(*(part.to("cpu", non_blocking=True) for part in detections))
            done = torch.cuda.Event(blocking=True)
            done.record()

        def finish() -> BatchResult:
            done.synchronize()
            return BatchResult(on_host.found(images, self.spec.labels), clock.seconds())

        return finish
