"""Which of a zoo's configurations the importer takes: python -m benchmarks.zoo_coverage CONFIGS

CONFIGS is Detectron2's or MMDetection's `configs` folder. No weights are needed.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import typer

from roiserve.convert.importers.rcnn.configs.detectron2 import read_detectron2
from roiserve.convert.importers.rcnn.configs.loader import load_config
from roiserve.convert.importers.rcnn.configs.mmdetection import read_mmdetection
from roiserve.convert.importers.rcnn.configs.node import UnsupportedSettingError
from roiserve.convert.importers.rcnn.refusals import UnsupportedBackboneError
from roiserve.convert.importers.rcnn.settings import ImportOptions, ImportSettings
from roiserve.core.errors import ModelError

_NOT_MODELS = ("_base_", "common", "quick_schedules", "Base-")
_BUILT_IN, _EXPORTED = "Built in", "Exported backbone"
_EXPORTED_KINDS = {
    "HRNet + HRFPN": "hrnet/cascade-rcnn_hrnetv2p-w18-20e_coco",
    "RegNet + FPN": "regnet/mask-rcnn_regnetx-400MF_fpn_ms-poly-3x_coco",
    "RegNet + DCNv2 + FPN": "regnet/mask-rcnn_regnetx-3.2GF-mdconv-c3-c5_fpn_1x_coco",
    "Res2Net + FPN": "res2net/faster-rcnn_res2net-101_fpn_2x_coco, at depth 50",
    "ResNeSt + FPN": "resnest/faster-rcnn_s50_fpn_syncbn-backbone+head_ms-range-1x_coco",
    "ResNet + ConvWS + FPN": "gn+ws/mask-rcnn_r50_fpn_gn-ws-all_2x_coco",
    "ResNet + ContextBlock + FPN": "gcnet/mask-rcnn_r50-gcb-r16-c3-c5_fpn_1x_coco",
    "ResNet + DCN + ContextBlock + FPN": "gcnet/mask-rcnn_r50-gcb-r16-c3-c5_fpn_1x_coco, with DCN",
    "ResNet + GeneralizedAttention + FPN": (
        "empirical_attention/faster-rcnn_r50-attn1111_fpn_1x_coco"
    ),
    "ResNet + DCN + GeneralizedAttention + FPN": (
        "empirical_attention/faster-rcnn_r50-attn0010-dcn_fpn_1x_coco"
    ),
    "ResNet + FPN + BFP": "libra_rcnn/libra-faster-rcnn_r50_fpn_1x_coco",
    "ResNet + FPG": "fpg/faster-rcnn_r50_fpg-chn128_crop640-50e_coco",
    "DetectoRS_ResNet + ConvAWS + RFP": "detectors/cascade-rcnn_r50-rfp_1x_coco",
    "DetectoRS_ResNet + ConvAWS + SAC + FPN": "detectors/cascade-rcnn_r50-sac_1x_coco",
    "DetectoRS_ResNet + ConvAWS + SAC + RFP": "detectors/detectors_cascade-rcnn_r50_1x_coco",
}
"""The kinds of backbone that count, each with the model that was exported and then compared.

To add one, build it with `testing/peers/zoo.py`, and import that with `--source-python`.
"""


def _is_two_stage(values: dict[str, Any]) -> bool:
    if "MODEL" in values:
        return values["MODEL"].get("META_ARCHITECTURE") in ("GeneralizedRCNN", "PanopticFPN")
    model = values.get("model", {})
    return bool(model.get("detector", model).get("roi_head"))


def _backbone_kind(values: dict[str, Any]) -> str:
    """The classes of a backbone, of its unusual layers and of its necks. A ResNeXt is a ResNet."""
    if "MODEL" in values:
        return str(values["MODEL"]["BACKBONE"]["NAME"])
    model = values["model"].get("detector", values["model"])
    backbone, necks = model["backbone"], model.get("neck") or []
    layers = [backbone.get(key) for key in ("conv_cfg", "dcn", "sac")]
    plugins = [plugin["cfg"] for plugin in backbone.get("plugins") or []]
    parts = [backbone, *layers, *plugins, *(necks if isinstance(necks, list) else [necks])]
    names = (part["type"].replace("ResNeXt", "ResNet") for part in parts if part)
    return " + ".join(dict.fromkeys(names))


def _read(path: Path, values: dict[str, Any], exports_backbone: bool) -> bool:
    """Returns whether all its heads can be imported, and not only the boxes."""
    settings = ImportSettings(ImportOptions(), exports_backbone)
    (read_mmdetection if path.suffix == ".py" else read_detectron2)(values, settings)
    return not any(head in settings.expected for head in settings.unsupported)


def _import_outcome(path: Path) -> str | None:
    """None for a model of another kind."""
    try:
        if not _is_two_stage(values := load_config(path)):
            return None
        try:
            return _BUILT_IN if _read(path, values, exports_backbone=False) else "Boxes only"
        except UnsupportedBackboneError:
            is_whole = _read(path, values, exports_backbone=True)
    except UnsupportedSettingError as error:
        return f"Refused: {error.cause or error.key}"
    except ModelError:
        return "Not read" if "rcnn" in path.name else None
    if (kind := _backbone_kind(values)) not in _EXPORTED_KINDS:
        return f"Not exported: {kind}"
    return _EXPORTED if is_whole else "Boxes only"


def main(configs: Path) -> None:
    suffix = "*.yaml" if any(configs.glob("Base-*.yaml")) else "*.py"
    by_outcome = defaultdict(list)
    for path in sorted(configs.rglob(suffix)):
        parts = path.relative_to(configs).parts
        if not parts[0].startswith(_NOT_MODELS) and (outcome := _import_outcome(path)):
            by_outcome[outcome].append(parts[0])
    if not by_outcome:
        raise typer.BadParameter(f"{configs} is neither zoo's `configs` folder")
    for outcome, folders in sorted(by_outcome.items(), key=lambda item: -len(item[1])):
        print(f"| {outcome} | {len(folders)} | {', '.join(dict.fromkeys(folders))} |")
    built_in, exported = len(by_outcome[_BUILT_IN]), len(by_outcome[_EXPORTED])
    print(f"\nBuilt in: {built_in}. With exported backbones: {built_in + exported}.")


if __name__ == "__main__":
    typer.run(main)
