"""ResNet-50 (He et al., 2016) with its batch normalisation folded into the convolutions."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from roiserve.models.layers import Conv

_NORM_EPSILON = 1e-5


class Features(NamedTuple):
    """The last three stages' outputs for a canvas of H by W."""

    c3: Tensor
    """[N, 512, H/8, W/8]"""
    c4: Tensor
    """[N, 1024, H/16, W/16]"""
    c5: Tensor
    """[N, 2048, H/32, W/32]"""


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = 4 * width
        self.conv1 = Conv(inputs, width, 1, relu=True)
        self.conv2 = Conv(width, width, 3, stride, relu=True)
        self.conv3 = Conv(width, outputs, 1, relu=True)
        self.downsample = Conv(inputs, outputs, 1, stride) if inputs != outputs else nn.Identity()

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.conv3(self.conv2(self.conv1(input)), self.downsample(input))
        return output


def _stage(inputs: int, width: int, blocks: int, stride: int) -> nn.Sequential:
    rest = (Bottleneck(4 * width, width, 1) for _ in range(blocks - 1))
    return nn.Sequential(Bottleneck(inputs, width, stride), *rest)


class ResNet50(nn.Module):
    STRIDE = 32

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = Conv(3, 64, 7, 2, relu=True)
        self.layer1 = _stage(64, 64, blocks=3, stride=1)
        self.layer2 = _stage(256, 128, blocks=4, stride=2)
        self.layer3 = _stage(512, 256, blocks=6, stride=2)
        self.layer4 = _stage(1024, 512, blocks=3, stride=2)

    def forward(self, pixels: Tensor) -> Features:
        c3 = self.layer2(self.layer1(functional.max_pool2d(self.conv1(pixels), 3, 2, 1)))
        c4 = self.layer3(c3)
        return Features(c3, c4, self.layer4(c4))

    @classmethod
    def from_torchvision_weights(cls, weights: Mapping[str, Tensor]) -> "ResNet50":
        """Folds a state dict with torchvision's names. Raises `KeyError` for a missing one."""
        with torch.device("meta"):
            resnet = cls()
        for name, conv in resnet.named_modules():
            if not isinstance(conv, Conv):
                continue
            if name.endswith("downsample"):
                kernel, norm = f"{name}.0", f"{name}.1"
            else:
                kernel, norm = name, name.replace("conv", "bn")
            gain = (
                weights[f"{norm}.weight"] / (weights[f"{norm}.running_var"] + _NORM_EPSILON).sqrt()
            )
            folded = {
                "weight": weights[f"{kernel}.weight"] * gain.view(-1, 1, 1, 1),
                "bias": weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain,
            }
            conv.load_state_dict(folded, assign=True)
        return resnet
