"""Detectron2's checkpoints, whose configuration is a YAML file."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from roiserve.convert.importers.rcnn.configs.detectron2 import read_detectron2
from roiserve.convert.importers.rcnn.configs.detectron2_lazy import is_lazy_config, read_lazy_config
from roiserve.convert.importers.rcnn.configs.loader import load_config
from roiserve.convert.importers.rcnn.description import FIRST_LATERAL, NECK, TRUNK, Weights
from roiserve.convert.importers.rcnn.refusals import RefusalError
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.convert.importers.rcnn.sources.base import (
    BOX_HEADS,
    KEYPOINT_HEAD,
    MASK_HEADS,
    KeyMapping,
    Source,
    renumber_from,
    renumber_list,
)
from roiserve.convert.importers.rcnn.sources.metadata import find_text
from roiserve.core.errors import ModelError
from roiserve.models.backbones.resnet import infer_groups
from roiserve.spec.coco import COCO_NAMES

_KEY_MAPPING: KeyMapping = {
    r"^backbone(?:\.bottom_up)?\.res(\d)": renumber_from(1, "backbone.trunk.layer{}"),
    r"^backbone(?:\.bottom_up)?\.stem": "backbone.trunk",
    r"^backbone\.bottom_up": "backbone.trunk",
    r"\.shortcut": ".downsample",
    r"\.conv2_offset": ".conv2.offsets",
    r"^backbone\.top_block\.p(\d)": renumber_from(6, "backbone.neck.extra.{}"),
    r"^head\.cls_subnet": "head.class_tower",
    r"^head\.bbox_subnet": "head.box_tower",
    r"^roi_heads\.res5": f"{BOX_HEADS}.0.res5",
    r"^proposal_generator\.rpn_head\.conv\.conv(\d)": r"proposals.hidden.\1",
    r"^proposal_generator\.rpn_head\.conv": "proposals.hidden.0",
    r"^proposal_generator\.rpn_head\.objectness_logits": "proposals.objectness",
    r"^proposal_generator\.rpn_head\.anchor_deltas": "proposals.deltas",
    r"^roi_heads\.box_(?:head|predictor)(?=\.\d)": BOX_HEADS,
    r"^roi_heads\.box_(?:head|predictor)": f"{BOX_HEADS}.0",
    r"(?<=stages\.\d)\.conv(\d+)": renumber_from(1, ".convolutions.{}"),
    r"(?<=stages\.\d)\.fc(\d+)": renumber_from(1, ".hidden.{}"),
    r"\.cls_score": ".logits",
    r"\.bbox_pred": ".deltas",
    r"^roi_heads\.mask_head\.mask_fcn(\d+)": renumber_from(1, MASK_HEADS + ".0.convolutions.{}"),
    r"^roi_heads\.mask_head\.deconv": f"{MASK_HEADS}.0.upsample",
    r"^roi_heads\.mask_head\.predictor": f"{MASK_HEADS}.0.logits",
    r"^roi_heads\.keypoint_head\.conv_fcn(\d+)": renumber_from(
        1, KEYPOINT_HEAD + ".convolutions.{}"
    ),
    r"^roi_heads\.keypoint_head\.score_lowres": f"{KEYPOINT_HEAD}.upsample",
}


class Detectron2(Source):
    origin, title = "detectron2", "Detectron2"
    marker_keys = (
        "proposal_generator.rpn_head.objectness_logits.weight",
        "head.cls_subnet.0.weight",
    )
    key_mapping = _KEY_MAPPING

    def rename_keys(self, keys: Iterable[str]) -> dict[str, str]:
        """A pyramid's layers go by their strides. A tower counts its ReLUs and any norms too."""
        names = super().rename_keys(keys)
        for part in ("lateral", "output"):
            names = renumber_list(names, rf"backbone\.fpn_{part}(\d)", f"{NECK}.{part}.{{}}")
        step = 3 if "head.class_tower.1.weight" in names.values() else 2

        def tower_layer(match: re.Match[str]) -> str:
            convolution, place = divmod(int(match[1]), step)
            return f"{convolution}.norm" if place else str(convolution)

        return {
            key: re.sub(r"(?<=_tower\.)(\d+)", tower_layer, name) for key, name in names.items()
        }

    def find_config(self, checkpoint_path: Path) -> Path | None:
        candidates = map(checkpoint_path.with_name, ("config.yaml", "config.yml"))
        return next(filter(Path.is_file, candidates), None)

    def read_config(self, checkpoint: Any, file: Path | None, settings: ImportSettings) -> bool:
        if not file:
            return False
        if file.suffix.lower() == ".py":
            raise RefusalError(
                "a LazyConfig in Python is code, which is never run",
                "Pass the config.yaml that the trainer wrote beside its checkpoints. To write one, "
                "run this where Detectron2 is: "
                f'LazyConfig.save(LazyConfig.load({file.name!r}), "config.yaml")',
            )
        values = load_config(file)
        (read_lazy_config if is_lazy_config(values) else read_detectron2)(values, settings)
        return True

    def add_defaults(
        self, weights: Weights, state_dict: dict[str, Tensor], settings: ImportSettings
    ) -> Weights:
        _read_buffers(state_dict, settings)
        weights = _add_frozen_statistics(weights, settings)
        if settings.exports_backbone:
            return weights
        if not weights.shapes_in(NECK):  # only a pyramid makes it pad its images
            settings.guess({"preprocessing.canvas_step": 1, "backbone.dilated": True})
        # Its zoo's plain ResNets are Caffe's. The ResNeXt and GroupNorm ones stride as PyTorch's
        # do, but still take BGR.
        has_group_norm = weights.has_group_norm(f"{TRUNK}.conv1")
        is_resnext = infer_groups(weights.shapes_in(TRUNK)).get("groups", 1) > 1
        is_plain = not (has_group_norm or is_resnext)
        is_caffe_style = settings.use("backbone.stride_in_1x1", is_plain)
        settings.guess({"bgr": is_caffe_style or not is_plain})
        if has_group_norm or (is_plain and is_caffe_style):
            settings.guess({"preprocessing.std": (1, 1, 1)})
        return weights

    def model_zoo_class_names(
        self, path: Path, checkpoint: Any, classes: int
    ) -> Sequence[str] | None:
        # That zoo's other data sets have other numbers of classes.
        is_from_zoo = find_text(checkpoint, "__author__") == "Detectron2 Model Zoo"
        return COCO_NAMES if is_from_zoo and classes == len(COCO_NAMES) else None


