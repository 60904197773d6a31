"""The frame that Swin and ConvNeXt share: patches of pixels as tokens, and stages of blocks."""

from collections.abc import Callable

from torch import Tensor, nn

from roiserve.models.backbones.base import ShapeSpec
from roiserve.models.layers.conv import Conv
from roiserve.models.layers.tokens import as_map, as_tokens, layer_norm
from roiserve.spec.backbone import StagesSpec

PATCH_SIDE = 4
STEM = "downsample.0.conv"
_LayerOfStage = Callable[[int], nn.Module]


class StagedTrunk(nn.Module):
    """Pixels [N, 3, H, W], whose sides are multiples of 32, to each stage's map.

    `downsample` makes the layer before each stage but the first, and `blocks` makes the stage. Both
    layers take and give tokens [N, H, W, C].
    """

    def __init__(
        self,
        spec: StagesSpec,
        downsample: _LayerOfStage,
        blocks: _LayerOfStage,
        normalises_patches: bool = True,
    ) -> None:
        super().__init__()
        stages = range(len(spec.widths))
        embedding = _PatchEmbedding(spec, normalises_patches)
        self.downsample = nn.ModuleList([embedding, *map(downsample, stages[1:])])
        self.stages = nn.ModuleList(map(blocks, stages))
        self.output_norms = nn.ModuleList(
            layer_norm(spec.widths[stage], spec.epsilon, stage in spec.output_norms)
            for stage in stages
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        tokens, maps = as_tokens(pixels), []
        for downsample, blocks, norm in zip(
            self.downsample, self.stages, self.output_norms, strict=True
        ):
            tokens = blocks(downsample(tokens))
            maps.append(as_map(norm(tokens)))
        return maps


class _PatchEmbedding(nn.Module):
    def __init__(self, spec: StagesSpec, has_norm: bool) -> None:
        super().__init__()
        self.conv = Conv(3, spec.widths[0], PATCH_SIDE, PATCH_SIDE, padding=0)
        self.norm = layer_norm(spec.widths[0], spec.epsilon, has_norm)

    def forward(self, pixels: Tensor) -> Tensor:
        tokens: Tensor = self.norm(as_tokens(self.conv(as_map(pixels))))
        return tokens


def stage_maps(spec: StagesSpec) -> tuple[ShapeSpec, ...]:
    return tuple(ShapeSpec(PATCH_SIDE << stage, width) for stage, width in enumerate(spec.widths))
