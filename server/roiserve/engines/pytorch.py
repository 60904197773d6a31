"""The PyTorch engine."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import torch

from roiserve.engines.cuda_graphs import Recordings
from roiserve.engines.engine import BatchResult, Engine, Finish
from roiserve.engines.faults import SortedFaults
from roiserve.engines.hardware import choose_device
from roiserve.engines.precision import DTYPES, choose_precision
from roiserve.engines.stages import StageClock, run_in_stages
from roiserve.errors import DeviceMemoryError
from roiserve.images.decoding import DecodedImage
from roiserve.models.batch import Batching
from roiserve.models.detector import Detections, Model
from roiserve.models.frozen import freeze

_log = logging.getLogger(__name__)
_PIXELS_A_THREAD = 150_000
_STREAMS_A_DEVICE = 32
_STREAM_OWNERS: WeakValueDictionary[int, Engine] = WeakValueDictionary()


@dataclass(frozen=True)
class CudaOptions:
    """Each stays off until a GPU has shown it right under load, and faster."""

    graphs: bool = False
    fusion: bool = False
    jpeg: bool = False


def torch_engine(
    model: Model, device: str = "auto", precision: str = "auto", cuda: CudaOptions | None = None
) -> Engine:
    """Takes over the model's detector, and freezes it."""
    if choose_device(device).type == "cuda":
        return _CudaEngine(model, device, precision, cuda or CudaOptions())
    return _TorchEngine(model, device, precision)


class _TorchEngine(Engine):
    def __init__(self, model: Model, device: str, precision: str, fusion: bool = False) -> None:
        super().__init__(model.name, model.spec, device)
        self.digest, self._detector = model.digest, model.detector
        self.precision = choose_precision(precision, self.device, model)
        self._dtype = DTYPES[self.precision]
        int8 = model.calibration if self.precision == "int8" else None
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        with SortedFaults(self.device):
            freeze(self._detector, self.device, self._dtype, int8=int8, cudnn_fusion=fusion)
            self._batching = Batching(self.spec.preprocessing).to(self.device)
        _log.info("%s runs in PyTorch on %s in %s", self.name, self.device, self.precision)

    def _start(self, images: Sequence[DecodedImage]) -> Finish:
        """A few images at a time, since more would only push each other out of the cache."""
        clock, found = StageClock(on_gpu=False), []
        step = max(1, _PIXELS_A_THREAD * torch.get_num_threads() // images[0].canvas.area)
        for some in (images[first : first + step] for first in range(0, len(images), step)):
            batch = self._batching(some, self._dtype)
            clock.mark("resize")
            found += run_in_stages(self._detector, batch, clock.mark).found(some, self.spec.labels)
        return lambda: BatchResult(found, clock.seconds())


class _CudaEngine(_TorchEngine):
    """Queues a batch's work from upload to download without waiting for any of it."""

    def __init__(self, model: Model, device: str, precision: str, options: CudaOptions) -> None:
        super().__init__(model, device, precision, options.fusion)
        self.sizing = replace(self.sizing, keeps_jpegs=options.jpeg)
        graphs = options.graphs and not self.spec.native_size
        self._compute = self._own_stream()
        self._uploads = self._own_stream() if graphs else self._compute
        self._recordings = Recordings(self._detector, len(self.spec.labels)) if graphs else None

    def _own_stream(self) -> torch.cuda.Stream:
        """PyTorch hands out a few in turn, and freeing a graph frees its stream's workspace."""
        streams = [torch.cuda.Stream(self.device) for _ in range(_STREAMS_A_DEVICE)]
        stream = next((one for one in streams if one.cuda_stream not in _STREAM_OWNERS), streams[0])
        _STREAM_OWNERS[stream.cuda_stream] = self
        stream.wait_stream(torch.cuda.current_stream(self.device))  # the weights went up on that
        return stream

    def _sizes_to_prepare(self, max_batch_size: int) -> Sequence[int]:
        """To record: powers of two, and the sizes halfway between. A batch pads to the next."""
        if not self._recordings:
            return super()._sizes_to_prepare(max_batch_size)
        steps = {size << power for size in (2, 3) for power in range(max_batch_size.bit_length())}
        return sorted({min(size, max_batch_size) for size in (1, *steps)}, reverse=True)

    def prepare(self, images: Sequence[DecodedImage]) -> None:
        torch.cuda.set_device(self.device)
        try:
            with SortedFaults(self.device), torch.inference_mode(), self._compute:
                if self._recordings:
                    self._recordings.add(self._batching(images, self._dtype))
        except DeviceMemoryError:
            self._give_up_recordings()
        self.run(images)

    def start(self, images: Sequence[DecodedImage]) -> Finish:
        try:
            return super().start(images)
        except DeviceMemoryError:
            if not self._give_up_recordings():
                raise
        return super().start(images)

    def _give_up_recordings(self) -> bool:
        """They hold the largest batch's memory for good, which no other shape can then use."""
        if not self._recordings:
            return False
        _log.warning("%s is short of memory, so %s runs without graphs", self.device, self.name)
        self._compute.synchronize()
        self._recordings = None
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
            if recording := self._recordings and self._recordings.find(batch):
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
