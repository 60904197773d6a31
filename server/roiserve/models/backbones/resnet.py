"""ResNet (He et al., 2016) and ResNeXt (Xie et al., 2017).

Batch normalisation is folded into the convolutions.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from roiserve.models.backbones.base import Shapes, ShapeSpec, TrunkEntry
from roiserve.models.layers.conv import Conv, Int8Mode, with_group_norm
from roiserve.models.layers.deform_conv import DeformConv
from roiserve.spec import BackboneSpec

BLOCKS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
WITH_BASIC_BLOCKS = ("resnet18", "resnet34")
_LAST_STAGE = 4
_RESNET_50 = BackboneSpec(trunk="resnet50", stride_in_1x1=False)


class _Block(nn.Module):
    """A residual block of one stage, which makes its layers by the backbone's settings."""

    def __init__(self, spec: BackboneSpec, stage: int) -> None:
        super().__init__()
        self._norm_groups = spec.norm_groups
        self._dilation = 2 if spec.dilated and stage == _LAST_STAGE else 1

    def _conv(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        *,
        dilation: int = 1,
        groups: int = 1,
        int8: Int8Mode = Int8Mode.INPUT_AND_OUTPUT,
    ) -> nn.Module:
        conv = Conv(
            inputs, outputs, kernel, stride, dilation=dilation, groups=groups, relu=True, int8=int8
        )
        return with_group_norm(conv, self._norm_groups)

    def _shortcut(self, inputs: int, outputs: int, stride: int) -> nn.Module:
        if inputs == outputs:
            return nn.Identity()
        return with_group_norm(
            Conv(inputs, outputs, 1, stride, int8=Int8Mode.INPUT_AND_OUTPUT), self._norm_groups
        )


class _BasicBlock(_Block):
    def __init__(
        self, inputs: int, outputs: int, stride: int, spec: BackboneSpec, stage: int
    ) -> None:
        super().__init__(spec, stage)
        self.conv1 = self._conv(inputs, outputs, 3, stride, dilation=self._dilation)
        self.conv2 = self._conv(outputs, outputs, 3)
        self.downsample = self._shortcut(inputs, outputs, stride)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.conv2(self.conv1(input), self.downsample(input))
        return output


class _Bottleneck(_Block):
    def __init__(
        self, inputs: int, outputs: int, stride: int, spec: BackboneSpec, stage: int
    ) -> None:
        super().__init__(spec, stage)
        width, groups = spec.groups * spec.width_per_group * outputs // 256, spec.groups
        first_stride, second_stride = (stride, 1) if spec.stride_in_1x1 else (1, stride)
        if spec.deformable and stage in spec.deformable.stages:
            self.conv1 = self._conv(inputs, width, 1, first_stride, int8=Int8Mode.INPUT)
            deformable = DeformConv(width, second_stride, self._dilation, groups, spec.deformable)
            self.conv2 = with_group_norm(deformable, spec.norm_groups)
        else:
            self.conv1 = self._conv(inputs, width, 1, first_stride)
            self.conv2 = self._conv(
                width, width, 3, second_stride, dilation=self._dilation, groups=groups
            )
        self.conv3 = self._conv(width, outputs, 1)
        self.downsample = self._shortcut(inputs, outputs, stride)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.conv3(self.conv2(self.conv1(input)), self.downsample(input))
        return output


def resnet_stage(spec: BackboneSpec, stage: int) -> nn.Sequential:
    """The blocks of one stage. The stages count from 1, and the papers call the last res5."""
    block = _BasicBlock if spec.trunk in WITH_BASIC_BLOCKS else _Bottleneck
    inputs = stage_width(spec, stage - 1) if stage > 1 else 64
    outputs = stage_width(spec, stage)
    keeps_stride = stage == 1 or (spec.dilated and stage == _LAST_STAGE)
    first = block(inputs, outputs, 1 if keeps_stride else 2, spec, stage)
    others = range(BLOCKS[spec.trunk][stage - 1] - 1)
    return nn.Sequential(first, *(block(outputs, outputs, 1, spec, stage) for _ in others))


def stage_width(spec: BackboneSpec, stage: int) -> int:
    return (32 if spec.trunk in WITH_BASIC_BLOCKS else 128) << stage


class StemPool(nn.MaxPool2d):
    def __init__(self) -> None:
        super().__init__(3, stride=2, padding=1)


