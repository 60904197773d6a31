import numpy as np
import torch

from roiserve.core.images import Crop, Size
from roiserve.models.preprocessing.collate import Collator
from roiserve.training.augmentation import AugmentedView, tile_views
from roiserve.training.datasets import LabelledImage, read_dataset
from roiserve.training.mask_targets import mask_target
from testing.triangles import write_triangles


def test_a_views_boxes_and_masks_lie_on_its_pixels(spec, tmp_path):
    images = read_dataset(write_triangles(tmp_path, (300, 220), train=1)).train
    rows = tile_views(images, spec.preprocessing.sizing, 128, cached=False)
    checked = 0
    for view in (view for row in rows for view in row):
        red, green, _ = view.batch(Collator(spec.preprocessing)).pixels[0]
        for index in np.flatnonzero(~view.cropped.crowd):
            box = view.boxes()[index]
            x, y = (torch.linspace(*box[axis::2], 57)[1::2].long() for axis in (0, 1))
            target = mask_target(view, view.cropped.segmentations[index], box)
            assert ((red - green > 2)[y[:, None], x] == (target > 0.5)).float().mean() > 0.85
            checked += 1
    assert checked > 50


def test_a_crop_ignores_slivers_and_learns_what_no_tile_could_show_whole(spec):
    boxes = np.float32(
        [[10, 10, 40, 40], [120, 10, 160, 40], [-900, 50, 900, 70], [200, 0, 220, 9]]
    )
    flags = np.zeros(4, bool)
    whole = LabelledImage(None, Size(999, 999), boxes, tuple("abcd"), flags, flags, (None,) * 4)
    cropped = AugmentedView(whole, spec.preprocessing.sizing, False, Crop(0, 0, 128, 96)).cropped
    assert dict(zip(cropped.labels, cropped.crowd, strict=True)) == {
        "a": False,
        "b": True,
        "c": False,
    }
