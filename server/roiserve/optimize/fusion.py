"""Fusion on CUDA: what follows a convolution runs inside its kernel, or else in one more pass."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from roiserve.models.backbones.resnet import projection_shortcuts
from roiserve.models.layers.conv import Conv
from roiserve_ops.serving.epilogue import CHANNEL_MULTIPLE, finish_convolution_


def fold_shortcut_biases(module: nn.Module) -> None:
    """Moves each ResNet shortcut's bias to the convolution that it is added to, saving a pass."""
    for shortcut, last in projection_shortcuts(module):
        cast(Tensor, last.bias).add_(cast(Tensor, shortcut.bias))
        shortcut.bias = None


def fuse_layer(layer: nn.Module) -> nn.Module:
    """The fused form of a layer, or the layer itself if it has none."""
    if isinstance(layer, nn.GroupNorm):
        return ChannelsLastGroupNorm(layer)
    if not isinstance(layer, Conv) or layer.bias is None:
        return layer
    if layer.relu and not layer.negative_slope and not layer.residual_last:
        # In fp16, cuDNN's input is read once more, to check for overflow. Our pass reads and writes
        # the output instead, which is less if the layer narrows the maps.
        is_narrowing = layer.in_channels > 2 * layer.out_channels
        is_checked = layer.weight.dtype == torch.float16
        return EpilogueConv(layer) if is_checked and is_narrowing else CudnnConv(layer)
    is_output_layer = not (layer.relu or layer.residual_last) and layer.groups == 1
    if is_output_layer or layer.out_channels % CHANNEL_MULTIPLE == 0:
        return EpilogueConv(layer)
    return layer


class CudnnConv(nn.Module):
    """A convolution, its residual sum and a ReLU, as one cuDNN kernel. It may turn NaN into 0."""

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self._weight = conv.weight.data
        self._conv_args: tuple[Any, ...] = (
            conv.bias,
            conv.stride,
            conv.padding,
            conv.dilation,
            conv.groups,
        )

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        input = input.contiguous(memory_format=torch.channels_last)
        if residual is None:
            return torch.cudnn_convolution_relu(input, self._weight, *self._conv_args)
        return torch.cudnn_convolution_add_relu(
            input, self._weight, residual, 1.0, *self._conv_args
        )


class EpilogueConv(nn.Module):
    """A bare convolution, and then one pass of ours for its bias, leaky ReLU and residual sum.

    The filters are padded to a multiple of 8, which that pass and the tensor cores both want.
    """

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self._channels, padding = conv.out_channels, -conv.out_channels % CHANNEL_MULTIPLE
        weight = functional.pad(conv.weight.data, (0, 0, 0, 0, 0, 0, 0, padding))
        self._weight = weight.contiguous(memory_format=torch.channels_last)
        self._bias = functional.pad(cast(Tensor, conv.bias).data, (0, padding))
        self._geometry: tuple[Any, ...] = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.relu, self._slope = conv.relu, conv.negative_slope if conv.relu else 1.0
        self._sums_last = conv.residual_last or not conv.relu

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        maps = functional.conv2d(input, self._weight, None, *self._geometry)
        maps = maps.contiguous(memory_format=torch.channels_last)
        if residual is not None and not self._sums_last:
            maps += residual
            residual = None
        return finish_convolution_(maps, self._bias, residual, self._slope)[:, : self._channels]


class ChannelsLastGroupNorm(nn.Module):
    """Group normalisation that keeps maps channels-last. PyTorch's copies them to NCHW on CUDA."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self._groups, self._epsilon = norm.num_groups, norm.eps
        self._weight = norm.weight.data.float().view(self._groups, -1)
        self._bias = norm.bias.data.float().view(self._groups, -1)

    def forward(self, maps: Tensor) -> Tensor:
        by_group = maps.permute(0, 2, 3, 1).unflatten(3, (self._groups, -1))
        # The variance could overflow in half precision, where its root cannot.
        std, mean = torch.std_mean(by_group, (1, 2, 4), correction=0, keepdim=True)
        gain = self._weight * (std.float().square() + self._epsilon).rsqrt()
        shift = self._bias - mean * gain
        normalised = torch.addcmul(shift.to(maps.dtype), by_group, gain.to(maps.dtype))
        return normalised.flatten(3).permute(0, 3, 1, 2)
