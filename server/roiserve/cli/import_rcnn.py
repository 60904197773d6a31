"""`roiserve import` of an R-CNN, with the settings that it used and how it compares."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from roiserve.cli.import_check import CheckOptions, check_file, check_published
from roiserve.cli.options import print_lines
from roiserve.convert.importers.pretrained import (
    PRETRAINED_MODELS,
    pretrained_labels,
    pretrained_model,
)
from roiserve.convert.importers.rcnn.exported_backbone import save_imported
from roiserve.convert.importers.rcnn.from_file import ImportedFile, find_checkpoint, import_file
from roiserve.convert.importers.rcnn.from_module import import_live_model
from roiserve.convert.importers.rcnn.settings import FLAGS, ImportOptions, flag_for
from roiserve.core.errors import ModelError
from roiserve.spec import ImportedSpec, RcnnSpec, RetinaNetSpec
from roiserve.spec.backbone import EXPORTED, NO_NECK

_log = logging.getLogger(__name__)
_NOTHING_TO_RUN = "Its backbone is one of ours, so --source-python is run only with --check."


def import_rcnn(
    source: str, config: Path | None, options: ImportOptions, check: CheckOptions, out: Path
) -> None:
    if Path(source).is_dir() and source not in PRETRAINED_MODELS:
        source = str(find_checkpoint(Path(source)))
        print_lines(f"The folder's checkpoint is {source}.")
    if Path(source).is_file():
        file = import_file(Path(source), options, config, check.source_python)
        print_lines(*_report(file))
        for warning in file.description.settings.warnings:
            _log.warning("warning: %s", warning)
        save_imported(out, file.model, file.exported_backbone)
        if check.images or file.exported_backbone:
            check_file(out, file, Path(source), check)
        elif check.source_python:
            print_lines(_NOTHING_TO_RUN)
    elif source not in PRETRAINED_MODELS:
        raise ModelError(f"{source} is neither a file nor one of {', '.join(PRETRAINED_MODELS)}")
    elif config or options != ImportOptions(labels=options.labels):
        raise ModelError(f"{source} has settings of its own, so it takes only --labels")
    else:
        import_live_model(
            pretrained_model(source), options.labels or pretrained_labels(source), out
        )
        if check.images:
            check_published(out, source, check)
        elif check.source_python:
            print_lines(_NOTHING_TO_RUN)


def _report(file: ImportedFile) -> Iterator[str]:
    spec, source, settings = file.model.spec, file.state_dict.source, file.description.settings
    yield f"This is {source.title}'s {_detector_name(spec)}, on {_trunk_name(spec)}."
    if file.state_dict.note:
        yield file.state_dict.note
    yield f"Its class names ({len(spec.labels)} in all) are {file.description.labels.source}."
    if file.has_config:
        yield f"Its configuration was read from {file.config_file or 'the checkpoint'}."
    yield "Its weights cannot reveal these settings:"
    lines = {_format_setting(name, value): basis for name, (value, basis) in settings.used.items()}
    flags_first = sorted(lines, key=lambda line: "--" not in line)
    for basis in ("given", "read", "guessed"):
        yield from (f"  {basis:8} {line}" for line in flags_first if lines[line] == basis)
    if "guessed" in lines.values():
        fix = "its flag or the configuration file" if source.has_config_files else "its flag"
        yield f"A wrong guess gives worse answers, and no error. Use {fix}, or edit model.json."
    if not spec.preprocessing.resizes:
        yield "It does not resize, so the two sides are only the limit on an image's size."
    if settings.used["preprocessing.short_side"].basis == "guessed":
        yield "Check --short-side and --long-side first, since training often changes them."
    yield from settings.hints


def _detector_name(spec: RcnnSpec | RetinaNetSpec) -> str:
    if isinstance(spec, RetinaNetSpec):
        return "RetinaNet"
    heads = {
        "Cascade": spec.roi_head.later_delta_weights,
        "Mask": spec.mask_head,
        "Scoring": spec.mask_head and spec.mask_head.scoring,
        "Keypoint": spec.keypoint_head,
    }
    return f"{' '.join(name for name, head in heads.items() if head) or 'Faster'} R-CNN"


def _trunk_name(spec: ImportedSpec) -> str:
    backbone = spec.backbone
    if backbone.trunk == EXPORTED:
        return "a backbone that it has exported, and that gives the same maps at each size tried"
    name: str = backbone.trunk
    if backbone.groups > 1:
        name = f"{name.replace('resnet', 'resnext')}_{backbone.groups}x{backbone.width_per_group}d"
    if backbone.neck == NO_NECK and backbone.trunk.startswith("resnet"):
        name += "-DC5" if backbone.dilated else f"-C{backbone.stages + 1}"
    traits = {
        "GroupNorm": backbone.norm_groups,
        "deformable convolution": backbone.deformable,
        "a PAFPN": backbone.neck == "pafpn",
    }
    listed = " and ".join(trait for trait, has_it in traits.items() if has_it)
    return f"{name} with {listed}" if listed else name


def _format_setting(name: str, value: Any) -> str:
    """A setting as its flag would give it, or else by its name in `model.json`."""
    if name == "backbone.stride_in_1x1":
        return "--caffe-style" if value else "--no-caffe-style"
    if name in FLAGS and not name.endswith("top_n"):
        return f"{flag_for(name)} {_format_value(value)}"
    return f"{name} {_format_value(value)}" + (" (--proposals)" if name in FLAGS else "")


def _format_value(value: Any) -> str:
    if isinstance(value, bool | str):
        return str(value).lower()
    if not isinstance(value, Sequence):
        return f"{value:g}"
    parts = list(map(_format_value, value))
    if isinstance(value[0], Sequence) and len(set(parts)) == 1:  # the same on every level
        return parts[0]
    return ",".join(parts)
