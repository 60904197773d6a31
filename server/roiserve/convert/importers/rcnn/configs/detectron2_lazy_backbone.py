"""Translates a LazyConfig's ResNet and feature pyramid."""

from typing import Any

from roiserve.convert.importers.rcnn.configs.detectron2 import (
    NO_PYRAMID,
    PYRAMID,
    RETINANET_PYRAMID,
    STAGES,
)
from roiserve.convert.importers.rcnn.configs.detectron2_lazy_parts import (
    Call,
    Translation,
    short_name,
)
from roiserve.convert.importers.rcnn.configs.node import NonEmptyNames, UnsupportedSettingError
from roiserve.spec.common import Count

_RESNETS = "MODEL.RESNETS"
_BASIC, _BOTTLENECK, _DEFORMABLE = "BasicBlock", "BottleneckBlock", "DeformBottleneckBlock"
_BLOCKS_BY_DEPTH = {
    18: [2, 2, 2, 2],
    34: [3, 4, 6, 3],
    50: [3, 4, 6, 3],
    101: [3, 4, 23, 3],
    152: [3, 8, 36, 3],
}


def translate_backbone(model: Call, yacs: Translation) -> None:
    """One that we cannot build gets a name that the yacs reader does not know."""
    model.call("backbone").require("square_pad", 0, cause="padding to a square")
    try:
        with model.call("backbone", "FPN", "ResNet") as backbone:
            if backbone.target == "FPN":
                name = _translate_pyramid(backbone, yacs)
            else:
                name = NO_PYRAMID
                _translate_resnet(backbone, yacs)
        yacs.put("MODEL.BACKBONE.NAME", name, backbone.name("_target_"))
    except UnsupportedSettingError as error:
        yacs.put("MODEL.BACKBONE.NAME", error.value, error.key)


def translate_res5_head(heads: Call, yacs: Translation) -> None:
    """C4's box head is the ResNet's last stage."""
    with heads.call("res5", "make_stage") as stage:
        _require_strides(stage, 2)
        stage.require("dilation", 1)
        _block_class(stage, _BASIC, _BOTTLENECK)
        _translate_blocks(stage, yacs)


def _translate_pyramid(pyramid: Call, yacs: Translation) -> str:
    with pyramid.call("bottom_up", "ResNet") as resnet:
        _translate_resnet(resnet, yacs)
    yacs.copy("MODEL.FPN.IN_FEATURES", pyramid, "in_features")
    yacs.copy("MODEL.FPN.FUSE_TYPE", pyramid, "fuse_type", "sum")
    yacs.copy_norm("MODEL.FPN.NORM", "backbone.pyramid_norm_groups", pyramid, "norm", "")
    pyramid.ignore("out_channels", "square_pad")
    with pyramid.call("top_block", "LastLevelMaxPool", "LastLevelP6P7") as top:
        if top.target == "LastLevelMaxPool":
            return PYRAMID
        source = "trunk" if top.require("in_feature", "res5", "p5") == "res5" else "output"
        yacs.put("backbone.extra_levels.source", source, top.name("in_feature"))
        top.ignore("*_channels")
        return RETINANET_PYRAMID


def _translate_resnet(resnet: Call, yacs: Translation) -> None:
    with resnet.call("stem", "BasicStem") as stem:
        yacs.copy(f"{_RESNETS}.STEM_OUT_CHANNELS", stem, "out_channels", 64)
        yacs.copy_norm(f"{_RESNETS}.NORM", "backbone.norm_groups", stem, "norm", "BN")
        yacs.put("frozen_norms", stem.raw("norm") == "FrozenBN", stem.name("norm"))
        stem.ignore("in_channels")
    is_list = isinstance(resnet.raw("stages"), list)
    blocks = (_translate_listed_stages if is_list else _translate_default_stages)(resnet, yacs)
    outputs = [STAGES[len(blocks) - 1]]
    if "out_features" in resnet:
        outputs = resnet.get("out_features", outputs, NonEmptyNames)
    if not set(outputs) <= set(STAGES[: len(blocks)]):
        raise UnsupportedSettingError(resnet.name("out_features"), outputs)
    yacs.put(f"{_RESNETS}.OUT_FEATURES", outputs, resnet.name("out_features"))
    kept = blocks[: STAGES.index(max(outputs)) + 1]  # it drops the stages after its last output
    deformable = [block == _DEFORMABLE for block in kept]
    yacs.put(f"{_RESNETS}.DEFORM_ON_PER_STAGE", deformable, resnet.name("stages"))
    resnet.ignore("freeze_at")


def _translate_default_stages(resnet: Call, yacs: Translation) -> list[str]:
    """Returns the class of each stage's blocks."""
    with resnet.call("stages", "make_default_stages") as stages:
        depth = yacs.copy(f"{_RESNETS}.DEPTH", stages, "depth", kind=int)
        block = _BASIC if depth < 50 else _BOTTLENECK
        if "block_class" in stages:
            block = _block_class(stages, block, _DEFORMABLE)
        stages.require("dilation", 1)
        _translate_blocks(stages, yacs)
    return [block] * len(STAGES)


def _translate_listed_stages(resnet: Call, yacs: Translation) -> list[str]:
    """The same for a list with a call for each stage."""
    blocks, counts = [], []
    stages = resnet.calls("stages", "make_stage")
    for number, stage in enumerate(stages, 2):
        with stage:
            if number == 5:
                dilation = yacs.copy(f"{_RESNETS}.RES5_DILATION", stage, "dilation", 1)
            else:
                dilation = stage.require("dilation", 1)
            keeps_size = number == 2 or dilation != 1
            counts.append(_require_strides(stage, 1 if keeps_size else 2))
            blocks.append(_block_class(stage, _BASIC, _BOTTLENECK, _DEFORMABLE))
            _translate_blocks(stage, yacs, is_strided=not keeps_size)
    for depth, usual_counts in _BLOCKS_BY_DEPTH.items():
        if usual_counts[: len(stages)] == counts and (depth < 50) == (_BASIC in blocks):
            yacs.put(f"{_RESNETS}.DEPTH", depth, resnet.name("stages"))
            return blocks
    raise UnsupportedSettingError(resnet.name("stages[*].num_blocks"), counts)


def _block_class(stage: Call, *allowed: str) -> Any:
    if (block := short_name(stage.required("block_class"))) not in allowed:
        raise UnsupportedSettingError(stage.name("block_class"), block)
    return block


def _require_strides(stage: Call, stride: int) -> int:
    """Requires that the first block alone has the stage's stride. Returns the number of blocks."""
    count: int = stage.get("num_blocks", stage.required("num_blocks"), Count)
    key = stage.first_alias("stride_per_block", "stride")
    strides = stage.raw(key) if key == "stride_per_block" else [stage.raw(key)] * count
    if (strides or [1] * count) != [stride] + [1] * (count - 1):
        raise UnsupportedSettingError(stage.name(key), stage.raw(key))
    return count


def _translate_blocks(stage: Call, yacs: Translation, is_strided: bool = True) -> None:
    """The arguments that a stage passes on to its blocks. Every stage must have the same."""
    yacs.copy_norm(f"{_RESNETS}.NORM", "backbone.norm_groups", stage, "norm", "BN")
    yacs.copy(f"{_RESNETS}.NUM_GROUPS", stage, "num_groups", 1)
    if is_strided:
        yacs.copy(f"{_RESNETS}.STRIDE_IN_1X1", stage, "stride_in_1x1", False)
    stage.ignore("stride_in_1x1", "*_channels", "deform_modulated", "deform_num_groups")
