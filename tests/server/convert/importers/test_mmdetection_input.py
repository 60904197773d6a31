"""Each step of MMDetection's test pipeline is honoured or refused by name, and flags win."""

import pytest

from roiserve.convert.importers.rcnn.configs.mmdetection import read_mmdetection
from roiserve.convert.importers.rcnn.settings import ImportOptions, ImportSettings
from roiserve.core.errors import ModelError
from testing.checkpoints import import_saved, state_dict
from testing.environment import SHARED

SHARED_CONFIGS = SHARED / "inputs/configs"
LOAD, PACK = {"type": "LoadImageFromFile"}, {"type": "PackDetInputs"}
RESIZE = {"type": "Resize", "scale": (256, 160), "keep_ratio": True}
NORMALIZE = {"type": "Normalize", "mean": [1, 2, 3], "std": [4, 5, 6], "to_rgb": True}
OLD_RESIZE, PAD = {"type": "Resize", "keep_ratio": True}, {"type": "Pad", "size_divisor": 32}
SIDES = {"short_side": 100, "long_side": 200}


def version_3(*steps, load=LOAD, **preprocessor):
    preprocessor |= {"type": "DetDataPreprocessor", "pad_size_divisor": 32}
    dataset = {"pipeline": [load, *steps, PACK]}
    return {"model": {"data_preprocessor": preprocessor}, "test_dataloader": {"dataset": dataset}}


def version_2(*steps, load=LOAD, **scale):
    wrapper = {"type": "MultiScaleFlipAug", "transforms": steps, "img_scale": (256, 160)} | scale
    unused = {"mean": [9, 9, 9], "std": [9, 9, 9]}
    return {"model": {}, "img_norm_cfg": unused, "data": {"test": {"pipeline": [load, wrapper]}}}


def read(config, *names, **flags):
    read_mmdetection(config, settings := ImportSettings(ImportOptions(**flags)))
    return [settings.peek(name if name == "bgr" else f"preprocessing.{name}") for name in names]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (version_3(RESIZE), [[0], [1], True]),
        (version_3(RESIZE, NORMALIZE), [[1, 2, 3], [4, 5, 6], False]),
        (version_3(RESIZE, NORMALIZE | {"to_rgb": False}), [[3, 2, 1], [6, 5, 4], True]),
        (
            version_3(RESIZE, NORMALIZE, mean=[10, 20, 30], std=[2, 3, 4]),
            [[41, 102, 183], [8, 15, 24], False],
        ),
        (  # the second swap undoes the first, so red now meets the last mean and std
            version_3(RESIZE, NORMALIZE, mean=[10, 20, 30], std=[2, 3, 4], bgr_to_rgb=True),
            [[121, 102, 63], [16, 15, 12], True],
        ),
        (version_2(OLD_RESIZE, PAD), [[0], [1], True]),
        (version_2(OLD_RESIZE, NORMALIZE, NORMALIZE, PAD), [[13, 12, 9], [24, 25, 24], True]),
        (
            version_2(OLD_RESIZE, NORMALIZE, PAD, load=LOAD | {"channel_order": "rgb"}),
            [[3, 2, 1], [6, 5, 4], True],
        ),
    ],
)
def test_normalisations_add_up(config, expected):
    assert read(config, "mean", "std", "bgr") == expected


def test_one_number_is_both_sides():
    assert read(version_3(RESIZE | {"scale": 640}), "short_side", "long_side") == [640, 640]


