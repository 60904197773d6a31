"""A box head's fully connected layers in 8 bits, each as a 1x1 convolution over its rows."""

import torch
from torch import Tensor, nn

from roiserve.optimize.calibration import ActivationStatistics
from roiserve.optimize.int8 import Int8Conv
from roiserve.optimize.onednn import as_pointwise_conv, convolve_rows


class PooledInt8Linear(nn.Module):
    """The first layer, on bytes [rows, C, bins, bins] that span `limits`."""

    def __init__(self, linear: nn.Linear, limits: Tensor, channel_means: Tensor) -> None:
        super().__init__()
        by_channel = linear.weight.unflatten(1, (len(channel_means), -1))
        channels_last = by_channel.transpose(1, 2).flatten(1)
        statistics = ActivationStatistics(limits, limits, channel_means.repeat(by_channel.shape[2]))
        self._conv = Int8Conv(as_pointwise_conv(channels_last, linear.bias), statistics)

    def forward(self, pooled: Tensor) -> Tensor:
        return convolve_rows(self._conv, pooled.permute(0, 2, 3, 1).flatten(1))


class DynamicInt8Linear(nn.Module):
    """A later layer, on floats [rows, C] from a ReLU.

    Each row is scaled by its own peak. That needs no calibration, and no row affects another.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        unit, self._bias = torch.tensor([0.0, 1.0]), linear.bias.data
        statistics = ActivationStatistics(unit, unit, torch.zeros(linear.in_features))
        self._conv = Int8Conv(
            as_pointwise_conv(linear.weight, torch.zeros_like(self._bias)), statistics
        )

    def forward(self, input: Tensor) -> Tensor:
        peaks = input.amax(1, keepdim=True).clamp_(min=1e-12)
        return torch.addcmul(self._bias, convolve_rows(self._conv, input / peaks), peaks)
