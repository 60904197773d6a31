"""What the server needs of anything that runs a model, and what the engines share."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from roiserve.engines.faults import SortedFaults
from roiserve.engines.hardware import choose_device
from roiserve.engines.self_check import check_kernels
from roiserve.images.decoding import DecodedImage
from roiserve.images.sizing import Size
from roiserve.models.detector import Found
from roiserve.models.spec import ModelSpec

# Photos and video frames, on their side and upright.
_COMMON_SHAPES = [
    Size(*sides[::order]) for order in (1, -1) for sides in ((480, 640), (480, 720), (720, 1280))
]


class BatchResult(NamedTuple):
    found: list[list[Found]]
    """For each image, its boxes, best first."""
    stage_seconds: dict[str, float]
    """Where the batch's time went, if the engine can tell."""


Finish = Callable[[], BatchResult]


class Engine:
    """One model on one device. A batch's images share a canvas.

    `prepare` and `start` should be called from one thread, since libraries keep their plans by
    thread. They raise `DeviceMemoryError` and `DeviceFailure` for those two causes.
    """

    digest: str
    """The SHA-256 of the file that the weights came from."""
    kind = "torch"
    precision = "fp32"

    def __init__(self, name: str, spec: ModelSpec, device: str) -> None:
        self.name, self.spec = name, spec
        self.sizing = spec.preprocessing.sizing
        self.device = choose_device(device)
        self.on_gpu = self.device.type == "cuda"
        # A CPU is busy with one image already, so a large batch would only add to the wait.
        self.default_batch_size = 1 if spec.native_size else 16 if self.on_gpu else 4
        if self.on_gpu:
            with SortedFaults(self.device):
                check_kernels(self.device, spec.family)

    def warm_up_batches(self, max_batch_size: int) -> Iterator[list[DecodedImage]]:
        """What to `prepare`, largest first."""
        sizing = self.sizing
        sizes = {sizing.canvas(size): size for size in map(sizing.resized, _COMMON_SHAPES)}
        for count in self._sizes_to_prepare(max_batch_size):
            for canvas, size in sizes.items():
                yield [DecodedImage(np.zeros((*size, 3), np.uint8), size, size, canvas)] * count

    def prepare(self, images: Sequence[DecodedImage]) -> None:
        """Does the work that the first batch of this shape would otherwise pay for."""
        self.run(images)

    def run(self, images: Sequence[DecodedImage]) -> BatchResult:
        return self.start(images)()

    def start(self, images: Sequence[DecodedImage]) -> Finish:
        """Any thread may call the result, which waits for the device, while this one goes on."""
        guarded = SortedFaults(self.device)
        if self.on_gpu:  # or this thread would make a context on the first GPU too
            guarded(torch.cuda.set_device)(self.device)
        with torch.inference_mode():
            return guarded(guarded(self._start)(images))

    def _start(self, images: Sequence[DecodedImage]) -> Finish:
        raise NotImplementedError

    def _sizes_to_prepare(self, max_batch_size: int) -> Sequence[int]:
        """cuDNN plans anew for each batch size. On a CPU that is cheap, and a run is not."""
        return range(max_batch_size if self.on_gpu else 1, 0, -1)
