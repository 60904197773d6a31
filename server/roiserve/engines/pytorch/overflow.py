"""Notices on the device when a value has overflowed `fp16`.

An infinity spreads from layer to layer, as infinities and NaN, until something hides it. Selection
drops such scores, a sigmoid saturates, cuDNN's fused ReLU and a deformable convolution turn NaN
into zero, and attention passes over a logit of minus infinity. So it is enough to look at what goes
into those.
"""

import torch
from torch import Tensor, nn

from roiserve.core.errors import PrecisionOverflowError
from roiserve.models.backbones.swin import WindowAttention
from roiserve.models.layers.conv import Conv
from roiserve.models.layers.deform_conv import DeformConv
from roiserve.models.two_stage.instance_heads import PerRoiNetwork
from roiserve.models.yolo.detector import YoloPostprocessor
from roiserve.optimize.fusion import CudnnConv, EpilogueConv


class OverflowCheck:
    """Watches a detector as it runs, and adds a flag to the results that go to the host."""

    def __init__(self, detector: nn.Module, dtype: torch.dtype) -> None:
        self._sums: list[Tensor] = []
        if dtype != torch.float16:  # the other precisions have float32's range
            return
        for name, layer in detector.named_modules():
            if isinstance(layer, CudnnConv | DeformConv | WindowAttention):
                layer.register_forward_pre_hook(lambda _, inputs: self._watch(inputs[0]))
            elif isinstance(layer, YoloPostprocessor):
                layer.register_forward_pre_hook(lambda _, inputs: self._watch(*inputs[0]))
            elif _may_end_a_head(layer) and not name.startswith("backbone."):
                layer.register_forward_hook(lambda _, inputs, output: self._watch(output))

    def _watch(self, *tensors: Tensor) -> None:
        # A float32 sum of halves cannot overflow, so it is finite only if they all are.
        self._sums += [tensor.sum(dtype=torch.float32) for tensor in tensors]

    def begin(self) -> None:
        """Forgets what a pass that failed has left."""
        self._sums = []

    def append_flag(self, packed: Tensor) -> Tensor:
        """Adds a column to results [N, M]. It is not finite if any value since `begin` was not."""
        sums, self._sums = self._sums, []
        flag = torch.stack(sums).sum() if sums else packed.new_zeros(())
        return torch.cat([packed, flag.expand(len(packed), 1)], dim=1)


def require_no_overflow(packed_with_flag: Tensor) -> Tensor:
    """Takes the flag off results that have reached the host."""
    if not packed_with_flag[:, -1].isfinite().all():
        raise PrecisionOverflowError(
            "the model overflowed fp16 on this image. Serving it with --precision fp32 avoids that."
        )
    return packed_with_flag[:, :-1]


def _may_end_a_head(layer: nn.Module) -> bool:
    if isinstance(layer, Conv | EpilogueConv):
        return not layer.relu
    return isinstance(layer, nn.Linear | PerRoiNetwork)
