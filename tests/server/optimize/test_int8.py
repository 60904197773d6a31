import copy
import shutil
from statistics import mean

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from typer.testing import CliRunner

import roiserve
from roiserve.cli.main import app
from roiserve.convert.calibrate import measure_ranges
from roiserve.core.errors import DataError
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode
from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize import optimize_for_cpu
from roiserve.optimize.calibration import collect_statistics
from roiserve.optimize.int8 import QuantisedTensor, QuantParams
from roiserve.optimize.int8_linear import DynamicInt8Linear, PooledInt8Linear
from roiserve.optimize.int8_pyramid import fpn_activation_range
from roiserve.optimize.sensitivity import measure_sensitivity
from roiserve.store.calibration_file import CalibrationFile, serialise
from roiserve.store.folder import CALIBRATION_FILE, load_model
from roiserve.tuning.precisions import most_sensitive
from testing import seeded, source_models
from testing.environment import ON_X86
from testing.server_process import roiserve_here

pytestmark = [
    pytest.mark.usefixtures("seeded_hub"),
    pytest.mark.skipif(not ON_X86, reason="needs an x86 CPU"),
]


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in range(4):
        seeded.photo(128, 96, seed).save(tmp_path / "photos" / f"{seed}.png")
    return tmp_path / "photos"


def calibrated_copy(source, photos):
    out = photos.with_name("calibrated")
    arguments = ["import", str(source), f"--out={out}", f"--calibrate={photos}"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    return out


@pytest.fixture
def calibrated(model_folder, photos):
    return calibrated_copy(model_folder, photos)


def on_cpu(folder, precision="int8"):
    return open_engine(str(folder), "cpu", PlanOptions(precision=precision))


@torch.inference_mode()
def error_in_int8(folder):
    """In the backbone's maps, on a new photo. Seeded heads have too many ties to judge by."""
    model = load_model(str(folder))
    settings, plain = model.spec.preprocessing, model.detector.eval()
    image = decode(seeded.encode(seeded.photo(128, 96, 7)), settings.sizing)
    pixels, fast = Collator(settings)([image]).pixels, copy.deepcopy(plain)
    optimize_for_cpu(fast, int8=model.calibration)
    exact, near = (tree_leaves(one.backbone(pixels)) for one in (plain, fast))
    if (limits := fpn_activation_range(plain, model.calibration)) is not None:
        near = [
            QuantisedTensor(level, QuantParams.from_range(limits)).dequantise() for level in near
        ]
    return mean(float((a - b).norm() / b.norm()) for a, b in zip(near, exact, strict=True))


@pytest.mark.slow
def test_int8_is_near_float32_and_batch_mates_change_nothing(calibrated):
    engine, image = on_cpu(calibrated), seeded.photo(128, 96, 7)
    assert 0 < error_in_int8(calibrated) < 0.1
    glaring = image.point(lambda tone: 255 * (tone > 128))
    alone, in_company = (
        source_models.answers_of(engine, image, *mates)[0] for mates in ([], [glaring])
    )
    source_models.assert_agree(in_company, alone, engine.spec, at_least=10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "fasterrcnn_mobilenet_v3_large_fpn"])
def test_an_imported_model_runs_in_int8(name, photos, tmp_path):
    roiserve.import_torchvision(
        source_models.torchvision_model(name, **source_models.SMALL), tmp_path / "it"
    )
    folder = calibrated_copy(tmp_path / "it", photos)
    assert 0 < error_in_int8(folder) < 0.1
    assert len(source_models.answers_of(on_cpu(folder), seeded.photo(128, 96))[0]) > 20


@pytest.mark.slow
def test_a_box_head_of_odd_width_runs_in_int8(photos, tmp_path):
    torch.manual_seed(0)
    heads = {"box_head": TwoMLPHead(256 * 7 * 7, 33), "box_predictor": FastRCNNPredictor(33, 8)}
    model = source_models.torchvision_model("resnet18", **source_models.SMALL)
    for name, head in heads.items():
        setattr(model.roi_heads, name, head)
    roiserve.import_torchvision(model, tmp_path / "it")
    folder, image = calibrated_copy(tmp_path / "it", photos), seeded.photo(128, 96)
    best = [
        source_models.answers_of(on_cpu(folder, way), image)[0].scores[0]
        for way in ("int8", "fp32")
    ]
    assert best[0] == pytest.approx(best[1], rel=0.1)
    layers = on_cpu(folder, "int8")._detector.roi_head.hidden
    assert isinstance(layers[0], PooledInt8Linear)
    assert not isinstance(layers[1], DynamicInt8Linear)


