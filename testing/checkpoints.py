"""A seeded ResNet-18 FPN with small heads, under each source's key names."""

import json
import re
from functools import cache

import torch
from torchvision.models import resnet18

from roiserve.convert.importers.rcnn.configs.node import merge_configs
from testing.peers import seeding
from testing.server_process import roiserve_here

_WIDTH = 32
_LAYERS = {  # torchvision's name, Detectron2's and MMDetection's
    "lateral": (
        "backbone.fpn.inner_blocks.{level}.0",
        "backbone.fpn_lateral{stage}",
        "neck.lateral_convs.{level}.conv",
    ),
    "output": (
        "backbone.fpn.layer_blocks.{level}.0",
        "backbone.fpn_output{stage}",
        "neck.fpn_convs.{level}.conv",
    ),
    "rpn": ("rpn.head.conv.0.0", "proposal_generator.rpn_head.conv", "rpn_head.rpn_conv"),
    "objectness": (
        "rpn.head.cls_logits",
        "proposal_generator.rpn_head.objectness_logits",
        "rpn_head.rpn_cls",
    ),
    "anchor deltas": (
        "rpn.head.bbox_pred",
        "proposal_generator.rpn_head.anchor_deltas",
        "rpn_head.rpn_reg",
    ),
    "fc1": ("roi_heads.box_head.fc6", "roi_heads.box_head.fc1", "roi_head.bbox_head.shared_fcs.0"),
    "fc2": ("roi_heads.box_head.fc7", "roi_heads.box_head.fc2", "roi_head.bbox_head.shared_fcs.1"),
    "logits": (*["roi_heads.box_predictor.cls_score"] * 2, "roi_head.bbox_head.fc_cls"),
    "deltas": (*["roi_heads.box_predictor.bbox_pred"] * 2, "roi_head.bbox_head.fc_reg"),
}
_ORIGINS = ("torchvision", "detectron2", "mmdetection")
DETECTRON2 = {
    "MODEL": {
        "BACKBONE": {"NAME": "build_resnet_fpn_backbone"},
        "FPN": {"IN_FEATURES": ["res2", "res3", "res4", "res5"]},
        "RESNETS": {"DEPTH": 18},
        "ANCHOR_GENERATOR": {"SIZES": [[32], [64], [128], [256], [512]]},
        "RPN": {"IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"]},
        "ROI_HEADS": {"NAME": "StandardROIHeads", "IN_FEATURES": ["p2", "p3", "p4", "p5"]},
        "ROI_BOX_HEAD": {"NAME": "FastRCNNConvFCHead", "POOLER_RESOLUTION": 7},
    }
}


def changed(values, path, value):
    """A configuration with one dotted key set."""
    for key in reversed(path.split(".")):
        value = {key: value}
    return merge_configs(values, value)


def state_dict(origin, classes=2):
    shapes = {}
    for level in range(4):
        for layer, shape in (
            ("lateral", (_WIDTH, 64 << level, 1, 1)),
            ("output", (_WIDTH, _WIDTH, 3, 3)),
        ):
            name = _LAYERS[layer][_ORIGINS.index(origin)]
            shapes[name.format(level=level, stage=level + 2)] = shape
    for layer, shape in {
        "rpn": (_WIDTH, _WIDTH, 3, 3),
        "objectness": (3, _WIDTH, 1, 1),
        "anchor deltas": (12, _WIDTH, 1, 1),
        "fc1": (_WIDTH, _WIDTH * 7 * 7),
        "fc2": (_WIDTH, _WIDTH),
        "logits": (classes + 1, _WIDTH),
        "deltas": (4 * (classes + (origin == "torchvision")), _WIDTH),
    }.items():
        shapes[_LAYERS[layer][_ORIGINS.index(origin)]] = shape
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    trunk = {_trunk_key(key, origin): value for key, value in _trunk().items()}
    return trunk | _seeded(weights | biases)


def _seeded(shapes):
    weights = seeding.seeded_weights(shapes, {})
    return {key: torch.from_numpy(value) for key, value in weights.items()}


@cache
def _trunk():
    with torch.device("meta"):
        tensors = resnet18().state_dict()
    wanted = (key for key in tensors if not re.search(r"^fc|num_batches", key))
    return _seeded({key: tensors[key].shape for key in wanted})


def _trunk_key(key, origin):
    if origin != "detectron2":
        return f"backbone.body.{key}" if origin == "torchvision" else f"backbone.{key}"
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    key = key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    key = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", key)
    return "backbone.bottom_up." + re.sub(r"^conv1", "stem.conv1", key)


def import_saved(folder, checkpoint, *arguments):
    """Saves a checkpoint and imports it. Returns `model.json`, and what was printed."""
    torch.save(checkpoint, folder / "x.pth")
    printed = roiserve_here("import", folder / "x.pth", *arguments, "--out", folder / "out")
    return json.loads((folder / "out/model.json").read_text()), printed
