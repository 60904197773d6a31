"""What stands in a neck's place in Faster R-CNN as first published (Ren et al., 2015)."""

from collections.abc import Sequence

from torch import Tensor, nn

from roiserve.models.backbones.base import NeckEntry
from roiserve.models.layers.conv import Dequantise


class LastMap(nn.Module):
    """Gives the trunk's coarsest map, as a pyramid of one level."""

    def __init__(self) -> None:
        super().__init__()
        self.dequantise = Dequantise()

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [self.dequantise(features[-1])]


LAST_MAP = NeckEntry(
    build=lambda trunk_maps, spec: LastMap(),
    maps=lambda trunk_maps, spec: (trunk_maps[-1],),
    recognise=lambda shapes: not shapes,
)
