"""Batch normalisation, folded into the convolution before it."""

from collections.abc import Mapping

import torch
from torch import Tensor

DEFAULT_EPSILON = 1e-5


def fold_batch_norm(
    weights: Mapping[str, Tensor], layer: str, norm: str, epsilon: float = DEFAULT_EPSILON
) -> dict[str, Tensor]:
    """Returns the `weight` and `bias` of `layer`, with `norm` folded in if the weights have it.

    Raises `KeyError` if a tensor is missing.
    """
    weight = weights[f"{layer}.weight"].float()
    if f"{norm}.weight" not in weights:
        return {"weight": weight, "bias": weights[f"{layer}.bias"].float()}
    scale, shift, mean, variance = (
        weights[f"{norm}.{part}"].float()
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    gain = scale / (variance + epsilon).sqrt()
    bias = weights.get(f"{layer}.bias", torch.zeros(())).float()
    return {"weight": weight * gain.view(-1, 1, 1, 1), "bias": shift + (bias - mean) * gain}
