import pytest
import torch

from roiserve.models.preprocessing.collate import Collator
from roiserve.store.hub import load_backbone
from roiserve.training.augmentation import image_views
from roiserve.training.datasets import read_dataset
from roiserve.training.features import FeatureCache, FeatureExtractor
from testing.squares import write_squares

pytestmark = pytest.mark.usefixtures("seeded_hub")


@torch.no_grad()
def test_cached_views_keep_their_features_and_move_their_boxes(spec, tmp_path):
    image = read_dataset(write_squares(tmp_path / "data", train=2)).train[1]
    cache = FeatureCache(tmp_path / "cache", "digest")
    live = FeatureExtractor(Collator(spec.preprocessing), load_backbone(spec.backbone))
    plain, mirrored = image_views(image, spec.preprocessing.sizing)
    assert plain not in cache
    cache.add(plain, live)
    assert mirrored not in cache
    for stored, level in zip(cache.load(plain), live.load(plain), strict=True):
        assert ((stored - level).abs() <= 0.002 * level.amax((2, 3), keepdim=True) + 1e-6).all()
    x1, y1, x2, y2 = image.boxes[0]
    expected = [(160 - x2) * 107 / 160, y1 * 80 / 120, (160 - x1) * 107 / 160, y2 * 80 / 120]
    assert mirrored.boxes()[0].tolist() == pytest.approx(expected, abs=1e-4)
