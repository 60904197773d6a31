"""Swaps each `Conv` for the fastest kernel that a library has for it."""

import platform

import torch
from torch import nn

from roiserve.models.calibration import Calibration
from roiserve.models.frozen.cudnn import CudnnConv
from roiserve.models.frozen.int8 import Int8Conv
from roiserve.models.frozen.onednn import OneDnnConv
from roiserve.models.layers import Conv


def has_onednn() -> bool:
    return platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()


def freeze(
    module: nn.Module,
    device: torch.device,
    dtype: torch.dtype,
    *,
    int8: Calibration | None = None,
    cudnn_fusion: bool = False,
) -> None:
    """Puts a module, in place, into its fastest form for inference. It cannot be trained after."""
    module.eval().requires_grad_(False)
    module.to(device)
    for parameter in module.parameters():  # buffers hold box geometry, which stays float32
        layout = torch.channels_last if parameter.ndim == 4 else torch.preserve_format
        parameter.data = parameter.data.to(dtype, memory_format=layout)
    for name, conv in list(module.named_modules()):
        if not isinstance(conv, Conv):
            continue
        if int8 and name in int8:
            module.set_submodule(name, Int8Conv(conv, int8[name]))
        elif device.type == "cpu" and _onednn_handles(dtype):
            module.set_submodule(name, OneDnnConv(conv))
        elif cudnn_fusion and conv.relu and not conv.leak:
            module.set_submodule(name, CudnnConv(conv))


def _onednn_handles(dtype: torch.dtype) -> bool:
    return has_onednn() and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
