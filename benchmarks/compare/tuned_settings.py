"""Gives a torchvision R-CNN the settings that `roiserve tune` chose, so that rivals have them."""

from typing import Any

from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from roiserve.spec import RcnnSpec


class _CoarseRpn(nn.Module):
    """A proposal network that leaves out the finest levels."""

    def __init__(self, rpn: Any, first_level: int) -> None:
        super().__init__()
        self.rpn, self.first_level = rpn, first_level
        sizes, ratios = rpn.anchor_generator.sizes, rpn.anchor_generator.aspect_ratios
        rpn.anchor_generator = AnchorGenerator(sizes[first_level:], ratios[first_level:])

    def forward(self, images: Any, levels: dict[str, Tensor], targets: None) -> Any:
        return self.rpn(images, dict(list(levels.items())[self.first_level :]), targets)


def with_tuned_settings(model: FasterRCNN, spec: RcnnSpec) -> FasterRCNN:
    """Changes the model in place. Its export drops the levels that nothing reads."""
    sides, removed = spec.preprocessing, spec.backbone.first_map
    model.transform.min_size, model.transform.max_size = (sides.short_side,), sides.long_side
    model.rpn._post_nms_top_n["testing"] = spec.proposals.post_nms_top_n
    model.rpn = _CoarseRpn(model.rpn, removed + spec.proposals.first_level)
    for pooler in filter(None, (model.roi_heads.box_roi_pool, model.roi_heads.mask_roi_pool)):
        pooler.featmap_names = pooler.featmap_names[removed:]
    return model
