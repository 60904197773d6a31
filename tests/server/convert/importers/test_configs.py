"""Every setting in a configuration is honoured, or refused by its name. None of it is run."""

import json

import pytest
import torch

from roiserve.convert.importers.rcnn.configs.detectron2 import read_detectron2
from roiserve.convert.importers.rcnn.configs.loader import load_config, parse_stored_config
from roiserve.convert.importers.rcnn.configs.mmdetection import read_mmdetection
from roiserve.convert.importers.rcnn.configs.node import CodePlaceholder
from roiserve.convert.importers.rcnn.description import Weights
from roiserve.convert.importers.rcnn.settings import ImportOptions, ImportSettings
from roiserve.convert.importers.rcnn.sources.detectron2 import Detectron2
from roiserve.convert.importers.rcnn.sources.mmdetection import MMDetection
from roiserve.core.errors import ModelError
from testing.checkpoints import DETECTRON2, changed, import_saved, state_dict
from testing.server_process import roiserve_here as roiserve
from testing.source_models import restore_recorded

VERSION_3 = """
model = dict(
    backbone=dict(depth=50, style='pytorch', frozen_stages=-1),
    data_preprocessor=dict(bgr_to_rgb=False, mean=[1, 2, 3], std=[4, 5, 6]),
    roi_head=dict(bbox_head=dict(bbox_coder=dict(target_stds=[0.5, 0.5, 0.25, 0.25]))),
    rpn_head=dict(anchor_generator=dict(ratios=[1.0, 3.0], scales=[2, 2**3])),
    test_cfg=dict(
        rpn=dict(nms_pre=3000, max_per_img=2000),
        rcnn=dict(score_thr=0.01, nms=dict(type='nms', iou_threshold=0.3), max_per_img=500)))
test_dataloader = dict(dataset=dict(dataset=dict(pipeline=[
    dict(type='LoadImageFromFile'), dict(type='Resize', scale=(640, 480), keep_ratio=True)])))
"""
VERSION_2 = """/home/my work/configs/_base_/model.py
model = dict(type='FasterRCNN', pretrained='resnet50', backbone=dict(style='pytorch'))
test_cfg = dict(
    rpn=dict(nms_across_levels=False, nms_pre=1, nms_post=2000, max_num=2, nms_thr=0.7),
    rcnn=dict(score_thr=0.01, nms=dict(type='nms', iou_thr=0.3), max_per_img=500))
norm = dict(mean=[1, 2, 3], std=[4, 5, 6], to_rgb=False)
data = dict(test=dict(pipeline=[dict(type='MultiScaleFlipAug', img_scale=(640, 480), transforms=[
    dict(type='Resize', keep_ratio=True), dict(type='RandomFlip'), dict(type='Normalize', **norm),
    dict(type='Pad', size_divisor=32), dict(type='Collect', keys=['img'])])]))
configs/mine.py
_base_ = ['_base_/model.py']
model = dict(
    roi_head=dict(bbox_head=dict(bbox_coder=dict(target_stds=[1 / 2, 0.5, 0.25, 0.25]))),
    rpn_head=dict(anchor_generator=dict(ratios=[1.0, 3.0], scales=[2, 8])))
test_cfg = dict(rpn=dict(nms_pre=3000))
"""


@pytest.mark.parametrize("text", [VERSION_2, VERSION_3], ids=["2", "3"])
def test_mmdetections_stored_configuration(text):
    settings = ImportSettings(ImportOptions(long_side=700))
    assert MMDetection().read_config({"meta": {"config": text}}, None, settings)
    expected = {
        "preprocessing.short_side": 480,
        "preprocessing.long_side": 700,
        "preprocessing.mean": [3, 2, 1],
        "preprocessing.std": [6, 5, 4],
        "bgr": True,
        "backbone.stride_in_1x1": False,
        "proposals.anchor_sizes": [[2 * base, 8 * base] for base in (4, 8, 16, 32, 64)],
        "proposals.anchor_ratios": [[1, 3]] * 5,
        "proposals.pre_nms_top_n": 3000,
        "proposals.post_nms_top_n": 2000,
        "roi_head.delta_weights": (2, 2, 4, 4),
        "thresholds.min_score": 0.01,
        "thresholds.iou_threshold": 0.3,
        "thresholds.max_boxes": 500,
    }
    assert {name: settings.use(name, None) for name in expected} == expected
    assert [name for name, one in settings.used.items() if one.basis != "read"] == [
        "preprocessing.long_side"
    ]


