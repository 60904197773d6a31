"""Detectron2's LazyConfig, from the YAML files that `LazyConfig.save` wrote."""

import copy
import re
import zipfile

import pytest

from roiserve.convert.importers.rcnn.configs.detectron2_lazy import read_lazy_config
from roiserve.convert.importers.rcnn.configs.interpolation import resolve_interpolations
from roiserve.convert.importers.rcnn.configs.loader import load_config
from roiserve.convert.importers.rcnn.configs.node import CodePlaceholder
from roiserve.convert.importers.rcnn.from_file import find_checkpoint
from roiserve.convert.importers.rcnn.settings import ImportOptions, ImportSettings
from roiserve.core.errors import ModelError
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from testing.server_process import roiserve_here
from testing.source_models import (
    PEERS,
    assert_agree_whole,
    photo,
    recorded_answer,
    restore_recorded,
)

RESNET, RPN, HEADS = "model.backbone.bottom_up", "model.proposal_generator", "model.roi_heads"
MAPPER = "dataloader.test.mapper"
RESIZE = f"{MAPPER}.augmentations[0]"
ABSENT = object()
PARTIAL = (
    "!!python/object/apply:functools.partial {{args: [&f !!python/name:torch.nn.modules.{} ''], "
    "state: !!python/tuple [*f, !!python/tuple [{}], {{{}}}, null]}}"
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with zipfile.ZipFile(PEERS / "lazyconfig_new_baseline.zip") as kept:
        folder = tmp_path_factory.mktemp("saved")
        kept.extract("config.yaml", folder)
    return load_config(folder / "config.yaml")


@pytest.fixture
def read(saved, tmp_path):
    """Reads that file with some keys changed. A text that starts with a tag is read as YAML."""

    def read_changed(changes, **flags):
        values = copy.deepcopy(saved)
        for path, value in changes.items():
            *steps, key = (int(x) if x.isdigit() else x for x in re.findall(r"\w+", path))
            holder = values
            for step in steps:
                holder = holder[step]
            if isinstance(value, str) and value.startswith("!!"):
                (tmp_path / "value.yaml").write_text(f"value: {value}")
                value = load_config(tmp_path / "value.yaml")["value"]
            holder[key] = copy.deepcopy(value)
            if value is ABSENT:
                del holder[key]
        read_lazy_config(values, settings := ImportSettings(ImportOptions(**flags)))
        return settings

    return read_changed


def call(target, **arguments):
    return {"_target_": f"detectron2.modeling.{target}", **arguments}


def stage(blocks, stride, block="BottleneckBlock", **arguments):
    return call(
        "ResNet.make_stage",
        block_class=CodePlaceholder(f"name:detectron2.modeling.backbone.resnet.{block}"),
        num_blocks=blocks,
        stride_per_block=[stride] + [1] * (blocks - 1),
        **arguments,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("new_baseline", "Mask R-CNN"), ("retinanet", "RetinaNet")]
)
def test_it_gives_detectron2s_answers(tmp_path, caplog, name, kind):
    answers = restore_recorded(f"lazyconfig_{name}", tmp_path)
    printed = roiserve_here("import", tmp_path, "--out", tmp_path / "out")
    assert f"Detectron2's {kind}, on resnet18." in printed
    assert "guessed" not in printed
    assert "warning" not in caplog.text
    assert ("box_head.conv_norm is code" in printed) == (name == "new_baseline")
    engine = open_engine(str(tmp_path / "out"), "cpu", PlanOptions("torch", "fp32"))
    for size, answer in answers.items():
        assert_agree_whole(engine, photo(*size), recorded_answer(answer, size, engine.spec))


