"""Training on tiles, at another size, with masks, and from a model."""

import json
import logging
import re

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageDraw

from roiserve.convert.export import export_folder
from roiserve.core.errors import DataError
from roiserve.core.images import Crop, DecodeOptions, Size
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode
from roiserve.models.preprocessing.collate import Collator
from roiserve.store.folder import load_model, open_folder
from roiserve.store.hub import load_backbone
from roiserve.training import run
from roiserve.training.augmentation import View, tile_views
from roiserve.training.datasets import LabelledImage, read_dataset
from roiserve.training.finetune import copy_pretrained_weights
from roiserve.training.mask_targets import mask_target
from roiserve.training.object_sizes import report_object_sizes
from roiserve.training.recipe import apply_options, default_spec, untrained_detector
from testing.seeded import LABELS, encode, photo, small_spec, write_model
from testing.server_process import roiserve_here
from testing.squares import write_squares

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.fixture
def train(spec, monkeypatch):
    monkeypatch.setattr(run, "default_spec", lambda *kind: small_spec(spec.backbone, *kind))
    return lambda data, out, **settings: run.train_model(data, out, run.Settings(**settings))


def write_triangles(folder, size, **splits):
    """YOLO polygons: a few red triangles on grey, none of which is its own mirror image."""
    random = np.random.default_rng(0)
    cells = [(x, y) for x in range(0, size[0] - 70, 70) for y in range(0, size[1] - 70, 70)]
    for split, count in splits.items():
        (folder / split).mkdir(parents=True)
        for index in range(count):
            image, lines = Image.new("RGB", size, "grey"), []
            for cell in random.permutation(cells)[:5]:
                (x, y), side = cell + random.integers(20, size=2), random.integers(35, 50)
                corners = np.array([(x, y), (x, y + side), (x + side, y + side)])
                ImageDraw.Draw(image).polygon(corners.ravel().tolist(), "red")
                lines.append(" ".join(map(str, [0, *((corners + 0.5) / size).ravel()])))
            image.save(folder / split / f"{index}.png")
            (folder / split / f"{index}.txt").write_text("\n".join(lines))
    (folder / "classes.txt").write_text("sail")
    return folder


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_masks_are_learnt_on_tiles_and_a_finished_run_goes_on(train, tmp_path, caplog, device):
    data, out = write_triangles(tmp_path / "data", (300, 220), train=4, test=3), tmp_path / "model"
    (data / "train/0.png").write_bytes((data / "train/0.png").read_bytes()[:-200])
    with caplog.at_level(logging.INFO, "roiserve"):
        train(data, out, tile=128, masks=True, epochs=12, device=device)
    for line in ("0.png: left out, since", "tiles of 3 photos", "Calibrating on"):
        assert line in caplog.text
    model = load_model(str(out))
    assert (model.spec.format_version, model.spec.tile, bool(model.calibration)) == (2, 128, True)
    report = json.loads(roiserve_here("eval", out, data, "--json"))
    assert report["map"] > 80
    assert report["mask"]["map"] > 40  # a filled box would score 0

    train(data, tmp_path / "more", start=str(out), epochs=1, device=device)
    assert open_folder(str(tmp_path / "more")).spec == model.spec
    assert json.loads(roiserve_here("eval", tmp_path / "more", data, "--json"))["mask"]["map"] > 40


def test_a_folder_records_its_bands_and_range_and_is_run_with_them(train, tmp_path, caplog):
    """Float scenes of five bands must teach and score as the 8-bit photos that they hold do."""
    photos, scenes = (write_triangles(tmp_path / one, (150, 100), train=2) for one in "ab")
    for path in scenes.glob("train/*.png"):
        colours = np.asarray(Image.open(path), np.float32) / 256
        samples = np.dstack([colours[::-1, :, :2], colours[..., ::-1]])
        layout = {"photometric": "minisblack", "planarconfig": "contig"}
        tifffile.imwrite(path.with_suffix(".tif"), samples, **layout)
        path.unlink()
    options = DecodeOptions(bands=(5, 4, 3), range=(0, 255 / 256))
    train(photos, plain := tmp_path / "plain", epochs=1, tile=128)
    train(scenes, banded := tmp_path / "banded", epochs=1, tile=128, decode_options=options)
    assert load_model(str(banded)).spec.decode_options == options
    assert load_model(str(banded)).digest == load_model(str(plain)).digest
    assert "left out" not in caplog.text  # of training or of calibration
    assert "bands" not in (plain / "model.json").read_text()

    def report(*arguments):
        return roiserve_here("eval", *arguments, "--json", "--precision=fp32")

    assert report(banded, scenes) == report(plain, photos)
    flags = ("--bands=5,4,3", f"--range=0,{255 / 256}")
    assert report(plain, scenes, "--tile=0", *flags) == report(plain, photos, "--tile=0")


