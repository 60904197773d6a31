"""`roiserve import` of an R-CNN, with the settings that it used and how it compares."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from roiserve.cli.import_check import Check, check_file, check_published
from roiserve.cli.options import tell
from roiserve.convert.importers.pretrained import PUBLISHED, published_labels, published_model
from roiserve.convert.importers.rcnn.files import ImportedFile, checkpoint_in, from_file
from roiserve.convert.importers.rcnn.live import save_live_model
from roiserve.convert.importers.rcnn.settings import FLAGS, Choices, flag_of
from roiserve.core.errors import ModelError
from roiserve.spec import ImportedSpec
from roiserve.store.folder import save_model

_log = logging.getLogger(__name__)
_FRAMEWORKS = {
    "torchvision": "torchvision",
    "detectron2": "Detectron2",
    "mmdetection": "MMDetection",
}


def import_rcnn(
    source: str, config: Path | None, choices: Choices, check: Check | None, out: Path
) -> None:
    if Path(source).is_dir() and source not in PUBLISHED:
        source = str(checkpoint_in(Path(source)))
        tell(f"The folder's checkpoint is {source}.")
    if Path(source).is_file():
        file = from_file(Path(source), choices, config)
        tell(*_report(file))
        for warning in file.settings.warnings:
            _log.warning("warning: %s", warning)
        save_model(out, file.model.spec, file.model.detector)
        if check:
            check_file(out, file, Path(source), config, check)
    elif source not in PUBLISHED:
        raise ModelError(f"{source} is neither a file nor one of {', '.join(PUBLISHED)}")
    elif config or choices != Choices(labels=choices.labels):
        raise ModelError(f"{source} has settings of its own, so it takes only --labels")
    else:
        save_live_model(published_model(source), choices.labels or published_labels(source), out)
        if check:
            check_published(out, source, check)


def _report(file: ImportedFile) -> Iterator[str]:
    spec = file.model.spec
    yield f"This is {_FRAMEWORKS[spec.origin]}'s {_kind(spec)}, on {_trunk(spec)}."
    if file.layout.choice:
        yield file.layout.choice
    yield f"Its class names ({len(spec.labels)} in all) are {file.labels.source}."
    if file.config:
        yield f"Its configuration was read from {file.config}."
    yield "Its weights cannot reveal these settings:"
    lines = {_spelling(name, one.value): one.source for name, one in file.settings.used.items()}
    flags_first = sorted(lines, key=lambda line: "--" not in line)
    for source in ("given", "read", "guessed"):
        yield from (f"  {source:8} {line}" for line in flags_first if lines[line] == source)
    if "guessed" in lines.values():
        fix = "its flag" if spec.origin == "torchvision" else "its flag or the configuration file"
        yield f"A wrong guess gives worse answers, and no error. Use {fix}, or edit model.json."
    if file.settings.used["preprocessing.short_side"].source == "guessed":
        yield "Check --short-side and --long-side first, since training often changes them."
    if spec.backbone.trunk.startswith("mobilenet"):
        yield "The 320 model needs --short-side 320 --long-side 640 --proposals 150."


def _kind(spec: ImportedSpec) -> str:
    heads = {
        "Cascade": spec.roi_head.later_delta_weights,
        "Mask": spec.mask_head,
        "Keypoint": spec.keypoint_head,
    }
    return f"{' '.join(name for name, head in heads.items() if head) or 'Faster'} R-CNN"


def _trunk(spec: ImportedSpec) -> str:
    backbone = spec.backbone
    name: str = backbone.trunk
    if backbone.groups > 1:
        name = f"{name.replace('resnet', 'resnext')}_{backbone.groups}x{backbone.width_per_group}d"
    return f"{name} with GroupNorm" if backbone.norm_groups else name


def _spelling(name: str, value: Any) -> str:
    """A setting as its flag would give it, or else by its name in `model.json`."""
    if name == "backbone.stride_in_1x1":
        return "--caffe-style" if value else "--no-caffe-style"
    if name in FLAGS and not name.endswith("top_n"):
        return f"{flag_of(name)} {_text(value)}"
    return f"{name} {_text(value)}" + (" (--proposals)" if name in FLAGS else "")


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, Sequence):
        return f"{value:g}"
    parts = list(map(_text, value))
    if isinstance(value[0], Sequence) and len(set(parts)) == 1:  # the same on every level
        return parts[0]
    return ",".join(parts)
