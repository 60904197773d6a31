"""Argument checks, shared by each operator's kernel and its fake."""

import math

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def require_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """A string in `shape` names an axis of any size."""
    if tensor.ndim != len(shape) or any(
        not isinstance(wanted, str) and size != wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{expected}], not {list(tensor.shape)}")


def require_floats(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} must have a floating-point dtype, not {tensor.dtype}")


def require_one_device(**tensors: Tensor | None) -> None:
    (first, device), *others = ((name, t.device) for name, t in tensors.items() if t is not None)
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other}, but {first} is on {device}")


def require_numbers(**numbers: float) -> None:
    for name, number in numbers.items():
        if math.isnan(number):
            raise ValueError(f"{name} must be a number, not NaN")


def require_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 < number < 2**31:
            raise ValueError(f"{name} must be above 0 and below 2**31, not {number}")


def require_between(least: int, most: int, **numbers: int) -> None:
    for name, number in numbers.items():
        if not least <= number <= most:
            raise ValueError(f"{name} must be from {least} to {most}, not {number}")


def arithmetic_dtype(tensor: Tensor) -> torch.dtype:
    """Box arithmetic and sums are never done in half precision."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32