def test_a_light_mask_head_gives_the_same_masks_in_onnx_runtime(spec, tmp_path):
    folder = write_model(tmp_path / "it", apply_options(spec, None, None, masks=True))
    export_folder(open_folder(str(folder)), tmp_path / "exported")
    results = []
    for name in ("torch", "onnxruntime"):
        engine = open_engine(str(tmp_path / "exported"), "cpu", PlanOptions(name, "fp32"))
        results += engine.run([decode(encode(photo(160, 120)), engine.sizing)]).instances
    ours, theirs = (one[:5].extras["masks"] for one in results)
    assert ours.shape == (5, 28, 28)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_views_boxes_and_masks_lie_on_its_pixels(spec, tmp_path):
    photos = read_dataset(write_triangles(tmp_path, (300, 220), train=1)).train
    rows = tile_views(photos, spec.preprocessing.sizing, 128, cached=False)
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
    cropped = View(whole, spec.preprocessing.sizing, False, Crop(0, 0, 128, 96)).cropped
    assert dict(zip(cropped.labels, cropped.crowd, strict=True)) == {
        "a": False,
        "b": True,
        "c": False,
    }


@pytest.mark.parametrize(
    ("size", "side", "tile", "message"),
    [
        ((3000, 4000), 60, None, "the median object is 9 pixels across.*Try --tile 576"),
        ((3000, 4000), 20, 576, "is 20 pixels across.*Try --tile 288"),
        ((8000, 12000), 4, None, "Try --tile 320"),  # any smaller would give too many tiles
        ((448, 576), 22, None, "is 22 pixels across.*Try --size 1056"),
        ((3000, 4000), 60, 576, "is 60 pixels across, and a tenth are under 60\n$"),
    ],
)
def test_small_objects_are_pointed_out_with_a_flag(caplog, size, side, tile, message):
    flags = np.zeros(1, bool)
    one = LabelledImage(None, Size(*size), np.float32([[0, 0, side, side]]), ("a",), flags, flags)
    with caplog.at_level(logging.INFO, "roiserve"):
        report_object_sizes([one], apply_options(default_spec(["a"]), None, tile, None))
    assert re.search(message, caplog.text, re.DOTALL)


@pytest.mark.parametrize(
    ("size", "tile", "sides"),
    [
        (None, None, (448, 576)),
        (900, None, (700, 900)),
        (None, 900, (700, 900)),
        (288, 900, (224, 288)),
    ],
)
def test_the_input_has_the_size_asked_for_or_else_does_not_shrink_a_tile(size, tile, sides):
    spec = apply_options(default_spec(["a"]), size, tile, None)
    assert (spec.preprocessing.sizing.largest, spec.format_version) == (sides, 2 if tile else 1)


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


def test_a_run_from_a_trained_backbone_keeps_it(train, tmp_path):
    data = write_squares(tmp_path / "data", train=3)
    train(data, tmp_path / "first", epochs=1, train_backbone=True)
    train(data, tmp_path / "second", epochs=1, start=str(tmp_path / "first"))
    first, second = (
        load_model(str(tmp_path / name)).detector.backbone.trunk.state_dict()
        for name in ("first", "second")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_what_cannot_be_learnt_is_explained(train, folder_of, tmp_path):
    data, out = write_squares(tmp_path / "data", train=3), tmp_path / "out"
    with pytest.raises(DataError, match="no object has a usable mask"):
        train(data, out, masks=True)
    with pytest.raises(DataError, match="is an imported yolov3 model"):
        train(data, out, start=str(folder_of("yolo")))
    with pytest.raises(DataError, match="is rfcn, not faster-rcnn"):
        train(data, out, start=str(folder_of("rfcn")), family="faster-rcnn")


def test_a_truncated_feature_file_is_computed_again(train, tmp_path):
    data, cache = write_squares(tmp_path / "data", train=2), tmp_path / "cache"
    train(data, tmp_path / "first", epochs=1, cache=cache)
    for path, length in zip(sorted(cache.iterdir()), (0, 20, -1), strict=False):
        path.write_bytes(path.read_bytes()[:length])
    train(data, tmp_path / "second", epochs=1, cache=cache)
    first, second = (tmp_path / name / "heads.safetensors" for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()


def test_tiles_that_show_no_object_are_an_error(train, tmp_path):
    Image.new("RGB", (2000, 1500)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.0015 0.002")
    (tmp_path / "classes.txt").write_text("speck")
    with pytest.raises(DataError, match="every object is too small to learn"):
        train(tmp_path, tmp_path / "model", tile=1900, size=128)