@pytest.mark.parametrize(
    ("version", "more", "expected"),
    [
        ("2.9.0+abc", {}, 300),
        ("2.10.0+abc", {}, 400),
        (None, {}, 300),
        (None, {"max_per_img": 500}, 500),
        ("2.0.0", {"max_per_img": 500, "nms": {"iou_threshold": 0.7}}, 500),  # a newer file
    ],
)
def test_the_limit_on_proposals_follows_the_version(version, more, expected):
    rpn = {"nms_post": 300, "max_num": 400} | more
    meta = {"mmdet_version": version, "cfg": {"model": {}, "test_cfg": {"rpn": rpn}}}
    MMDetection().read_config({"meta": meta}, None, settings := ImportSettings(ImportOptions()))
    assert settings.peek("proposals.post_nms_top_n") == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("model = dict(", "never closed"),
        ("for x in y: pass", "cannot be followed"),
        ("_base_ = 'gone.py'", "builds on 'gone.py'"),
        ("\0", "null bytes"),
        ({}, "has no model"),
        ("model = dict(bbox_roi_extractor=dict(out_channels=256))", "MMDetection 1's layout"),
        ("model = dict(rpn_head=dict(anchor_scales=[8]))", "MMDetection 1's layout"),
    ],
)
def test_a_stored_configuration_that_cannot_be_used_stops_the_import(config, cause):
    with pytest.raises(ModelError, match=f"{cause}.* A configuration file, named after"):
        MMDetection().read_config({"meta": {"cfg": config}}, None, ImportSettings(ImportOptions()))


def test_a_file_takes_the_place_of_the_stored_configuration(tmp_path):
    checkpoint = {"meta": {"config": "model = dict("}, "state_dict": state_dict("mmdetection")}
    (tmp_path / "x.py").write_text("model = dict(test_cfg=dict(rcnn=dict(max_per_img=7)))")
    assert import_saved(tmp_path, checkpoint, tmp_path / "x.py")[0]["thresholds"]["max_boxes"] == 7


@pytest.mark.parametrize(
    "norm", ["'torch.nn.BatchNorm2d'", "torch.nn.BatchNorm2d", "SyncBatchNorm", "'FrozenBN'"]
)
def test_a_norm_may_be_named_by_its_class(norm):
    text = f"model = dict(backbone=dict(depth=50, norm_cfg=dict(type={norm})))"
    read_mmdetection(parse_stored_config(text), settings := ImportSettings(ImportOptions()))
    assert settings.expected["trunk norm"][0] == "BatchNorm"