class ResNet(nn.Module):
    """Pixels [N, 3, H, W] to each stage's map, from C2 on, which `maps` describes."""

    STRIDE = 32

    def __init__(self, spec: BackboneSpec = _RESNET_50) -> None:
        super().__init__()
        self.maps = _stage_maps(spec)
        self.conv1 = with_group_norm(Conv(3, 64, 7, 2, relu=True), spec.norm_groups)
        self.pool = StemPool()
        self._stage_names = [f"layer{stage}" for stage in range(1, spec.stages + 1)]
        for stage, name in enumerate(self._stage_names, 1):
            self.add_module(name, resnet_stage(spec, stage))
        # A few channels dwarf the rest around the stem, so that is where rounding costs most.
        for reader in ("layer1.0.conv1", "layer1.0.downsample"):
            for layer in self.get_submodule(reader).modules():
                if isinstance(layer, Conv):
                    layer.int8 = Int8Mode.UNQUANTISED

    def forward(self, pixels: Tensor) -> list[Tensor]:
        levels = [self.pool(self.conv1(pixels))]
        for name in self._stage_names:
            levels.append(self.get_submodule(name)(levels[-1]))
        return levels[1:]

    def torchvision_names(self) -> Iterator[tuple[str, str, str]]:
        """Each convolution's name here, and there, and that of its normalisation there."""
        for name, conv in self.named_modules():
            if isinstance(conv, Conv) and name.endswith("downsample"):
                yield name, f"{name}.0", f"{name}.1"
            elif isinstance(conv, Conv):
                yield name, name, name.replace("conv", "bn")


def projection_shortcuts(network: nn.Module) -> Iterator[tuple[Conv, Conv]]:
    """Each block's shortcut that is a convolution, with the convolution that it is added to."""
    for block in network.modules():
        if isinstance(block, _BasicBlock | _Bottleneck) and isinstance(block.downsample, Conv):
            last = block.conv3 if isinstance(block, _Bottleneck) else block.conv2
            yield block.downsample, cast(Conv, last)


def _stage_maps(spec: BackboneSpec) -> tuple[ShapeSpec, ...]:
    strides = (4, 8, 16, 16 if spec.dilated else 32)[: spec.stages]
    return tuple(
        ShapeSpec(stride, stage_width(spec, stage)) for stage, stride in enumerate(strides, 1)
    )


def _count_blocks(shapes: Shapes) -> tuple[int, ...]:
    """The blocks in each stage, without the last stage if that has none."""
    counts = [0] * _LAST_STAGE
    for key in shapes:
        if match := re.match(r"layer([1-4])\.(\d{1,2})\.", key):
            stage, block = int(match[1]) - 1, int(match[2])
            counts[stage] = max(counts[stage], block + 1)
    return tuple(counts if counts[-1] else counts[:-1])


def _has_blocks_of(name: str, shapes: Shapes) -> bool:
    counts, has_basic_blocks = _count_blocks(shapes), "layer1.0.conv3.weight" not in shapes
    return counts == BLOCKS[name][: len(counts)] and has_basic_blocks == (name in WITH_BASIC_BLOCKS)


def _infer_fields(shapes: Shapes) -> dict[str, Any]:
    """Weights that do not fit what this finds are refused later."""
    fields = {"stages": len(_count_blocks(shapes)), "deformable": _infer_deformable(shapes)}
    return fields | infer_groups(shapes)


def infer_groups(shapes: Shapes) -> dict[str, int]:
    """A ResNeXt's groups, from its first bottleneck."""
    match shapes.get("layer1.0.conv2.weight"):
        case (width, group_width, _, _) if group_width and "layer1.0.conv3.weight" in shapes:
            return {"groups": max(1, width // group_width), "width_per_group": group_width}
    return {}


def _infer_deformable(shapes: Shapes) -> dict[str, Any] | None:
    keys = {stage: f"layer{stage}.0.conv2.offsets.weight" for stage in range(1, _LAST_STAGE + 1)}
    outputs = {stage: shapes[key][0] for stage, key in keys.items() if shapes.get(key)}
    if not outputs:
        return None
    # Nine samples have two values each, or three. Three groups of two would fit no stage's width.
    values = max(outputs.values()) // 9
    modulated = values % 3 == 0
    groups = values // (3 if modulated else 2)
    return {"stages": tuple(outputs), "offset_groups": groups, "modulated": modulated}


RESNETS = {
    name: TrunkEntry(
        build=ResNet,
        maps=_stage_maps,
        stem="conv1",
        recognise=partial(_has_blocks_of, name),
        activations_per_pixel=200,
        prefers_winograd=True,
        infer_fields=_infer_fields,
    )
    for name in BLOCKS
}
