"""MobileNetV3-Large (Howard et al., 2019): torchvision's layers, with normalisation folded in."""

import torch
from torch import Tensor, nn

from roiserve.models.backbones.base import Shapes, ShapeSpec, TrunkEntry


class MobileNet(nn.Sequential):
    """Pixels [N, 3, H, W] to two maps at stride 32."""

    _FIRST_OUTPUT = 13

    def __init__(self) -> None:
        from torchvision.models import mobilenet_v3_large  # slow to import, and seldom needed

        super().__init__(*mobilenet_v3_large(norm_layer=nn.Identity).features)
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d):
                conv.bias = nn.Parameter(torch.zeros(conv.out_channels))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        levels = []
        for index, layer in enumerate(self):
            pixels = layer(pixels)
            if index in (self._FIRST_OUTPUT, len(self) - 1):
                levels.append(pixels)
        return levels


def _is_mobilenet(shapes: Shapes) -> bool:
    return "16.0.weight" in shapes and not any(name.startswith("17.") for name in shapes)


MOBILENET_V3_LARGE = TrunkEntry(
    build=lambda _: MobileNet(),
    maps=lambda _: (ShapeSpec(32, 160), ShapeSpec(32, 960)),
    stem="0.0",
    recognise=_is_mobilenet,
    activations_per_pixel=50,
    # A convolution and its normalisation are entries 0 and 1 of a `Sequential`.
    key_mapping={r"\.1(?=\.\w+$)": ".0.norm"},
)
