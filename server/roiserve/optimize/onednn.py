"""`Conv` in floating point on an x86 CPU."""

import platform
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from roiserve.models.layers.conv import Conv, apply_relu
from roiserve.models.layers.tokens import TokenLinear
from roiserve.optimize.operator_check import operator_check, require_close
from roiserve.optimize.packed_weights import PackedWeights, get_or_create_shared

_MIN_LINEAR_WEIGHTS = 1 << 20
_SLICE_WIDTH = 1024


class OneDnnConv(nn.Module):
    """A `Conv` on weights that are packed once, with its sum and ReLU inside oneDNN's kernel."""

    def __init__(self, conv: Conv, gelu: bool = False) -> None:
        """`gelu` is for a convolution that has neither a ReLU nor a residual."""
        super().__init__()
        self._geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self._activated = partial(apply_relu, relu=conv.relu, negative_slope=conv.negative_slope)
        name = "leaky_relu" if conv.negative_slope else "relu" if conv.relu else "none"
        self._activation = (name, [conv.negative_slope] if conv.negative_slope else [], "")
        if gelu:
            self._activation = ("gelu", [], "none")  # "none" is the approximation
        self._bias = cast(Tensor, conv.bias).data
        self._residual_last = conv.residual_last
        pack = torch.ops.mkldnn._reorder_convolution_weight
        self._packed_weights = get_or_create_shared(
            PackedWeights, pack, conv.weight.data, *self._geometry
        )
        self.weight = self._packed_weights.weight

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is not None and self._residual_last:
            return self.forward(input).add_(residual)
        operands = (input, self._packed_weights.for_input(input), self._bias, *self._geometry)
        if residual is None:
            return cast(
                Tensor, torch.ops.mkldnn._convolution_pointwise(*operands, *self._activation)
            )
        fuses = self._activation[0] == "relu"  # after a sum, some layouts take no other
        summed: Tensor = torch.ops.mkldnn._convolution_pointwise_.binary(
            residual, *operands, "add", 1.0, "relu" if fuses else None, [], ""
        )
        return summed if fuses else self._activated(summed)


class OneDnnLinear(nn.Module):
    """A large `nn.Linear` of inputs [rows, channels], as a 1x1 convolution.

    PyTorch would give it to MKL, which packs the weights at each call and is slower on AMD's CPUs.
    It sums over slices of the channels, since whole rows of pooled features overflow the cache.
    """

    @staticmethod
    def suits(linear: nn.Linear) -> bool:
        return linear.weight.numel() >= _MIN_LINEAR_WEIGHTS

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        # In bf16, each slice's sum would be rounded.
        self._width = _SLICE_WIDTH if linear.weight.dtype == torch.float32 else linear.in_features
        weights = [part.contiguous() for part in torch.split(linear.weight, self._width, dim=1)]
        biases = [linear.bias, *[torch.zeros_like(linear.bias)] * (len(weights) - 1)]
        self._slices = nn.ModuleList(map(OneDnnConv, map(as_pointwise_conv, weights, biases)))

    def forward(self, input: Tensor) -> Tensor:
        sums: list[Tensor] = []
        for conv, part in zip(self._slices, torch.split(input, self._width, dim=1), strict=True):
            sums = [convolve_rows(conv, part.contiguous(), *sums)]
        return sums[0]


class OneDnnTokenLinear(nn.Module):
    """A `TokenLinear` as a 1x1 convolution, with its GELU or its sum inside oneDNN's kernel."""

    def __init__(self, linear: TokenLinear) -> None:
        super().__init__()
        self._conv = OneDnnConv(as_pointwise_conv(linear.weight, linear.bias), linear.gelu)

    def forward(self, tokens: Tensor, residual: Tensor | None = None) -> Tensor:
        operands = (tokens,) if residual is None else (tokens, residual)
        rows = convolve_rows(self._conv, *(operand.flatten(0, -2) for operand in operands))
        return torch.unflatten(rows, 0, tokens.shape[:-1])


def as_pointwise_conv(weight: Tensor, bias: Tensor) -> Conv:
    """The 1x1 convolution that has a linear layer's weight [outputs, inputs] and bias."""
    with torch.device("meta"):
        conv = Conv(weight.shape[1], weight.shape[0], 1)
    conv.weight = nn.Parameter(weight[:, :, None, None], requires_grad=False)
    conv.bias = nn.Parameter(bias, requires_grad=False)
    return conv


def convolve_rows(pointwise_conv: nn.Module, *operands: Tensor) -> Tensor:
    """Runs a 1x1 convolution on rows [M, channels], and any residual, as on maps one cell wide."""
    maps = (rows[None, :, None].permute(0, 3, 1, 2) for rows in operands)  # with no copy
    output: Tensor = pointwise_conv(*maps)
    return output.permute(0, 2, 3, 1).flatten(0, 2)


@operator_check("oneDNN's fused convolutions")
def has_onednn() -> bool:
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    _check_against_reference(torch.float32, tolerance=1e-4)
    return True


@operator_check("oneDNN's convolutions in bf16")
def has_onednn_bfloat16() -> bool:
    """Whether oneDNN's convolutions work in bf16, even if only by emulation."""
    if not (has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    _check_against_reference(torch.bfloat16, tolerance=0.1)
    return True


def _check_against_reference(dtype: torch.dtype, tolerance: float) -> None:
    input, residual = (
        torch.randn(2, 16, 6, 5).to(dtype, memory_format=torch.channels_last) for _ in range(2)
    )
    for relu, negative_slope in ((False, 0.0), (True, 0.0), (True, 0.1)):
        plain = Conv(16, 16, 3, relu=relu, negative_slope=negative_slope).to(dtype)
        fused = OneDnnConv(plain)
        require_close(fused(input), plain(input), tolerance)
        require_close(fused(input, residual.clone()), plain(input, residual), tolerance)
    linear, tokens = TokenLinear(16, 16, gelu=True).to(dtype), torch.randn(2, 5, 16).to(dtype)
    require_close(OneDnnTokenLinear(linear)(tokens), linear(tokens), tolerance)
