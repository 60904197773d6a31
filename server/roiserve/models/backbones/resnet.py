"""ResNet (He et al., 2016) and ResNeXt (Xie et al., 2017).

Batch normalisation is folded into the convolutions.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import cast

from torch import Tensor, nn

from roiserve.models.backbones.base import Shapes, ShapeSpec, TrunkEntry
from roiserve.models.layers.conv import Conv, Int8Mode, with_group_norm
from roiserve.spec import BackboneSpec

BLOCKS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
WITH_BASIC_BLOCKS = ("resnet18", "resnet34")
_RESNET_50 = BackboneSpec(trunk="resnet50", stride_in_1x1=False)


class _Block(nn.Module):
    """A residual block, which makes its layers by the backbone's settings."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self._norm_groups = spec.norm_groups

    def _conv(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
    ) -> nn.Module:
        conv = Conv(
            inputs,
            outputs,
            kernel,
            stride,
            groups=groups,
            relu=True,
            int8=Int8Mode.INPUT_AND_OUTPUT,
        )
        return with_group_norm(conv, self._norm_groups)

    def _shortcut(self, inputs: int, outputs: int, stride: int) -> nn.Module:
        if inputs == outputs:
            return nn.Identity()
        return with_group_norm(
            Conv(inputs, outputs, 1, stride, int8=Int8Mode.INPUT_AND_OUTPUT), self._norm_groups
        )


class _BasicBlock(_Block):
    def __init__(self, inputs: int, outputs: int, stride: int, spec: BackboneSpec) -> None:
        super().__init__(spec)
        self.conv1 = self._conv(inputs, outputs, 3, stride)
        self.conv2 = self._conv(outputs, outputs, 3)
        self.downsample = self._shortcut(inputs, outputs, stride)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.conv2(self.conv1(input), self.downsample(input))
        return output


class _Bottleneck(_Block):
    def __init__(self, inputs: int, outputs: int, stride: int, spec: BackboneSpec) -> None:
        super().__init__(spec)
        width = spec.groups * spec.width_per_group * outputs // 256
        first_stride, second_stride = (stride, 1) if spec.stride_in_1x1 else (1, stride)
        self.conv1 = self._conv(inputs, width, 1, first_stride)
        self.conv2 = self._conv(width, width, 3, second_stride, spec.groups)
        self.conv3 = self._conv(width, outputs, 1)
        self.downsample = self._shortcut(inputs, outputs, stride)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.conv3(self.conv2(self.conv1(input)), self.downsample(input))
        return output


class StemPool(nn.MaxPool2d):
    def __init__(self) -> None:
        super().__init__(3, stride=2, padding=1)


class ResNet(nn.Module):
    """Pixels [N, 3, H, W] to C2, C3, C4 and C5, which `maps` describes."""

    STRIDE = 32

    def __init__(self, spec: BackboneSpec = _RESNET_50) -> None:
        super().__init__()
        block = _BasicBlock if spec.trunk in WITH_BASIC_BLOCKS else _Bottleneck
        self.maps = _stage_maps(spec.trunk)
        widths = (64, *(level.channels for level in self.maps))

        def stage(index: int) -> nn.Sequential:
            inputs, outputs = widths[index : index + 2]
            first = block(inputs, outputs, 2 if index else 1, spec)
            others = range(BLOCKS[spec.trunk][index] - 1)
            return nn.Sequential(first, *(block(outputs, outputs, 1, spec) for _ in others))

        self.conv1 = with_group_norm(Conv(3, 64, 7, 2, relu=True), spec.norm_groups)
        self.pool = StemPool()
        self.layer1, self.layer2, self.layer3, self.layer4 = map(stage, range(4))
        # A few channels dwarf the rest around the stem, so that is where rounding costs most.
        for reader in ("layer1.0.conv1", "layer1.0.downsample"):
            for layer in self.get_submodule(reader).modules():
                if isinstance(layer, Conv):
                    layer.int8 = Int8Mode.UNQUANTISED

    def forward(self, pixels: Tensor) -> list[Tensor]:
        levels = [self.pool(self.conv1(pixels))]
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            levels.append(stage(levels[-1]))
        return levels[1:]

    def projection_shortcuts(self) -> Iterator[tuple[Conv, Conv]]:
        """Each shortcut that is a convolution, with the convolution that it is added to."""
        for block in self.modules():
            if isinstance(block, _BasicBlock | _Bottleneck) and isinstance(block.downsample, Conv):
                last = block.conv3 if isinstance(block, _Bottleneck) else block.conv2
                yield block.downsample, cast(Conv, last)

    def torchvision_names(self) -> Iterator[tuple[str, str, str]]:
        """Each convolution's name here, and there, and that of its normalisation there."""
        for name, conv in self.named_modules():
            if isinstance(conv, Conv) and name.endswith("downsample"):
                yield name, f"{name}.0", f"{name}.1"
            elif isinstance(conv, Conv):
                yield name, name, name.replace("conv", "bn")


def _stage_maps(name: str) -> tuple[ShapeSpec, ...]:
    first_width = 64 if name in WITH_BASIC_BLOCKS else 256
    return tuple(ShapeSpec(4 << stage, first_width << stage) for stage in range(4))


def _has_blocks_of(name: str, shapes: Shapes) -> bool:
    block_counts = [0] * 4
    for key in shapes:
        if match := re.match(r"layer([1-4])\.(\d{1,2})\.", key):
            stage, block = int(match[1]) - 1, int(match[2])
            block_counts[stage] = max(block_counts[stage], block + 1)
    has_basic_blocks = "layer1.0.conv3.weight" not in shapes
    return tuple(block_counts) == BLOCKS[name] and has_basic_blocks == (name in WITH_BASIC_BLOCKS)


def _infer_groups(shapes: Shapes) -> dict[str, int]:
    """A ResNeXt's groups, from its first bottleneck. Weights that do not fit are refused later."""
    match shapes.get("layer1.0.conv2.weight"):
        case (width, group_width, _, _) if group_width and "layer1.0.conv3.weight" in shapes:
            return {"groups": max(1, width // group_width), "width_per_group": group_width}
    return {}


RESNETS = {
    name: TrunkEntry(
        build=ResNet,
        maps=_stage_maps(name),
        stem="conv1",
        recognise=partial(_has_blocks_of, name),
        activations_per_pixel=200,
        prefers_winograd=True,
        infer_fields=_infer_groups,
    )
    for name in BLOCKS
}