def _add_frozen_statistics(weights: Weights, settings: ImportSettings) -> Weights:
    """Adds the mean of 0 and the variance of 1 that Detectron2 gives a frozen norm with none.

    Such a layer has GroupNorm's keys. A model with GroupNorm has it in the pyramid too, as a rule.
    """
    in_resnet = (
        name for name in weights.tensors if name.startswith((TRUNK, f"{BOX_HEADS}.0.res5"))
    )
    layers = [name.removesuffix(".norm.weight") for name in in_resnet]
    without_statistics = list(filter(weights.has_group_norm, layers))
    if not without_statistics:
        return weights
    if not settings.use("frozen_norms", not weights.has_group_norm(FIRST_LATERAL)):
        return weights
    tensors, file_keys = dict(weights.tensors), dict(weights.file_keys)
    for layer in without_statistics:
        scale = f"{layer}.norm.weight"
        for statistic, value in (("running_mean", 0), ("running_var", 1)):
            tensors[f"{layer}.norm.{statistic}"] = torch.full_like(tensors[scale], value)
            file_keys[f"{layer}.norm.{statistic}"] = file_keys[scale]
    return Weights(tensors, file_keys)


def _read_buffers(state_dict: dict[str, Tensor], settings: ImportSettings) -> None:
    """Reads the mean and the anchors that older Detectron2 checkpoints have."""
    stated = (settings.peek("bgr"), settings.peek("backbone.stride_in_1x1"), True)
    is_bgr = next(value for value in stated if value is not None)
    for name in ("mean", "std"):
        if (buffer := state_dict.get(f"pixel_{name}")) is not None and buffer.numel():
            values = buffer.flatten().tolist()
            settings.read({name: values[::-1] if is_bgr else values}, "preprocessing")

    keys = sorted(key for key in state_dict if "cell_anchors" in key)
    levels = [state_dict[key].double() for key in keys]
    for key, level in zip(keys, levels, strict=True):
        if level.shape[1:] != (4,) or not len(level):
            raise ModelError(f"{key!r} has the shape {list(level.shape)}, but should hold boxes")
    if sides := [level[:, 2:] - level[:, :2] for level in levels]:
        ratios = [_distinct(level[:, 1] / level[:, 0]) for level in sides]
        sizes = [_distinct(level.prod(1).sqrt()) for level in sides]
        settings.read({"anchor_sizes": sizes, "anchor_ratios": ratios}, "proposals")


def _distinct(values: Tensor) -> list[float]:
    return list(dict.fromkeys(float(f"{value:.5g}") for value in values.tolist()))