def test_the_pipelines_of_wrapped_data_sets_both_run():
    config = version_3(RESIZE)
    inner = config["test_dataloader"]["dataset"]
    config["test_dataloader"]["dataset"] = {"dataset": inner, "pipeline": [NORMALIZE]}
    assert read(config, "short_side", "std") == [160, [4, 5, 6]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (version_3(RESIZE, {"type": "CLAHE"}), r"pipeline\[2\].type is 'CLAHE'"),
        (version_3(RESIZE, {"type": "RandomFlip", "prob": 0.5}), r"flipping .*\[2\].prob is 0.5"),
        (version_3(RESIZE, PAD), r"padding before .*\[2\].type is 'Pad'"),
        (version_3(NORMALIZE, RESIZE), "resizing after normalisation"),
        (version_3(RESIZE, load=LOAD | {"to_float32": True}), "to_float32 is True"),
        (
            version_3(RESIZE, load=LOAD | {"color_type": "unchanged"}, mean=[9000], std=[99]),
            r"more than 8 bits .*data_preprocessor.mean",
        ),
        (version_3(RESIZE | {"interpolation": "area"}), "interpolation is 'area'"),
        (version_2(OLD_RESIZE, PAD, NORMALIZE), r"after its padding .* is 'Normalize'"),
        (version_2(OLD_RESIZE, NORMALIZE), r"a Pad in data.test.pipeline\[1\].transforms is miss"),
        (version_2(OLD_RESIZE, PAD | {"size": (256, 256)}), "padding to a fixed size"),
        (version_2(OLD_RESIZE, PAD, flip=True), "augmentation at test time"),
    ],
)
def test_other_steps_are_refused_by_name(config, message):
    with pytest.raises(ModelError, match=message):
        read(config, **SIDES)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (version_3(RESIZE, RESIZE), "a second resizing"),
        (version_3(RESIZE | {"keep_ratio": False}), "stretching to a fixed size"),
        (version_3({"type": "Resize", "scale_factor": 2.0, "keep_ratio": True}), "by a factor"),
        (version_3({"type": "FixShapeResize", "width": 9, "height": 9}), "is 'FixShapeResize'"),
        (version_2(OLD_RESIZE, PAD, img_scale=None, scale_factor=0.5), "by a factor"),
        (version_2(OLD_RESIZE, PAD, img_scale=[(9, 8), (7, 6)]), "img_scale is"),
    ],
)
def test_other_sizes_need_both_flags(config, message):
    with pytest.raises(ModelError, match=f"{message}.* pass --short-side and --long-side"):
        read(config, short_side=100)
    assert read(config, *SIDES, **SIDES) == [100, 200]


@pytest.mark.parametrize(
    "config",
    [
        version_3(),
        version_3({"type": "Resize", "scale_factor": 1.0, "keep_ratio": True}),
        version_2(NORMALIZE, PAD),
        version_2(OLD_RESIZE, PAD, img_scale=None, scale_factor=1.0),
    ],
)
def test_a_pipeline_that_keeps_the_size_is_honoured_unless_flags_give_one(config):
    assert read(config, "resizes", *SIDES) == [False, 2048, 2560]
    assert read(config, "resizes", *SIDES, **SIDES) == [None, 100, 200]


@pytest.mark.skipif(not SHARED_CONFIGS.is_dir(), reason="../shared is absent")
class TestSharedConfigs:
    def test_spare_classes(self, tmp_path):
        weights = state_dict("mmdetection", 80)
        fields, _ = import_saved(tmp_path, weights, SHARED_CONFIGS / "spare-classes.py")
        assert fields["labels"][:3] == ["helmet", "vest", "2"]

    @pytest.mark.parametrize(("name", "std"), [("instead", 60), ("twice", 3600)])
    def test_normalize(self, tmp_path, name, std):
        config = SHARED_CONFIGS / f"normalize-{name}.py"
        fields, _ = import_saved(tmp_path, state_dict("mmdetection"), config)
        assert fields["preprocessing"]["std"] == [std] * 3

    def test_overrides_only(self, tmp_path):
        with pytest.raises(ModelError, match=r"only overrides.*_BASE_"):
            import_saved(tmp_path, state_dict("detectron2"), SHARED_CONFIGS / "overrides-only.yaml")

    def test_no_resizing(self, tmp_path):
        arguments = (SHARED_CONFIGS / "no-resizing.yaml", "--short-side=100", "--long-side=200")
        fields, _ = import_saved(tmp_path, state_dict("detectron2"), *arguments)
        assert fields["preprocessing"].items() >= SIDES.items()
