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
from roiserve.convert.importers.rcnn.settings import ImportOptions, ImportSettings
from roiserve.core.errors import ModelError

_NOT_MODELS = ("_base_", "common", "quick_schedules", "Base-")


def _is_two_stage(values: dict[str, Any]) -> bool:
    if "MODEL" in values:
        return values["MODEL"].get("META_ARCHITECTURE") in ("GeneralizedRCNN", "PanopticFPN")
    model = values.get("model", {})
    return bool(model.get("detector", model).get("roi_head"))


def _import_outcome(path: Path) -> str | None:
    """None for a model of another kind."""
    settings = ImportSettings(ImportOptions())
    try:
        if not _is_two_stage(values := load_config(path)):
            return None
        (read_mmdetection if path.suffix == ".py" else read_detectron2)(values, settings)
    except UnsupportedSettingError as error:
        return f"Refused: {error.cause or error.key}"
    except ModelError:
        return "Not read" if "rcnn" in path.name else None
    is_cut_short = any(head in settings.expected for head in settings.unsupported)
    return "Boxes only" if is_cut_short else "Served"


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


if __name__ == "__main__":
    typer.run(main)
