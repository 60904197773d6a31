import pytest
import torch

from roiserve.store.folder import load_model
from roiserve.store.hub import load_backbone
from roiserve.training.finetune import copy_pretrained_weights
from roiserve.training.recipe import untrained_detector
from testing.seeded import LABELS, small_spec

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.mark.parametrize("family", ["rfcn", "deformable-rfcn", "faster-rcnn"])
@torch.no_grad()
def test_shared_classes_keep_their_weights_in_any_order(spec, folder_of, family):
    start, labels = load_model(str(folder_of(family))), ["new", LABELS[2], LABELS[0]]
    detector = untrained_detector(
        small_spec(spec.backbone, labels, family), load_backbone(spec.backbone), 0
    )
    copy_pretrained_weights(detector, labels, start)
    features, boxes = torch.randn(1, 256, 6, 8), torch.tensor([[[10.0, 10, 90, 70]]])
    old, new = (one.roi_head.classify(features, boxes)[0, 0] for one in (start.detector, detector))
    torch.testing.assert_close(new[[0, 2, 3]], old[[0, 3, 1]])
    assert not torch.isclose(new[1], old).any()