@pytest.mark.parametrize(
    ("role", "flags", "expected"),
    [
        ("teacher", [], "teacher"),
        ("student", [], "student"),
        ("student", ["--weights=state_dict.teacher"], "teacher"),
    ],
)
def test_a_detector_inside_a_wrapper(tmp_path, role, flags, expected):
    config = f"""model = dict(
        type='SoftTeacher',
        detector=dict(type='FasterRCNN', test_cfg=dict(rcnn=dict(max_per_img=7))),
        data_preprocessor=dict(
            type='MultiBranchDataPreprocessor', data_preprocessor=dict(mean=[1] * 3, std=[2] * 3)),
        semi_train_cfg=dict(freeze_teacher=True),
        semi_test_cfg=dict(predict_on='{role}'))"""
    weights = state_dict("mmdetection").items()
    both = {f"{one}.{key}": value for one in ("student", "teacher") for key, value in weights}
    fields, printed = import_saved(tmp_path, {"meta": {"cfg": config}, "state_dict": both}, *flags)
    assert f"This is 'state_dict.{expected}'" in printed
    assert (fields["thresholds"]["max_boxes"], fields["preprocessing"]["std"]) == (7, [2, 2, 2])


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("type", "FCOS", "this kind of detector"),
        ("backbone.dilations", [1, 1, 2, 4], "which is not supported"),
        ("backbone.type", "HRNet", "this kind of backbone"),
        ("backbone.a_new_option", 3, "is 3, which is not supported"),
        ("backbone.norm_cfg.eps", 1e-3, "which is not supported"),
        ("neck.end_level", 2, "which is not supported"),
        ("rpn_head.anchor_generator.type", "LegacyAnchorGenerator", "MMDetection 1's"),
        ("rpn_head.anchor_generator.center_offset", 0.5, "which is not supported"),
        ("rpn_head.anchor_generator.ratios", CodePlaceholder("mine()"), "which is code"),
        ("roi_head.bbox_head.cls_predictor_cfg.type", "MyLinear", "this kind of classifier"),
        ("roi_head.bbox_head.bbox_coder.target_stds", [0, 1, 1, 1], "which is not supported"),
        ("test_cfg.rcnn.nms.type", "nms_match", "this kind of suppression"),
        ("test_cfg.rcnn.max_per_img", "many", "which is not supported"),
    ],
)
def test_mmdetections_settings_are_refused_by_name(key, value, cause):
    values = changed(parse_stored_config(VERSION_3), f"model.{key}", value)
    with pytest.raises(ModelError, match=cause) as refusal:
        read_mmdetection(values, ImportSettings(ImportOptions()))
    assert f"model.{key} is" in str(refusal.value)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("MODEL.META_ARCHITECTURE", "PanopticFPN", "panoptic segmentation"),
        ("MODEL.RPN.IN_FEATURES", ["p3", "p4"], "which is not supported"),
        ("MODEL.RESNETS.RES5_DILATION", 2, "a dilated backbone"),
        ("MODEL.ANCHOR_GENERATOR.OFFSET", 0.5, "which is not supported"),
        ("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIPool", "which is not supported"),
        ("MODEL.ROI_HEADS.NAME", "RROIHeads", "which is not supported"),
    ],
)
def test_detectron2s_settings_are_refused_by_name(key, value, cause):
    with pytest.raises(ModelError, match=cause) as refusal:
        read_detectron2(changed(DETECTRON2, key, value), ImportSettings(ImportOptions()))
    assert f"{key} is" in str(refusal.value)


@pytest.mark.parametrize(
    ("key", "value", "name", "flags"),
    [
        ("INPUT.MIN_SIZE_TEST", -1, "preprocessing.short_side", {"short_side": 9}),
        ("MODEL.PIXEL_STD", CodePlaceholder("eval"), "preprocessing.std", {"std": [9]}),
        (
            "MODEL.ANCHOR_GENERATOR.SIZES",
            CodePlaceholder("x"),
            "proposals.anchor_sizes",
            {"anchor_sizes": [9]},
        ),
        ("MODEL.RPN.PRE_NMS_TOPK_TEST", 10**6, "proposals.pre_nms_top_n", {"proposals": 9}),
        ("model.test_cfg.rpn.nms_pre", -1, "proposals.pre_nms_top_n", {"proposals": 9}),
        ("model.data_preprocessor.mean", CodePlaceholder("x"), "preprocessing.mean", {"mean": [9]}),
        ("model.backbone.norm_cfg.eps", 1e-3, "epsilon", {"epsilon": 1e-3}),
        (
            "model.rpn_head.anchor_generator.scales",
            CodePlaceholder("x"),
            "proposals.anchor_sizes",
            {"anchor_sizes": [9]},
        ),
    ],
)
def test_a_flag_wins_over_an_unsupported_value(key, value, name, flags):
    read = read_detectron2 if key.isupper() else read_mmdetection
    values = changed(DETECTRON2 if key.isupper() else parse_stored_config(VERSION_3), key, value)
    ((flag, given),) = flags.items()
    with pytest.raises(ModelError, match=f"{key} is .* pass --{flag.replace('_', '-')}"):
        read(values, ImportSettings(ImportOptions()))
    read(values, settings := ImportSettings(ImportOptions(**flags)))
    assert settings.peek(name) == given


@pytest.mark.parametrize(
    "overrides",
    [
        {"INPUT": {"MIN_SIZE_TEST": 600}},
        {"MODEL": {"ROI_HEADS": {"NUM_CLASSES": 2}}},
        {"MODEL": {"BACKBONE": {"NAME": "build_resnet_fpn_backbone"}}},
    ],
)
def test_overrides_need_their_base(overrides):
    with pytest.raises(ModelError, match=r"holds only overrides.*_BASE_"):
        read_detectron2(overrides, ImportSettings(ImportOptions()))