@pytest.mark.slow
def test_what_only_the_weights_show_to_be_wrong(tmp_path):
    restore_recorded("detectron2_mask_group_norm", tmp_path)
    with zipfile.ZipFile(PEERS / "lazyconfig_new_baseline.zip") as kept:
        kept.extract("config.yaml", tmp_path)
    with pytest.raises(ModelError, match=r"box_head.conv_norm is code, .* write GN there"):
        roiserve_here("import", tmp_path, "--out", tmp_path / "out")

    restore_recorded("lazyconfig_retinanet", tmp_path)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("strides: [8,", "strides: [4,"))
    with pytest.raises(ModelError, match=r"By model.anchor_generator.strides it has"):
        roiserve_here("import", tmp_path, "--out", tmp_path / "out")

    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match=r"Pass the config.yaml .*LazyConfig.load\('mine.py'\)"):
        roiserve_here("import", tmp_path, tmp_path / "mine.py", "--out", tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_the_pickled_configuration_is_no_checkpoint(tmp_path):
    for name in ("config.yaml.pkl", "model_0004999.pth"):
        (tmp_path / name).touch()
    assert find_checkpoint(tmp_path).name == "model_0004999.pth"


@pytest.mark.parametrize(
    ("key", "value", "setting", "expected"),
    [
        (f"{HEADS}.box_predictor.test_score_thresh", ABSENT, "thresholds.min_score", 0),
        (f"{RESNET}.stages.stride_in_1x1", ABSENT, "backbone.stride_in_1x1", False),
        (f"{RESNET}.stages.stride_in_1x1", True, "backbone.stride_in_1x1", True),
        (f"{RPN}.post_nms_topk", [7, 9], "proposals.post_nms_top_n", 9),
        (f"{RPN}.min_box_size", 3, "proposals.min_side", 3),
        (f"{HEADS}.box_predictor.use_sigmoid_ce", True, "roi_head.scoring", "sigmoid"),
        (f"{HEADS}.mask_pooler.output_size", [10, 10], "mask_head.bins", 10),
        ("dataloader.train.mapper.image_format", "RGB", "bgr", False),
        (f"{RESIZE}.short_edge_length", [640, 640], "preprocessing.short_side", 640),
        (f"{RESIZE}.short_edge_length", 0, "preprocessing.resizes", False),
        (
            RESIZE,
            "!!python/object:detectron2.data.transforms.augmentation_impl.ResizeShortestEdge {"
            "interp: !!python/object/apply:PIL.Image.Resampling [2], is_range: true, max_size: 900,"
            " sample_style: range, short_edge_length: !!python/tuple [600, 600]}",
            "preprocessing.long_side",
            900,
        ),
        (
            f"{HEADS}.box_head.conv_norm",
            PARTIAL.format("normalization.GroupNorm", 16, ""),
            "roi_head.norm_groups",
            16,
        ),
    ],
)
def test_settings_are_honoured(read, key, value, setting, expected):
    assert read({key: value}).peek(setting) == expected


@pytest.mark.parametrize(
    "target",
    [
        "detectron2.modeling.backbone.resnet.ResNet.make_default_stages",
        "!!python/name:detectron2.modeling.backbone.resnet.make_default_stages ''",
    ],
)
def test_a_target_has_several_spellings(read, target):
    assert read({f"{RESNET}.stages._target_": target}).expected["trunk"][0] == "resnet18"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model._target_", "detectron2.modeling.PanopticFPN"),
        ("model._target_", "mine.GeneralizedRCNN"),
        ("model.new_argument", 1),
        ("model.pixel_mean", "${constants.gone}"),
        ("model.backbone.square_pad", 1024),
        (f"{RPN}.anchor_generator.offset", ABSENT),
        (f"{RPN}.anchor_generator.strides", [4, 8]),
        (f"{RPN}.box2box_transform.scale_clamp", 1.0),
        (f"{RPN}.nms_thresh", "${oc.env:NMS}"),
        (f"{RPN}.pre_nms_topk", 1000),
        (f"{RPN}.pre_nms_topk", ABSENT),
        (f"{RPN}.pre_nms_topk[1]", 10**6),
        (f"{HEADS}._target_", "detectron2.projects.point_rend.StandardROIHeads"),
        (f"{HEADS}.box_in_features", ["p2", "p4"]),
        (f"{HEADS}.box_pooler.scales", [0.5, 0.25, 0.125, 0.0625]),
        (f"{HEADS}.box_pooler.output_size", [7, 14]),
        (f"{HEADS}.box_pooler.pooler_type", "ROIPool"),
        (f"{HEADS}.box_head.conv_norm", "LN"),
        (f"{HEADS}.box_head.conv_norm", PARTIAL.format("batchnorm.BatchNorm2d", "", "eps: 0.01")),
        (f"{HEADS}.box_predictor.test_topk_per_image", -1),
        (f"{MAPPER}._target_", "mine.Mapper"),
        (f"{MAPPER}.image_format", "YUV-BT.601"),
        (f"{RESIZE}._target_", "detectron2.data.transforms.Resize"),
        (f"{RESIZE}.interp", 3),
        (f"{RESIZE}.max_size", ABSENT),
        (f"{RESIZE}.short_edge_length", [640, 800]),
    ],
)
def test_refusals_spell_the_key_as_the_file_does_and_give_a_next_step(read, key, value):
    with pytest.raises(ModelError, match=rf"{re.escape(key)}(\.eps)? is .*\. (To|Pass|If|Write) "):
        read({key: value})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.backbone._target_", "detectron2.modeling.SimpleFeaturePyramid"),
        ("model.backbone.top_block", None),
        (f"{RESNET}._target_", "detectron2.modeling.backbone.RegNet"),
        (f"{RESNET}.stages.dilation", 2),
        (f"{RESNET}.stages.norm", "GN"),
    ],
)
def test_any_other_backbone_is_refused_as_in_a_yacs_file(read, key, value):
    with pytest.raises(ModelError, match=f"its backbone .*{key} is"):
        read({key: value})


