"""Deformable convolution (Dai et al., 2017), and its modulated form (Zhu et al., 2019)."""

from torch import Tensor

import roiserve_ops
from roiserve.models.layers.conv import Conv, ReluConv
from roiserve.spec.backbone import DeformableSpec

_KERNEL = 3


class DeformConv(ReluConv):
    """A 3x3 convolution whose samples are each shifted by a learned offset, and then a ReLU."""

    def __init__(
        self, width: int, stride: int, dilation: int, groups: int, settings: DeformableSpec
    ) -> None:
        super().__init__(width, width, _KERNEL, stride, dilation, dilation, groups)
        self.relu, self.modulated = True, settings.modulated
        self._samples = settings.offset_groups * _KERNEL**2
        values_per_sample = 3 if settings.modulated else 2
        outputs = values_per_sample * self._samples
        self.offsets = Conv(width, outputs, _KERNEL, stride, dilation=dilation)

    def forward(self, input: Tensor) -> Tensor:
        offsets, mask = self.predict_offsets(input)
        padding = self.dilation  # which keeps the size, for a 3x3 kernel
        output = roiserve_ops.deform_conv2d(
            input, offsets, self.weight, self.bias, self.stride, padding, self.dilation, mask
        )
        return output.relu_() if self.relu else output

    def predict_offsets(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each sample's y and x, as [N, 2 * samples, H, W], and any weights [N, samples, H, W]."""
        predicted = self.offsets(input)
        offsets, mask_logits = predicted[:, : 2 * self._samples], predicted[:, 2 * self._samples :]
        return offsets, mask_logits.sigmoid() if self.modulated else None