def test_detectron2s_unknown_keys_get_a_warning():
    read_detectron2(
        changed(DETECTRON2, "MODEL.RPN.MINE", 1), settings := ImportSettings(ImportOptions())
    )
    assert settings.warnings[0].endswith("are not used: MODEL.RPN.MINE")


def test_a_chain_of_yaml_files(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "base.yaml").write_text(
        f"A: {{B: 1, C: '(1, 2)'}}\nD: !!python/object/apply:open ['{tmp_path}/ran', w]\n"
    )
    text = "\ufeff_BASE_: ../base.yaml\r\nA:\r\n  B: 1e-3\r\nE: !!python/tuple [3]\r\n"
    (tmp_path / "mine/x.yaml").write_text(text, "utf-8")
    expected = {"A": {"B": 0.001, "C": (1, 2)}, "D": CodePlaceholder("object/apply:open"), "E": [3]}
    assert load_config(tmp_path / "mine/x.yaml") == expected
    assert not (tmp_path / "ran").exists()


def test_a_chain_of_python_files(tmp_path):
    (tmp_path / "base.py").write_text(
        "a = dict(b=1, c=dict(d=2), e=dict(f=3))\nsteps = [dict(g=1)]"
    )
    (tmp_path / "x.py").write_text(
        "import os\n_base_ = ['base.py']\n"
        f"ran = open('{tmp_path}/ran', 'w')\nhuge = [0] * 10**12\n"
        "a = dict(b={{_base_.a.c.d}} * -2, e=dict(_delete_=True, h=len('xy')))\n"
        "_base_.steps[0].g = 7\n"
    )
    values = load_config(tmp_path / "x.py")
    assert values["a"] == {"b": -4, "c": {"d": 2}, "e": {"h": 2}}
    assert values["steps"] == [{"g": 7}]
    assert type(values["ran"]) is type(values["huge"]) is CodePlaceholder
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("x.yaml", "_BASE_: x.yaml", "is its own base"),
        ("x.yaml", "_BASE_: gone.yaml", "builds on 'gone.yaml', which is not there"),
        ("x.yaml", "A: [", "cannot read"),
        ("x.yaml", "", "holds no settings"),
        ("x.py", "a = 1\nif a:\n  a = 2", "line 2, 'if a:', cannot be followed"),
    ],
)
def test_files_that_cannot_be_read(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=cause):
        load_config(tmp_path / name)


@pytest.mark.slow
def test_a_configuration_must_fit_the_weights_and_our_heads(tmp_path):
    restore_recorded("detectron2_mask_unusual", tmp_path)
    command = ("import", tmp_path / "model.pth", tmp_path / "x.yaml", "--out", tmp_path / "out")
    (tmp_path / "x.yaml").write_text("_BASE_: config.yaml\nMODEL: {RESNETS: {DEPTH: 101}}")
    with pytest.raises(ModelError, match=r"for other weights. By MODEL.RESNETS.DEPTH"):
        roiserve(*command)
    (tmp_path / "x.yaml").write_text("_BASE_: config.yaml\nMODEL: {ROI_MASK_HEAD: {NAME: Mine}}")
    with pytest.raises(ModelError, match=r"ROI_MASK_HEAD.NAME is 'Mine'.* Pass --boxes-only"):
        roiserve(*command)
    assert "Faster R-CNN" in roiserve(*command, "--boxes-only")
    assert json.loads((tmp_path / "out/model.json").read_text())["mask_head"] is None


def test_detectron2s_buffers():
    anchors = torch.tensor([[-8.0, -2, 8, 2], [-4, -4, 4, 4]])
    buffers = {f"cell_anchors.{level}": anchors * 2**level for level in range(2)}
    buffers["pixel_std"] = torch.tensor([4.0, 5, 6]).view(3, 1, 1)
    Detectron2().add_defaults(Weights({}, {}), buffers, settings := ImportSettings(ImportOptions()))
    assert settings.peek("proposals.anchor_sizes") == [[8], [16]]
    assert settings.peek("proposals.anchor_ratios") == [[0.25, 1]] * 2
    assert settings.peek("preprocessing.std") == [6, 5, 4]
