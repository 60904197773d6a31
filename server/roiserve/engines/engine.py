"""What the server needs of anything that runs a model, and what the engines share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from roiserve.core.images import DecodedImage, RowLimit, Size
from roiserve.core.instances import ExtraOutput, Instances
from roiserve.engines.faults import translate_device_errors
from roiserve.engines.plan import Plan
from roiserve.optimize.chunking import ROWS_FOR_EVERY_CHUNK
from roiserve.spec import ModelSpec

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.float32,  # between the quantised layers
}
_MAX_CANVASES_TO_PREPARE = 20
# Photos, video frames and squares. Each is also prepared upright.
_COMMON_SHAPES = (Size(480, 640), Size(480, 720), Size(720, 1280), Size(640, 640))


class BatchResult(NamedTuple):
    """What an engine made of one batch."""

    instances: list[Instances]
    """For each image, in order."""
    stage_seconds: dict[str, float]
    """Where the batch's time went, if the engine can tell."""


Finish = Callable[[], BatchResult]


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

    def warm_up_batches(self) -> Iterator[list[DecodedImage]]:
        """Blank batches to `prepare`, the largest first."""
        no_rows, all_rows = RowLimit(max_rows=0), RowLimit(0, ROWS_FOR_EVERY_CHUNK)
        shapes = product(self._batch_sizes_to_prepare(), self._canvases_to_prepare())
        for index, (count, canvas) in enumerate(shapes):
            pixels = np.zeros((*canvas, 3), np.uint8)
            batch = [DecodedImage(pixels, canvas, canvas, canvas, row_limit=no_rows)] * count
            if index == 0:  # the instance heads do not depend on the shape, so they run once
                batch[0] = replace(batch[0], row_limit=all_rows)
            yield batch

    def prepare(self, images: Sequence[DecodedImage]) -> None:
        """Does the work that the first batch of this shape would otherwise pay for."""
        self.run(images)

    def run(self, images: Sequence[DecodedImage]) -> BatchResult:
        return self.start(images)()

    def start(self, images: Sequence[DecodedImage]) -> Finish:
        """Queues a batch. Any thread may call the result, which waits for the device."""
        with translate_device_errors(self.device), torch.inference_mode():
            if self.on_gpu:  # or this thread would make a context on the first GPU too
                torch.cuda.set_device(self.device)
            finish = self._start(images)
        return translate_device_errors(self.device)(finish)

    def _start(self, images: Sequence[DecodedImage]) -> Finish:
        raise NotImplementedError

    def _batch_sizes_to_prepare(self) -> Sequence[int]:
        """The batch sizes to warm up, largest first."""
        return [1]

    def _canvases_to_prepare(self) -> Sequence[Size]:
        """All of the model's canvases if they are few, and otherwise the common ones."""
        sizing = self.sizing
        canvases = set() if self.spec.native_size else set(sizing.all_canvases())
        if not 0 < len(canvases) <= _MAX_CANVASES_TO_PREPARE:
            shapes = [*_COMMON_SHAPES, *(Size(width, height) for height, width in _COMMON_SHAPES)]
            canvases = {sizing.canvas(sizing.resized(shape)) for shape in shapes}
        return sorted(canvases, key=lambda canvas: (-canvas.area, canvas))
