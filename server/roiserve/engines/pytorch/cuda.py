"""The PyTorch engine on a GPU."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from roiserve.core.errors import DeviceMemoryError
from roiserve.core.images import DecodedImage, Size
from roiserve.engines.engine import DTYPES, BatchResult, Engine, Finish
from roiserve.engines.faults import translate_device_errors
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cuda_graphs import GraphCache
from roiserve.engines.pytorch.stages import StageClock, run_in_stages
from roiserve.engines.pytorch.tf32 import without_tf32
from roiserve.models.detector import Detections, ImageBatch
from roiserve.models.preprocessing.batching import Batching
from roiserve.models.preprocessing.nvjpeg import can_decode_jpegs
from roiserve.optimize import optimize_for_cuda
from roiserve.store.folder import Model
from roiserve_ops._resizing import Staged

_log = logging.getLogger(__name__)
_STREAMS_PER_POOL = 32
_HIGH_PRIORITY = -1
_STREAM_OWNERS: WeakValueDictionary[int, Engine] = WeakValueDictionary()


class CudaEngine(Engine):
    """Queues a batch's work from upload to download, without waiting for any of it.

    cuDNN plans for each shape, and a graph holds one. So a batch is padded to one of a few sizes.
    """

    def __init__(self, model: Model, device: torch.device, plan: Plan) -> None:
        """Takes over the model's detector."""
        if plan.jpeg and not (plan.tuned_kernels and can_decode_jpegs(device)):
            plan = replace(plan, jpeg=False)
        super().__init__(model.name, model.spec, device, plan)
        self.digest, self._detector = model.digest, model.detector
        self.extra_outputs = model.detector.extra_outputs
        self.sizing = replace(self.sizing, keeps_jpegs=plan.jpeg)
        self._batch_sizes = [] if self.spec.native_size else padded_batch_sizes(plan.batch_size)

        dtype = DTYPES[plan.precision]
        with translate_device_errors(device):
            optimize_for_cuda(
                self._detector, device, dtype, voting=plan.tuned_kernels, fusion=plan.fusion
            )
            self._compute, self._uploads = self._own_stream(), self._own_stream()
        resizing_device = device if plan.tuned_kernels else torch.device("cpu")
        self._batching = Batching(self.spec.preprocessing, resizing_device, dtype)
        self._graphs = GraphCache(self._detector, len(self.spec.labels)) if plan.graphs else None

    def _own_stream(self) -> torch.cuda.Stream:
        """A stream that no other engine has, since freeing a graph frees its stream's workspace.

        PyTorch hands out a pool's streams in turn. nvJPEG draws on the ordinary pool, so we do not.
        """
        for _ in range(_STREAMS_PER_POOL):
            stream = torch.cuda.Stream(self.device, _HIGH_PRIORITY)
            if stream.cuda_stream not in _STREAM_OWNERS:
                break
        _STREAM_OWNERS[stream.cuda_stream] = self
        stream.wait_stream(torch.cuda.current_stream(self.device))  # the weights went up on that
        return stream

    def _batch_sizes_to_prepare(self) -> Sequence[int]:
        return self._batch_sizes[::-1] or [1]

    @without_tf32()
    def prepare(self, images: Sequence[DecodedImage]) -> None:
        try:
            with translate_device_errors(self.device), torch.inference_mode():
                torch.cuda.set_device(self.device)
                with self._compute:
                    if self._graphs:
                        self._graphs.capture(self._on_device(self._batching(self._padded(images))))
        except DeviceMemoryError:
            self._give_up_graphs()
        self.run(images)

    def start(self, images: Sequence[DecodedImage]) -> Finish:
        try:
            return super().start(images)
        except DeviceMemoryError:
            if not self._graphs:
                raise
        self._give_up_graphs()
        return super().start(images)

    def _give_up_graphs(self) -> None:
        """Frees the CUDA graphs, whose memory for the largest batch no other shape can use."""
        _log.warning("%s is short of memory, so %s runs without graphs", self.device, self.name)
        self._compute.synchronize()
        self._graphs, self.plan = None, replace(self.plan, graphs=False)

    @without_tf32()
    def _start(self, images: Sequence[DecodedImage]) -> Finish:
        with self._uploads:  # while the batch before this one is computed
            staged = self._batching.upload(self._padded(images))
        self._compute.wait_stream(self._uploads)
        if staged.buffer.is_cuda:
            staged.buffer.record_stream(self._compute)
        with self._compute:
            clock = StageClock(on_gpu=True)
            packed = self._detect(staged, images[0].canvas, clock.mark)[: len(images)]
            on_host = torch.empty(packed.shape, pin_memory=packed.is_cuda)
            on_host.copy_(packed, non_blocking=True)
            done = torch.cuda.Event(blocking=True)
            done.record()

        def finish() -> BatchResult:
            done.synchronize()
            detections = Detections.unpacked(on_host, self.extra_outputs)
            return BatchResult(detections.instances(images, self.spec.labels), clock.seconds())

        return finish

    def _detect(self, staged: Staged, canvas: Size, finished: Callable[[str], None]) -> Tensor:
        """Queues the resizing and the detector, and returns the packed detections."""
        graph = self._graphs.find(staged.images, canvas) if self._graphs else None
        batch = self._batching.resize(staged, canvas, out=graph.pixels if graph else None)
        batch = self._on_device(batch)
        finished("resize")
        if graph:
            return graph.replay(batch, finished)
        return run_in_stages(self._detector, batch, finished).packed()

    def _padded(self, images: Sequence[DecodedImage]) -> list[DecodedImage]:
        """Repeats the last image, whose pixels are still uploaded only once."""
        count = len(images)
        padded_count = next((size for size in self._batch_sizes if size >= count), count)
        return [*images, *[images[-1]] * (padded_count - count)]

    def _on_device(self, batch: ImageBatch) -> ImageBatch:
        """Uploads a batch that the CPU has resized. Any other is there already."""
        wanted = None if batch.wanted is None else batch.wanted.to(self.device)
        return ImageBatch(batch.pixels.to(self.device), batch.sizes.to(self.device), wanted)


def padded_batch_sizes(max_batch_size: int) -> list[int]:
    """The powers of two and the sizes halfway between, up to the limit: 1, 2, 3, 4, 6, 8, 12..."""
    doublings = range(max_batch_size.bit_length())
    sizes = {1, *(size << doubling for size in (2, 3) for doubling in doublings)}
    return sorted({min(size, max_batch_size) for size in sizes})
