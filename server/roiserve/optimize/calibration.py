"""What a model's convolutions see on typical images, from which int8 takes its scales."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from roiserve.models.detector import ImageBatch
from roiserve.models.layers.conv import Conv, Int8Mode


class ActivationStatistics(NamedTuple):
    """The ranges of one convolution's input and output.

    Each is a mean over the images. Their extremes would spend most of int8's range on outliers.
    """

    input_limits: Tensor
    """[2]: the least value and the greatest."""
    output_limits: Tensor
    input_means: Tensor
    """[input channels]"""


Calibration = Mapping[str, ActivationStatistics]
"""Each quantisable convolution's statistics, by its name. One that has none stays in float32."""


def quantisable_convolutions(detector: nn.Module) -> dict[str, Conv]:
    """The convolutions that can run in int8, by name."""
    return {
        name: conv
        for name, conv in detector.named_modules()
        if isinstance(conv, Conv) and conv.int8 is not Int8Mode.UNQUANTISED
    }


def collect_statistics(detector: nn.Module, images: Iterable[ImageBatch]) -> Calibration:
    """Runs the plain detector on batches of one image, and records its convolutions' ranges."""
    calls: dict[str, list[ActivationStatistics]] = defaultdict(list)

    def record(name: str, _: Conv, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[name].append(
            ActivationStatistics(_min_max(inputs[0]), _min_max(output), inputs[0].mean((0, 2, 3)))
        )

    by_image: dict[str, list[ActivationStatistics]] = defaultdict(list)
    with ExitStack() as hooks, torch.inference_mode():
        for name, conv in quantisable_convolutions(detector).items():
            hooks.enter_context(conv.register_forward_hook(partial(record, name)))
        for image in images:
            detector(image)
            for name in list(calls):
                by_image[name].append(_merge_statistics(calls.pop(name)))
    return {
        name: ActivationStatistics(
            *(torch.stack(field).mean(0) for field in zip(*rows, strict=True))
        )
        for name, rows in by_image.items()
    }


def _merge_statistics(calls: list[ActivationStatistics]) -> ActivationStatistics:
    """Joins the ranges of one convolution's calls, as on each level of a pyramid."""
    inputs, outputs, means = (torch.stack(field) for field in zip(*calls, strict=True))
    return ActivationStatistics(_min_max(inputs), _min_max(outputs), means.mean(0))


def _min_max(values: Tensor) -> Tensor:
    return torch.stack([values.min(), values.max()])


def calibration_digest(calibration: Calibration) -> str:
    """The SHA-256 of a calibration's numbers."""
    numbers = torch.cat([torch.cat(calibration[name]) for name in sorted(calibration)])
    return hashlib.sha256(numbers.numpy().tobytes()).hexdigest()
