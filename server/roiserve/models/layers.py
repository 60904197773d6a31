"""A convolution that knows what follows it, so that the two can run as one kernel."""

import platform
from typing import cast

import torch
from torch import Tensor, nn


class Conv(nn.Conv2d):
    """A square, padded convolution; then a residual sum, if given one; then ReLU, if asked."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, *, relu: bool = False
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2)
        self.relu = relu

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """The caller gives up `residual`: the result may be written over it."""
        output = super().forward(input)
        if residual is not None:
            output += residual
        return output.relu_() if self.relu else output


class _OneDnnConv(nn.Module):
    """`Conv` for inference on a CPU: weights packed once, sum and ReLU inside the kernel."""

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.activation = "relu" if conv.relu else None
        self.weight = conv.weight
        self.bias = conv.bias
        self._packed_by_input: dict[tuple[int, ...], Tensor] = {}
        self._packed_by_layout: dict[bytes, Tensor] = {}

    def _packed_for(self, input: Tensor) -> Tensor:
        """The kernel that oneDNN picks decides the packing, and a wrong one is very slow to undo.

        Packing for a new shape is work that an ordinary convolution does on every call. Many
        shapes lead to the same few layouts, so they share copies.
        """
        key = (*input.shape, torch.get_num_threads())
        if key not in self._packed_by_input:
            packed = torch.ops.mkldnn._reorder_convolution_weight(
                self.weight, *self.geometry, input.shape
            )
            layout = torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._packed_by_input[key] = self._packed_by_layout.setdefault(layout, packed)
        return self._packed_by_input[key]

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        operands = (input, self._packed_for(input), self.bias, *self.geometry)
        if residual is None:
            result = torch.ops.mkldnn._convolution_pointwise(
                *operands, self.activation or "none", [], ""
            )
        else:
            result = torch.ops.mkldnn._convolution_pointwise_.binary(
                residual, *operands, "add", 1.0, self.activation, [], ""
            )
        return cast(Tensor, result)


def _onednn_handles(dtype: torch.dtype) -> bool:
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def freeze(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Puts a module, in place, into its fastest form for inference. It cannot be trained after."""
    module.eval().requires_grad_(False)
    module.to(device)
    for parameter in module.parameters():  # buffers hold box geometry, which stays float32
        layout = torch.channels_last if parameter.ndim == 4 else torch.preserve_format
        parameter.data = parameter.data.to(dtype, memory_format=layout)
    if device.type == "cpu" and _onednn_handles(dtype):
        for parent in list(module.modules()):
            for name, child in parent.named_children():
                if isinstance(child, Conv):
                    setattr(parent, name, _OneDnnConv(child))
