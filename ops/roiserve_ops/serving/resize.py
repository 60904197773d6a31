"""Resizes, normalises and pads a batch of images in one kernel.

`stage` packs all that the kernel reads into one buffer, and uploads it in one copy. The buffer
starts with a header for each image, whose fields `geometry/resizing.h` declares.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from roiserve_ops import _native
from roiserve_ops._checks import require_one_device, require_shape
from roiserve_ops._registration import define

_HEADER_FIELDS = 14
_ALIGNMENT = 16


class Arithmetic(IntEnum):
    """Whose rounding to follow."""

    FLOAT = 0
    PILLOW = 1
    OPENCV = 2


class Axis(NamedTuple):
    """How an image's height or width is resized, and where it then lies on the canvas."""

    firsts: NDArray[np.int32]
    """[size]: the first source pixel that each new one blends. Past the image, its edge repeats."""
    weights: NDArray[Any]
    """[size, taps]: float32 for `Arithmetic.FLOAT`, and otherwise int32 in fixed point."""
    margin: int


class Source(NamedTuple):
    pixels: NDArray[Any] | Tensor
    """[height, width, 3]: uint8, or float32 for `Arithmetic.FLOAT`. A tensor is on the device."""
    down: Axis
    across: Axis


class Staged(NamedTuple):
    """A batch that is on its device, and ready for `resize_batch_`."""

    buffer: Tensor
    arithmetic: Arithmetic
    images: int
    extent: tuple[int, int]
    """The height and width of the smallest canvas that holds each image."""
    extras: list[Tensor]
    """The arrays that came along, as views of the buffer."""


class _Packing:
    """Gives each array a place in the buffer. One that is added twice is stored once."""

    def __init__(self) -> None:
        self._placed: dict[int, tuple[int, NDArray[Any] | Tensor]] = {}
        self._size = self._uploaded_size = 0

    def add(self, array: NDArray[Any] | Tensor) -> int:
        """Returns the array's offset in bytes."""
        if id(array) not in self._placed:
            self._placed[id(array)] = self._size, array
            self._size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
            if isinstance(array, np.ndarray):
                self._uploaded_size = self._size
        return self._placed[id(array)][0]

    def upload(self, device: torch.device) -> Tensor:
        # A copy from pageable memory would make the host wait for the device.
        host = torch.empty(self._uploaded_size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        host_bytes = host.numpy()
        for offset, array in self._placed.values():
            if isinstance(array, np.ndarray):
                np.ndarray(array.shape, array.dtype, host_bytes, offset)[...] = array
        buffer = torch.empty(self._size, dtype=torch.uint8, device=device)
        buffer[: self._uploaded_size].copy_(host, non_blocking=True)
        for offset, array in self._placed.values():
            if isinstance(array, Tensor):
                _view(buffer, offset, array).copy_(array)
        return buffer


def _view(buffer: Tensor, offset: int, like: Tensor) -> Tensor:
    return buffer[offset : offset + like.nbytes].view(like.dtype).view(like.shape)


def stage(
    sources: Sequence[Source],
    arithmetic: Arithmetic,
    extras: Sequence[NDArray[Any]],
    device: torch.device,
) -> Staged:
    """Queues one upload of the sources, and of any `extras` that the caller needs there too."""
    headers = np.empty((len(sources), _HEADER_FIELDS), np.int64)
    packing = _Packing()
    packing.add(headers)
    extra_offsets = [packing.add(extra) for extra in extras]
    for header, source in zip(headers, sources, strict=True):
        _check_source(source, arithmetic)
        height, width, _ = source.pixels.shape
        header[2:8] = _axis_fields(source.down, height, packing)
        header[8:] = _axis_fields(source.across, width, packing)
    for header, source in zip(headers, sources, strict=True):  # last, as some need no upload
        header[:2] = packing.add(source.pixels), source.pixels.dtype == np.float32

    buffer = packing.upload(device)
    views = [
        _view(buffer, offset, torch.from_numpy(extra))
        for offset, extra in zip(extra_offsets, extras, strict=True)
    ]
    height = max(source.down.margin + len(source.down.firsts) for source in sources)
    width = max(source.across.margin + len(source.across.firsts) for source in sources)
    return Staged(buffer, arithmetic, len(sources), (height, width), views)


def _axis_fields(axis: Axis, source_size: int, packing: _Packing) -> tuple[int, ...]:
    size, taps = axis.weights.shape
    return source_size, size, axis.margin, taps, packing.add(axis.firsts), packing.add(axis.weights)


def _check_source(source: Source, arithmetic: Arithmetic) -> None:
    """The kernel trusts the headers, so all that could lead it out of bounds is refused here."""
    pixels, is_float = source.pixels, arithmetic is Arithmetic.FLOAT
    if pixels.shape[2:] != (3,) or not pixels.nbytes:
        raise ValueError(f"pixels must have shape [height, width, 3], not {list(pixels.shape)}")
    if not (pixels.dtype in (np.uint8, torch.uint8) or (is_float and pixels.dtype == np.float32)):
        raise TypeError(f"{arithmetic.name} arithmetic cannot resize pixels of {pixels.dtype}")
    for firsts, weights, margin in (source.down, source.across):
        if firsts.dtype != np.int32 or weights.dtype != (np.float32 if is_float else np.int32):
            raise TypeError(f"the taps do not suit {arithmetic.name} arithmetic")
        if firsts.shape != weights.shape[:1] or not weights.size or margin < 0:
            raise ValueError("an axis needs taps for each new pixel, and a margin of 0 or more")


def resize_batch_(
    canvases: Tensor, staged: Staged, mean: Sequence[float], std: Sequence[float], border: float
) -> None:
    """Overwrites channels-last `canvases` [N, 3, H, W] with `(resized - mean) / std`.

    Around each image, its canvas gets the value `border`.
    """
    require_shape("canvases", canvases, staged.images, 3, "H", "W")
    height, width = staged.extent
    if height > canvases.shape[2] or width > canvases.shape[3]:
        raise ValueError(f"the images need a canvas of {height} by {width}, or more")
    _resize_batch(canvases, staged.buffer, int(staged.arithmetic), list(mean), list(std), border)


def _check(canvases: Tensor, staging: Tensor, *_: object) -> None:
    require_one_device(canvases=canvases, staging=staging)


def _kernel(canvases: Tensor, staging: Tensor, *settings: object) -> None:
    _check(canvases, staging)
    if canvases.dtype == torch.float32 or _native.uses_cuda_kernels(canvases):
        _native.run("resize_batch", staging, *settings, canvases)
    else:
        floats = torch.empty_like(canvases, dtype=torch.float32)
        _native.run("resize_batch", staging, *settings, floats)
        canvases.copy_(floats)


_resize_batch = define(
    "_resize_batch_(Tensor(a!) canvases, Tensor staging, int arithmetic, float[] mean,"
    " float[] std, float border) -> ()",
    _kernel,
    _check,
    exports=False,
)
