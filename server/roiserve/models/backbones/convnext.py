"""ConvNeXt (Liu et al., 2022). Each block's layer scale is folded into its last linear layer."""

from functools import partial
from typing import cast

from torch import Tensor, nn

from roiserve.models.backbones.base import Shapes, TrunkEntry
from roiserve.models.backbones.staged import STEM, StagedTrunk, stage_maps
from roiserve.models.layers.conv import Conv
from roiserve.models.layers.tokens import Mlp, as_map, as_tokens, layer_norm
from roiserve.spec import BackboneSpec
from roiserve.spec.backbone import ConvNeXtSpec

_KERNEL_SIDE = 7


class _Block(nn.Module):
    def __init__(self, spec: ConvNeXtSpec, stage: int) -> None:
        super().__init__()
        width = spec.widths[stage]
        self.depthwise = Conv(width, width, _KERNEL_SIDE, groups=width)
        self.norm = layer_norm(width, spec.epsilon)
        self.mlp = Mlp(width, spec.hidden_widths[stage])

    def forward(self, tokens: Tensor) -> Tensor:
        output: Tensor = self.mlp(self.norm(as_tokens(self.depthwise(as_map(tokens)))), tokens)
        return output


class _Downsampling(nn.Module):
    def __init__(self, spec: ConvNeXtSpec, stage: int) -> None:
        super().__init__()
        self.norm = layer_norm(spec.widths[stage - 1], spec.downsample_epsilon)
        self.conv = Conv(spec.widths[stage - 1], spec.widths[stage], 2, 2, padding=0)

    def forward(self, tokens: Tensor) -> Tensor:
        return as_tokens(self.conv(as_map(self.norm(tokens))))


def _build(backbone: BackboneSpec) -> StagedTrunk:
    spec = cast(ConvNeXtSpec, backbone.convnext)

    def blocks(stage: int) -> nn.Module:
        return nn.Sequential(*(_Block(spec, stage) for _ in range(spec.depths[stage])))

    return StagedTrunk(spec, partial(_Downsampling, spec), blocks)


def _is_convnext(shapes: Shapes) -> bool:
    """By a key of torchvision's, or of MMPreTrain's."""
    return "1.0.layer_scale" in shapes or "stages.0.0.pointwise_conv1.weight" in shapes


CONVNEXT = TrunkEntry(
    build=_build,
    maps=lambda backbone: stage_maps(cast(ConvNeXtSpec, backbone.convnext)),
    stem=STEM,
    recognise=_is_convnext,
    activations_per_pixel=280,  # twice what one image takes in ConvNeXt-XL; in -T it takes 98
    prefers_winograd=True,
)
