import pytest
import torch

from roiserve.store.hub import load_backbone
from roiserve.training.losses import Example, image_loss
from roiserve.training.recipe import untrained_detector

pytestmark = pytest.mark.usefixtures("seeded_hub")


def test_nothing_is_learnt_inside_a_crowd(spec):
    trunk = load_backbone(spec.backbone)
    detector, features = untrained_detector(spec, trunk, 0), trunk(torch.randn(1, 3, 96, 128))
    none, everywhere = torch.zeros(0, 4), torch.tensor([[-999.0, -999, 999, 999]])
    example = Example(features, torch.tensor([[96.0, 128]]), none, torch.zeros(0).long(), none)
    assert image_loss(detector, example, torch.Generator()) > 0
    assert image_loss(detector, example._replace(crowds=everywhere), torch.Generator()) == 0
