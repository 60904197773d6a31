"""Argument checks, shared by each operator's kernel and its fake, and conversions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Size = int | Sequence[int]
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def require_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """A string in `shape` names an axis of any size."""
    sizes = tensor.shape
    if len(sizes) == len(shape):
        for axis, wanted in enumerate(shape):
            if not isinstance(wanted, str) and sizes[axis] != wanted:
                break
        else:
            return
    raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(sizes)}")


def require_floats(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOATS:
            raise TypeError(f"{name} must have a floating-point dtype, not {tensor.dtype}")


def require_one_device(**tensors: Tensor | None) -> None:
    first, device = "", None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if device is None:
            first, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {device}")


def require_numbers(**numbers: float) -> None:
    for name, number in numbers.items():
        if math.isnan(number):
            raise ValueError(f"{name} must be a number, not NaN")


def require_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 < number < 2**31:
            raise ValueError(f"{name} must be above 0 and below 2**31, not {number}")


def require_non_negative(**numbers: float) -> None:
    for name, number in numbers.items():
        if not number >= 0:
            raise ValueError(f"{name} must be at least 0, not {number}")


def require_between(least: int, most: int, **numbers: int) -> None:
    for name, number in numbers.items():
        if not least <= number <= most:
            raise ValueError(f"{name} must be from {least} to {most}, not {number}")


def as_pair(name: str, size: Size) -> list[int]:
    if isinstance(size, int):
        return [size, size]
    pair = list(size) if isinstance(size, Sequence) else [size, size]
    if len(pair) != 2 or not all(hasattr(side, "__index__") for side in pair):
        raise ValueError(f"{name} must be one whole number or (height, width), not {size}")
    return pair


def arithmetic_dtype(tensor: Tensor) -> torch.dtype:
    """Box arithmetic and sums are never done in half precision."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the cost of that call when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def dense(tensor: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """The tensor as a kernel reads it. It is copied only if it has to be."""
    if tensor.dtype != dtype:
        tensor = tensor.to(dtype)
    if channels_last:
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor.contiguous()
