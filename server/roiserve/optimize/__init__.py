"""Optimises a network for inference, by swapping its layers for the fastest kernels at hand.

Both forms work in place, and the network cannot be trained afterwards.
"""

import torch
from torch import nn

from roiserve.models.backbones.resnet import StemPool
from roiserve.models.dpm.scores import Filters
from roiserve.models.layers.conv import Conv, Dequantise
from roiserve.models.layers.linear import HiddenLinear
from roiserve.models.layers.tokens import TokenLinear
from roiserve.models.two_stage.box_heads.res5 import Res5BoxHead
from roiserve.models.two_stage.box_heads.rfcn import PositionSensitiveHead
from roiserve.models.two_stage.instance_heads import PerRoiNetwork
from roiserve.models.two_stage.instance_heads.peaks import ExactPeaks, PeakSearch
from roiserve.optimize import nnpack
from roiserve.optimize.calibration import Calibration, quantisable_convolutions
from roiserve.optimize.fused_rfcn_head import FusedRfcnHead
from roiserve.optimize.fusion import fold_shortcut_biases, fuse_layer
from roiserve.optimize.int8 import FloatLayer, Int8Conv, Int8Dequantise, has_int8
from roiserve.optimize.int8_pyramid import quantise_fpn_and_heads
from roiserve.optimize.onednn import (
    OneDnnConv,
    OneDnnLinear,
    OneDnnTokenLinear,
    has_onednn,
    has_onednn_bfloat16,
)
from roiserve.optimize.res5 import ProjectedRes5Head
from roiserve.optimize.roi_chunks import ChunkedRoiNetwork
from roiserve.optimize.stem import SeparableStemPool
from roiserve.optimize.winograd import WinogradConv, suits_winograd


def cpu_supports_precision(precision: str) -> bool:
    """Whether this CPU has kernels for int8, or for bf16. They may be no faster than float32's."""
    return has_int8() if precision == "int8" else has_onednn_bfloat16()


def optimize_for_cpu(
    module: nn.Module, dtype: torch.dtype = torch.float32, int8: Calibration | None = None
) -> None:
    """Swaps in the fastest convolutions, and quantises those that `int8` names."""
    module.eval().requires_grad_(False)
    _to_device_and_dtype(module, torch.device("cpu"), dtype)
    uses_onednn = has_onednn() if dtype == torch.float32 else has_onednn_bfloat16()
    if int8:
        quantise_fpn_and_heads(module, int8)
        for name, conv in quantisable_convolutions(module).items():
            if name not in int8:
                module.set_submodule(name, FloatLayer(conv))
    else:  # a calibration knows the layers by their usual names and inputs
        for name, layer in list(module.named_modules()):
            if isinstance(layer, Res5BoxHead) and ProjectedRes5Head.suits(layer):
                module.set_submodule(name, ProjectedRes5Head(layer))
    for name, layer in list(module.named_modules()):
        if isinstance(layer, Conv) and int8 and name in int8:
            module.set_submodule(name, Int8Conv(layer, int8[name]))
        elif isinstance(layer, Dequantise) and int8:
            module.set_submodule(name, Int8Dequantise())
        elif isinstance(layer, Conv) and uses_onednn:
            direct = OneDnnConv(layer)
            module.set_submodule(
                name, WinogradConv(layer, direct) if suits_winograd(layer) else direct
            )
        elif isinstance(layer, HiddenLinear) and uses_onednn and OneDnnLinear.suits(layer):
            module.set_submodule(name, OneDnnLinear(layer))
        elif isinstance(layer, TokenLinear) and uses_onednn:
            module.set_submodule(name, OneDnnTokenLinear(layer))
        elif isinstance(layer, Filters) and _suits_nnpack(layer):
            module.set_submodule(name, nnpack.NnpackFilters(layer.bank()))
    for name, layer in list(module.named_modules()):
        if isinstance(layer, PerRoiNetwork):
            module.set_submodule(name, ChunkedRoiNetwork(layer))
        elif isinstance(layer, StemPool):
            module.set_submodule(name, SeparableStemPool())
        elif isinstance(layer, PeakSearch):  # here, shapes are free to vary
            module.set_submodule(name, ExactPeaks())


def optimize_for_cuda(
    module: nn.Module, device: torch.device, dtype: torch.dtype, *, voting: bool, fusion: bool
) -> None:
    """Moves a network to a GPU. `voting` swaps in R-FCN's kernel, and `fusion` fused layers."""
    module.eval().requires_grad_(False)
    for name, layer in list(module.named_modules()):
        if voting and isinstance(layer, PositionSensitiveHead):
            module.set_submodule(name, FusedRfcnHead(layer))
    if fusion:
        fold_shortcut_biases(module)  # before the weights are rounded
    _to_device_and_dtype(module, device, dtype)
    if fusion:
        for name, layer in list(module.named_modules()):
            if (replacement := fuse_layer(layer)) is not layer:
                module.set_submodule(name, replacement)


def _to_device_and_dtype(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    module.to(device)
    for parameter in module.parameters():  # buffers hold box geometry, which stays float32
        layout = torch.channels_last if parameter.ndim == 4 else torch.preserve_format
        parameter.data = parameter.data.to(dtype, memory_format=layout)


def _suits_nnpack(filters: Filters) -> bool:
    return max(filters.parts.shape[2:]) <= nnpack.MAX_KERNEL_SIDE and nnpack.has_nnpack()
