"""A box head's fully connected layers in 8 bits, each as a 1x1 convolution over its rows."""

import torch
from torch import Tensor, nn

from roiserve.models.layers.conv import Conv, Int8
from roiserve.optimize.calibration import Statistics
from roiserve.optimize.int8 import Int8Conv


class PooledInt8Linear(nn.Module):
    """The first layer, on bytes [rows, C, bins, bins] that span `limits`."""

    def __init__(self, linear: nn.Linear, limits: Tensor, channel_means: Tensor) -> None:
        super().__init__()
        by_channel = linear.weight.unflatten(1, (len(channel_means), -1))
        channels_last = by_channel.transpose(1, 2).flatten(1)
        seen = Statistics(limits, limits, channel_means.repeat(by_channel.shape[2]))
        self._conv = _as_convolution(channels_last, linear.bias, seen)

    def forward(self, pooled: Tensor) -> Tensor:
        return _on_rows(self._conv, pooled.permute(0, 2, 3, 1).flatten(1))


class RowScaledInt8Linear(nn.Module):
    """A later layer, on floats [rows, C] from a ReLU.

    Each row is scaled by its own peak. That needs no calibration, and no row affects another.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        unit, self._bias = torch.tensor([0.0, 1.0]), linear.bias.data
        seen = Statistics(unit, unit, torch.zeros(linear.in_features))
        self._conv = _as_convolution(linear.weight, torch.zeros_like(self._bias), seen)

    def forward(self, input: Tensor) -> Tensor:
        peaks = input.amax(1, keepdim=True).clamp_(min=1e-12)
        return torch.addcmul(self._bias, _on_rows(self._conv, input / peaks), peaks)


def _as_convolution(weight: Tensor, bias: Tensor, seen: Statistics) -> Int8Conv:
    with torch.device("meta"):
        conv = Conv(weight.shape[1], weight.shape[0], 1, int8=Int8.INPUT)
    conv.weight = nn.Parameter(weight[:, :, None, None], requires_grad=False)
    conv.bias = nn.Parameter(bias, requires_grad=False)
    return Int8Conv(conv, seen)


def _on_rows(conv: Int8Conv, rows: Tensor) -> Tensor:
    as_map = rows[None, :, None].permute(0, 3, 1, 2)  # channels last, with no copy
    output: Tensor = conv(as_map)
    return output.permute(0, 2, 3, 1).flatten(0, 2)
