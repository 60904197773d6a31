"""`Conv` with a ReLU, as one cuDNN kernel."""

import torch
from torch import Tensor, nn

from roiserve.models.layers import Conv


class CudnnConv(nn.Module):
    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self._weight = conv.weight.data
        self._rest = (conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        input = input.contiguous(memory_format=torch.channels_last)
        if residual is None:
            return torch.cudnn_convolution_relu(input, self._weight, *self._rest)  # type: ignore[arg-type]
        return torch.cudnn_convolution_add_relu(input, self._weight, residual, 1.0, *self._rest)  # type: ignore[arg-type]
