"""What the server needs of anything that runs a model, and what the engines share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from roiserve.core.images import DecodedImage, RowLimit, Size
from roiserve.core.instances import ExtraOutput, Instances
from roiserve.engines.device_errors import translate_device_errors
from roiserve.engines.plan import Plan
from roiserve.optimize.roi_chunks import WARMUP_ROI_COUNT
from roiserve.spec import ModelSpec

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.float32,  # between the quantised layers
}
_MAX_CANVASES_TO_PREPARE = 20
# Images, video frames and squares. Each is also prepared upright.
_COMMON_SHAPES = (Size(480, 640), Size(480, 720), Size(720, 1280), Size(640, 640))


class BatchResult(NamedTuple):
    """What an engine made of one batch."""

    instances: list[Instances]
    """For each image, in order."""
    stage_seconds: dict[str, float]
    """Where the batch's time went, if the engine can tell."""


WaitFn: TypeAlias = Callable[[], "BatchResult | LaunchFn"]
"""Blocks until queued work is done, on any thread. It gives the result, or the next round."""
LaunchFn: TypeAlias = Callable[[], WaitFn]
"""Queues a round of a batch's work, on the thread that started the batch."""


def blank_batch(images: int, canvas: Size) -> list[DecodedImage]:
    """Black images that fill the canvas, and that want no masks or keypoints."""
    pixels = np.zeros((*canvas, 3), np.uint8)
    return [DecodedImage(pixels, canvas, canvas, canvas, row_limit=RowLimit(max_rows=0))] * images


class Engine:
    """Runs one model on one device, by one plan. A batch's images share a canvas.

    `prepare` and `start` should be called from one thread, since libraries keep their plans by
    thread. They raise `DeviceMemoryError` and `DeviceFailure` for those two causes.
    """

    digest: str
    """The SHA-256 of the file that the weights came from."""
    extra_outputs: tuple[ExtraOutput, ...] = ()

    def __init__(self, name: str, spec: ModelSpec, device: torch.device, plan: Plan) -> None:
        self.name, self.spec, self.device, self.plan = name, spec, device, plan
        self.sizing = spec.preprocessing.sizing
        self.on_gpu = device.type == "cuda"

    @property
    def precision_tags(self) -> tuple[str, ...]:
        """What moves its answers away from those of its weights and settings in float32."""
        rounding = () if self.plan.precision == "fp32" else (self.plan.precision,)
        return (*rounding, "nvjpeg") if self.plan.jpeg else rounding

    def warm_up_batches(self) -> Iterator[list[DecodedImage]]:
        """Blank batches to `prepare` before the model is served, the largest first."""
        shapes = product(self._batch_sizes_to_prepare(), self._canvases_to_prepare())
        for index, (count, canvas) in enumerate(shapes):
            batch = blank_batch(count, canvas)
            if index == 0:  # the instance heads do not depend on the shape, so they run once
                batch[0] = replace(batch[0], row_limit=RowLimit(0, WARMUP_ROI_COUNT))
            yield batch

    def next_batch_to_prepare(self, is_idle: bool) -> list[DecodedImage] | None:
        """A blank batch to `prepare` between real ones, if any is due now that the model serves."""
        return None

    def prepare(self, images: Sequence[DecodedImage]) -> None:
        """Does the work that the first batch of this shape would otherwise pay for."""
        self.run(images)

    def run(self, images: Sequence[DecodedImage]) -> BatchResult:
        """Runs all of a batch's rounds on this thread."""
        outcome = self.start(images)()
        while not isinstance(outcome, BatchResult):
            outcome = outcome()()
        return outcome

    def start(self, images: Sequence[DecodedImage]) -> WaitFn:
        """Queues a batch's first round."""
        return self._launch(partial(self._start, images))

    def _start(self, images: Sequence[DecodedImage]) -> WaitFn:
        raise NotImplementedError

    def _next_round(self, launch: LaunchFn) -> LaunchFn:
        """What a `WaitFn` returns if the batch has more to queue."""
        return partial(self._launch, launch)

    def _launch(self, launch: LaunchFn) -> WaitFn:
        with self._on_device(), torch.inference_mode():
            wait = launch()

        def wait_on_device() -> BatchResult | LaunchFn:
            with self._on_device(), torch.inference_mode():
                return wait()

        return wait_on_device

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with translate_device_errors(self.device):
            if self.on_gpu:  # or this thread would make a context on the first GPU too
                torch.cuda.set_device(self.device)
            yield

    def _batch_sizes_to_prepare(self) -> Sequence[int]:
        """The batch sizes to warm up, largest first."""
        return [1]

    def _canvases_to_prepare(self) -> Sequence[Size]:
        """All of the model's canvases if they are few, and otherwise the common ones."""
        canvases = [] if self.spec.native_size else self.sizing.all_canvases()
        if not 0 < len(canvases) <= _MAX_CANVASES_TO_PREPARE:
            return self._common_canvases()
        return _largest_first(canvases)

    def _common_canvases(self) -> Sequence[Size]:
        shapes = [*_COMMON_SHAPES, *(Size(width, height) for height, width in _COMMON_SHAPES)]
        return _largest_first({self.sizing.canvas(self.sizing.resized(shape)) for shape in shapes})


def _largest_first(canvases: Iterable[Size]) -> list[Size]:
    return sorted(canvases, key=lambda canvas: (-canvas.area, canvas))
