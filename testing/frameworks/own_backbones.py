"""A user's module, which registers a backbone of its own with whichever framework is installed.

Each has the usual weights, so that a trained checkpoint fits it, but computes something else.
"""

from importlib.util import find_spec


def gated(maps):
    return maps * (0.5 + maps.mean((2, 3), keepdim=True).sigmoid())


if find_spec("detectron2"):
    from detectron2.modeling import BACKBONE_REGISTRY
    from detectron2.modeling.backbone.fpn import build_resnet_fpn_backbone

    @BACKBONE_REGISTRY.register()
    def build_gated_backbone(cfg, input_shape):
        backbone = build_resnet_fpn_backbone(cfg, input_shape)
        backbone.bottom_up.res3.register_forward_hook(lambda _, __, maps: gated(maps))
        return backbone

else:
    from mmdet.models import ResNet
    from mmdet.registry import MODELS

    @MODELS.register_module()
    class GatedResNet(ResNet):
        def forward(self, pixels):
            return tuple(map(gated, super().forward(pixels)))
