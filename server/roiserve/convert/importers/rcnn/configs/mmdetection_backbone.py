"""The backbone and the neck in an MMDetection configuration."""

from roiserve.convert.importers.rcnn.configs.mmdetection_parts import read_norm, require_type
from roiserve.convert.importers.rcnn.configs.mmdetection_staged import STAGED_READERS
from roiserve.convert.importers.rcnn.configs.node import ConfigNode, UnsupportedSettingError
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.spec.backbone import NO_NECK

_EXTRA_SOURCES = {"on_input": "trunk", "on_lateral": "lateral", "on_output": "output"}


def read_backbone_and_neck(model: ConfigNode, settings: ImportSettings) -> None:
    backbone = model.child("backbone")
    kind = require_type(backbone, "ResNet", "ResNeXt", *STAGED_READERS, part="backbone")
    stages = STAGED_READERS.get(kind, _read_resnet)(backbone, settings)
    # Each of these lists runs to the last stage. A fragment may leave out the neck that it has.
    outputs = backbone.require("out_indices", *(list(range(i, stages)) for i in range(stages)))
    if "neck" in model or len(outputs) > 1:
        _read_neck(model, len(outputs), settings)
    else:
        settings.read({"neck": NO_NECK}, "backbone")
        settings.expected["neck"] = NO_NECK, backbone.name("out_indices")


def _read_resnet(resnet: ConfigNode, settings: ImportSettings) -> int:
    """Returns the number of its stages."""
    resnet.require("plugins", None, [], cause="an attention block in the backbone")
    stages: int = resnet.require("num_stages", 4, 3)
    dilations = resnet.require("dilations", [1] * stages, [1, 1, 1, 2])
    is_dilated = 2 in dilations
    strides = [1, 2, 2, 1 if is_dilated else 2][:stages]
    if list(resnet.get("strides", [1, 2, 2, 2][:stages], list[int])) != strides:
        raise UnsupportedSettingError(resnet.name("strides"), resnet.raw("strides", [1, 2, 2, 2]))
    resnet.require("deep_stem", False)
    resnet.require("avg_down", False)
    resnet.require("stem_channels", None, 64)
    resnet.require("base_channels", 64)
    norm, groups = read_norm(resnet, settings, default="BatchNorm")
    is_caffe = resnet.require("style", "pytorch", "caffe") == "caffe"
    settings.read({"stride_in_1x1": is_caffe, "norm_groups": groups}, "backbone")
    settings.read({"epsilon": 1e-5})
    deformable_stages = _read_deformable_stages(resnet)
    if "depth" in resnet:
        settings.read({"dilated": is_dilated}, "backbone")
        settings.expected |= {
            "trunk": (f"resnet{resnet.get('depth', 50)}", resnet.name("depth")),
            "groups": (resnet.get("groups", 1), resnet.name("groups")),
            "trunk norm": (norm, resnet.name("norm_cfg")),
            "deformable stages": (deformable_stages, resnet.name("stage_with_dcn")),
        }
    resnet.ignore("frozen_stages", "norm_eval", "with_cp", "zero_init_residual")
    resnet.ignore("in_channels", "base_width")
    return stages


def _read_deformable_stages(resnet: ConfigNode) -> list[int]:
    has_dcn: list[bool] = resnet.get("stage_with_dcn", [], list[bool])
    if "dcn" not in resnet:
        return []
    dcn = resnet.child("dcn")
    require_type(dcn, "DCN", "DCNv2", part="deformable convolution")
    dcn.require("fallback_on_stride", False)
    dcn.ignore("deform_groups", "deformable_groups", "modulated", "im2col_step")
    return [stage for stage, is_deformable in enumerate(has_dcn, 1) if is_deformable]


def _read_neck(model: ConfigNode, inputs: int, settings: ImportSettings) -> None:
    if isinstance(necks := model.raw("neck"), list):
        raise UnsupportedSettingError(
            model.name("neck"), [ConfigNode(one).raw("type") for one in necks], "a second neck"
        )
    neck = model.child("neck")
    kind = require_type(neck, "FPN", "PAFPN", part="neck")
    maps = inputs - neck.require("start_level", *range(inputs))
    neck.require("end_level", -1, inputs - 1)
    neck.require("no_norm_on_lateral", False)
    neck.require("act_cfg", None)
    neck.require("upsample_cfg", {"mode": "nearest"}, {"mode": "nearest", "scale_factor": 2})
    settings.read({"pyramid_norm_groups": read_norm(neck, settings)[1]}, "backbone")
    neck.ignore("in_channels", "out_channels")

    source = neck.require("add_extra_convs", False, True, *_EXTRA_SOURCES)
    reads_input = neck.get("extra_convs_on_inputs", True)  # version 2's way to say which
    relu = neck.get("relu_before_extra_convs", False)
    if source is True:
        source = "on_input" if reads_input else "on_output"
    if source:
        settings.read({"source": _EXTRA_SOURCES[source], "relu": relu}, "backbone.extra_levels")
    if "num_outs" in neck:
        settings.read({"count": neck.get("num_outs", 5) - maps}, "backbone.extra_levels")
        settings.expected["neck"] = kind.lower(), neck.name("type")