def test_flags_stand_in_for_another_mapper(read):
    for mapper in (ABSENT, {"_target_": "mine.Mapper"}):
        settings = read({MAPPER: mapper, "model.input_format": "RGB"}, short_side=9, long_side=10)
        assert (settings.peek("preprocessing.short_side"), settings.peek("bgr")) == (9, False)


def test_a_mask_head_may_be_off_or_unsupported(read):
    disabled = read({f"{HEADS}.mask_in_features": None}).disabled_heads
    assert "mask_in_features is off" in disabled["masks"]
    assert "mask_head.mine is 1" in read({f"{HEADS}.mask_head.mine": 1}).unsupported["masks"]


def test_a_list_of_stages(read):
    stages = [stage(3, 1), stage(4, 2), stage(23, 2, "DeformBottleneckBlock"), stage(3, 2)]
    expected = read({f"{RESNET}.stages": stages}).expected
    assert (expected["trunk"][0], expected["deformable stages"][0]) == ("resnet101", [3])
    for odd in (stage(3, 1), stage(3, 2, stride_in_1x1=True)):
        with pytest.raises(ModelError, match=r"stages\[3\].stride_"):
            read({f"{RESNET}.stages": [*stages[:3], odd]})


def test_a_cascade_has_its_last_stages_thresholds(read, saved):
    heads = saved["model"]["roi_heads"]
    predictors = [
        call(
            "FastRCNNOutputLayers",
            num_classes="${...num_classes}",
            test_nms_thresh=number / 10,
            box2box_transform=call("box_regression.Box2BoxTransform", weights=[number] * 4),
        )
        for number in (1, 2)
    ]
    settings = read(
        {
            f"{HEADS}._target_": "detectron2.modeling.roi_heads.CascadeROIHeads",
            f"{HEADS}.box_heads": [heads["box_head"]] * 2,
            f"{HEADS}.box_predictors": predictors,
            f"{HEADS}.box_head": ABSENT,
            f"{HEADS}.box_predictor": ABSENT,
        }
    )
    assert settings.peek("thresholds.iou_threshold") == 0.2
    assert settings.peek("roi_head.later_delta_weights") == [(2, 2, 2, 2)]


def test_c4s_head_strides_as_its_trunk_does(read, saved):
    heads = saved["model"]["roi_heads"]
    c4 = {
        "model.backbone": saved["model"]["backbone"]["bottom_up"],
        "model.backbone.out_features": ["res4"],
        f"{RPN}.in_features": ["res4"],
        f"{RPN}.anchor_generator.strides": [16],
        HEADS: call(
            "roi_heads.Res5ROIHeads",
            in_features=["res4"],
            pooler=heads["box_pooler"] | {"scales": [1 / 16]},
            res5=stage(3, 2),
            **{key: heads[key] for key in ("num_classes", "box_predictor", "mask_head")},
        ),
    }
    expected = read(c4).expected
    assert expected["res5 head"][0] is expected["masks"][0] is True
    with pytest.raises(ModelError, match=r"differs from model.backbone.stages.stride_in_1x1"):
        read(c4 | {f"{HEADS}.res5.stride_in_1x1": True})


def test_references():
    values = {
        "a": {"b": [1, {"c": "${...d}"}], "d": 2, "e": "${.b[0]}"},
        "through": "${whole.b.1.c}",
        "whole": "${a}",
        "text": "${a.d}/x",
    }
    whole = {"b": [1, {"c": 2}], "d": 2, "e": 1}
    expected = {"a": whole, "through": 2, "whole": whole, "text": CodePlaceholder("${a.d}/x")}
    assert resolve_interpolations(values) == expected


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"a": "${b}", "b": "${a}"}, "leads back to itself"),
        ({"a": {"b": "${a}"}}, "leads back to itself"),
        ({f"n{i}": [f"${{n{i + 1}}}"] * 9 for i in range(9)}, "more than 100,000 values"),
    ],
)
def test_references_without_end(values, cause):
    with pytest.raises(ModelError, match=cause):
        resolve_interpolations(values)