@pytest.mark.slow
def test_a_bad_photo_is_named_and_left_out(model_folder, photos, caplog):
    shutil.copy(__file__, photos / "notes.jpg")
    folder = calibrated_copy(model_folder, photos)
    assert load_model(str(folder)).calibration
    assert "notes.jpg: left out, since the data is not an image" in caplog.text
    shutil.rmtree(folder)
    for photo in photos.glob("*.png"):
        photo.unlink()
    with pytest.raises(DataError, match="none of the images"):
        calibrated_copy(model_folder, photos)
    assert [path.name for path in photos.parent.iterdir()] == ["photos"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["maskrcnn_resnet50_fpn_v2", "detectron2_cascade_mask_resnext", "whole"]
)
@torch.inference_mode()
def test_the_heads_in_int8_stay_near_the_plain_ones(name, photos, tmp_path, folder_of):
    if name == "whole":
        source = folder_of(name)
    elif name.startswith("detectron2"):
        source_models.restore_recorded(name, tmp_path)
        roiserve_here(
            "import",
            tmp_path / "model.pth",
            tmp_path / "config.yaml",
            "--out",
            source := tmp_path / "it",
        )
    else:
        model = source_models.torchvision_model(name, **source_models.SMALL)
        roiserve.import_torchvision(model, source := tmp_path / "it")
    model = load_model(str(source))
    settings, plain = model.spec.preprocessing, model.detector.eval()
    images = [decode(path.read_bytes(), settings.sizing) for path in sorted(photos.iterdir())]
    batches = [Collator(settings)([image]) for image in images]
    calibration, fast = collect_statistics(plain, batches), copy.deepcopy(plain)
    optimize_for_cpu(fast, int8=calibration)

    # Both start from the plain pyramid, and take the plain model's boxes.
    batch, quantiser = batches[0], QuantParams.from_range(fpn_activation_range(plain, calibration))
    levels = plain.backbone(batch.pixels)
    in_bytes = [quantiser.quantise(level).values for level in levels]
    proposals = plain.proposals(levels, batch.sizes, batch.pixels.shape[2:])
    kept = plain.suppress(plain.score_regions(levels, batch.sizes, batch.pixels.shape[2:]))

    def outputs(detector, maps):
        anchors = detector.proposals._score_anchors(maps[0], 0, batch.pixels.shape[2:])
        regions = detector.roi_head(maps, proposals, batch.sizes)
        return anchors.logits, anchors.deltas, *regions, detector.masks(maps, kept, None)

    for exact, near in zip(outputs(plain, levels), outputs(fast, in_bytes), strict=True):
        assert 0 < (near - exact).norm() / exact.norm() < 0.15
    assert int(fast(batch).counts) > 0


@pytest.mark.slow
@pytest.mark.hub
def test_leaving_the_sensitive_layers_in_float_rescues_timms_resnet18(tmp_path, monkeypatch):
    monkeypatch.undo()  # for the real hub
    model = source_models.torchvision_model("resnet18", **source_models.SMALL)
    roiserve.import_torchvision(model, folder := tmp_path / "it")
    loaded = load_model(str(folder))
    settings = loaded.spec.preprocessing
    images = [decode(seeded.encode(seeded.photo(128, 96, x)), settings.sizing) for x in range(4)]
    ranges, pixels = measure_ranges(loaded, images), Collator(settings)(images[:2]).pixels
    sensitive = most_sensitive(measure_sensitivity(loaded.detector, ranges, pixels), 0.25)

    def error_without(float_layers):
        kept = {name: value for name, value in ranges.items() if name not in float_layers}
        stored = serialise(
            CalibrationFile(kept, ("int8",), float_layers), loaded.spec, loaded.digest
        )
        (folder / CALIBRATION_FILE).write_bytes(stored)
        assert source_models.answers_of(on_cpu(folder), seeded.photo(128, 96))[0]
        return error_in_int8(folder)

    as_many_others = sorted(ranges.keys() - sensitive)[: len(sensitive)]
    assert error_without(sensitive) < 0.7 * min(error_without(()), error_without(as_many_others))
