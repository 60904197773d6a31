"""The PyTorch engine on a GPU."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from roiserve.core.errors import DeviceMemoryError
from roiserve.core.images import DecodedImage
from roiserve.engines.engine import DTYPES, BatchResult, Engine, LaunchFn, WaitFn, blank_batch
from roiserve.engines.hardware import free_gpu_bytes, gpu_memory_limit, release_memory
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.batch_shapes import BatchShape, WarmUpSchedule, padded_batch_sizes
from roiserve.engines.pytorch.cuda_graphs import GraphPool
from roiserve.engines.pytorch.cuda_passes import InstancePass, box_pass
from roiserve.engines.pytorch.overflow import OverflowCheck, require_no_overflow
from roiserve.engines.pytorch.stage_timer import StageTimer
from roiserve.engines.pytorch.tf32 import without_tf32
from roiserve.engines.streams import DeviceStreams, device_streams
from roiserve.models.detector import Detections
from roiserve.models.preprocessing.collate import Collator, stack_row_limits
from roiserve.models.preprocessing.nvjpeg import Pixels, can_decode_jpegs, load_pixels
from roiserve.models.two_stage.instance_heads import select_instances
from roiserve.optimize import optimize_for_cuda
from roiserve.store.folder import Model
from roiserve_ops.serving.resize import Staged

_log = logging.getLogger(__name__)
# For the batches in flight, and for what the driver needs for each graph.
_MIN_FREE_SHARE_OF_MEMORY = 0.05


class CudaEngine(Engine):
    """Queues a batch's work on the GPU, and never waits for it on the thread that launches it.

    A batch takes up to three rounds: nvJPEG's decoding, the boxes, and the instance heads.
    """

    def __init__(self, model: Model, device: torch.device, plan: Plan) -> None:
        """Takes over the model's detector."""
        if plan.jpeg and not can_decode_jpegs(device):
            plan = replace(plan, jpeg=False)
        super().__init__(model.name, model.spec, device, plan)
        self.digest, self._detector = model.digest, model.detector
        self.extra_outputs = model.detector.extra_outputs
        self.sizing = replace(self.sizing, decodes_jpegs_on_device=plan.jpeg)
        self._is_serving = False

        dtype = DTYPES[plan.precision]
        with self._on_device():
            optimize_for_cuda(
                self._detector, device, dtype, voting=plan.tuned_kernels, fusion=plan.fusion
            )
            self._all_classes = torch.ones(len(self.spec.labels), dtype=torch.bool, device=device)
            torch.cuda.current_stream(device).synchronize()  # other streams will read the weights
            self._streams = device_streams(device)
            self._collator = Collator(self.spec.preprocessing, device, dtype)
            self._overflow = OverflowCheck(self._detector, dtype)
            self._reset_graphs()

    def _reset_graphs(self) -> None:
        """Starts with no graph, and with the commonest shapes waiting to be prepared."""
        pool = GraphPool(self.device) if self.plan.graphs else None
        self._box_pass = box_pass(self._detector, self._overflow, pool)
        self._instance_pass = InstancePass(self._detector, self._overflow, pool)
        largest, common = self.sizing.canvas(self.sizing.largest), self._common_canvases()
        likely = self._canvases_to_prepare()
        self._shapes = WarmUpSchedule(self.plan.batch_size, largest, common, likely)

    # Preparing.

    def warm_up_batches(self) -> Iterator[list[DecodedImage]]:
        if self.spec.native_size:
            yield from super().warm_up_batches()
        else:
            yield from iter(partial(self.next_batch_to_prepare, is_idle=False), None)
        self._is_serving = True

    def next_batch_to_prepare(self, is_idle: bool) -> list[DecodedImage] | None:
        if self.spec.native_size:  # each image has a shape of its own
            return None
        shape = self._shapes.pop_next(is_idle)
        return blank_batch(*shape) if shape else None

    def prepare(self, images: Sequence[DecodedImage]) -> None:
        """If memory is short, this lowers the batch size instead, and the warm-up starts again.

        Once the model serves, it raises instead. The shortage may pass, and the graphs are in use.
        """
        is_first = not self._shapes.prepared  # the first shape takes the most memory
        if is_first and self.plan.graphs:
            release_memory()  # the allocator cannot turn its cache into a pool's memory
        try:
            self._launch(partial(self._start_preparing, images))()
            is_short = is_first and self._is_nearly_full()
        except DeviceMemoryError:
            if self._is_serving or self.plan.batch_size == 1:
                raise
            is_short = True
        if is_short and self.plan.batch_size > 1:
            self._lower_batch_size()

    def _start_preparing(self, images: Sequence[DecodedImage]) -> WaitFn:
        streams, shape = self._streams, self._shapes.padded(len(images), images[0].canvas)
        staged = self._upload(images, load_pixels(images, self.device), shape)
        with streams.boxes:
            inputs = self._resize(staged, shape)
            self._box_pass.capture(inputs)
            packed_with_flag, *head_inputs = self._box_pass(inputs, lambda stage: None)
            if not self._instance_pass.is_prepared:
                with _side_stream(streams.boxes, streams.instance_heads):
                    self._instance_pass.prepare(head_inputs)
            download = _DeviceToHostCopy(packed_with_flag, streams)
        self._shapes.prepared.add(shape)

        def wait() -> BatchResult:
            download.wait()
            return BatchResult([], {})

        return wait

    def _is_nearly_full(self) -> bool:
        if not self.on_gpu:
            return False
        return free_gpu_bytes(self.device) < _MIN_FREE_SHARE_OF_MEMORY * gpu_memory_limit(
            self.device
        )

    def _lower_batch_size(self) -> None:
        """Frees the graphs too, since their memory is that of the largest batch."""
        *_, smaller, _ = padded_batch_sizes(self.plan.batch_size)
        self.plan = replace(self.plan, batch_size=smaller)
        _log.warning(
            "warning: %s is short of memory, so %s runs batches of up to %d",
            *(self.device, self.name, smaller),
        )
        with self._on_device():
            self._reset_graphs()
        release_memory()

    # Running.

    def _launch(self, launch: LaunchFn) -> WaitFn:
        with self._streams.lock, without_tf32():
            return super()._launch(launch)

    def _start(self, images: Sequence[DecodedImage]) -> WaitFn:
        if not any(image.is_encoded for image in images):
            return self._start_boxes(images, [image.pixels for image in images])

        def decode() -> LaunchFn:  # nvJPEG waits for the device many times
            with self._streams.uploads:
                pixels = load_pixels(images, self.device)
            return self._next_round(partial(self._start_boxes, images, pixels))

        return decode

    def _start_boxes(self, images: Sequence[DecodedImage], pixels: Sequence[Pixels]) -> WaitFn:
        shape = BatchShape(len(images), images[0].canvas)
        if not self.spec.native_size:
            shape = self._shapes.choose(*shape)
        staged = self._upload(images, pixels, shape)
        with self._streams.boxes:
            timer = StageTimer(on_gpu=True)
            inputs = self._resize(staged, shape)
            timer.mark("resize")
            packed_with_flag, *head_inputs = self._box_pass(inputs, timer.mark)
            wants_extras = any(image.row_limit.max_rows for image in images)
            head_inputs = [tensor.clone() for tensor in head_inputs] if wants_extras else []
            download = _DeviceToHostCopy(packed_with_flag[: len(images)], self._streams)

        def wait() -> BatchResult | LaunchFn:
            detections = Detections.unpacked(require_no_overflow(download.wait()))
            rows = select_instances(detections.scores, stack_row_limits(images))
            if not (head_inputs and len(rows)):
                return self._result(images, self._add_empty_extras(detections), timer)
            start = partial(
                self._start_instance_heads, images, detections, head_inputs, rows, timer
            )
            return self._next_round(start)

        return wait

    def _upload(
        self, images: Sequence[DecodedImage], pixels: Sequence[Pixels], shape: BatchShape
    ) -> Staged:
        """Pads the batch with its last image, which goes up only once."""
        streams, padding = self._streams, shape.images - len(images)
        with streams.uploads:  # while the batch before this one is computed
            staged = self._collator.upload(
                [*images, *[images[-1]] * padding], [*pixels, *[pixels[-1]] * padding]
            )
        streams.boxes.wait_stream(streams.uploads)
        if staged.buffer.is_cuda:
            staged.buffer.record_stream(streams.boxes)
        return staged

    def _resize(self, staged: Staged, shape: BatchShape) -> list[Tensor]:
        """Gives the box pass's inputs."""
        canvases = self._box_pass.static_input((shape.images, 3, *shape.canvas))
        batch = self._collator.resize(staged, shape.canvas, out=canvases)
        all_classes = self._all_classes.expand(shape.images, -1)
        return [
            batch.pixels,
            batch.sizes,
            all_classes if batch.class_mask is None else batch.class_mask,
        ]

    def _start_instance_heads(
        self,
        images: Sequence[DecodedImage],
        detections: Detections,
        head_inputs: list[Tensor],
        rows: Tensor,
        timer: StageTimer,
    ) -> WaitFn:
        """These have a stream of their own, so that they need not wait for the next batch."""
        streams = self._streams
        try:
            with streams.instance_heads:
                timer.mark("")  # the wait between the rounds belongs to no stage
                download = _DeviceToHostCopy(
                    self._instance_pass(head_inputs, rows, timer.mark), streams
                )
        except BaseException:  # the other stream will now reuse the memory of `regions`
            streams.boxes.wait_stream(streams.instance_heads)
            raise

        def wait() -> BatchResult:
            values = require_no_overflow(download.wait())
            head_inputs.clear()  # only now has the GPU finished reading them
            complete = self._add_empty_extras(detections)
            widths = [math.prod(extra.shape) for extra in self.extra_outputs]
            for extra, head_values in zip(
                complete.extras.values(), values.split(widths, 1), strict=True
            ):
                extra.view(-1, head_values.shape[1])[rows] = head_values
            return self._result(images, complete, timer)

        return wait

    def _add_empty_extras(self, detections: Detections) -> Detections:
        """The detections with each extra output, whose rows are zeros until they are filled in."""
        rows = detections.scores.shape
        extras = {name: torch.zeros(*rows, *shape) for name, shape in self.extra_outputs}
        return detections._replace(extras=extras)

    def _result(
        self, images: Sequence[DecodedImage], detections: Detections, timer: StageTimer
    ) -> BatchResult:
        return BatchResult(detections.instances(images, self.spec.labels), timer.seconds())


class _DeviceToHostCopy:
    """A result that the current stream will produce, on its way to the host."""

    def __init__(self, tensor: Tensor, streams: DeviceStreams) -> None:
        self._tensor = tensor.clone()  # the next batch may overwrite it
        self._stream = streams.downloads
        self._is_computed = torch.cuda.Event(blocking=True)
        self._is_computed.record()

    def wait(self) -> Tensor:
        # Pinned memory would not do: freeing it records an event on a stream that may be capturing.
        self._is_computed.synchronize()
        with self._stream:
            return self._tensor.cpu()


@contextmanager
def _side_stream(main: torch.cuda.Stream, side: torch.cuda.Stream) -> Iterator[None]:
    """Queues the block's work on `side`, in order with the work on `main`."""
    side.wait_stream(main)
    try:
        with side:
            yield
    finally:
        main.wait_stream(side)
