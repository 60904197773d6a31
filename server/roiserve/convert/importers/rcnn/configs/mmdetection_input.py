"""How an MMDetection model takes its images: its test pipeline, and then its data preprocessor.

We resize 8-bit pixels once, normalise them, and pad with zeros. Steps that come to the same are
honoured, and any other that touches pixels or sizes is refused.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from roiserve.convert.importers.rcnn.configs.mmdetection_parts import class_name, require_type
from roiserve.convert.importers.rcnn.configs.node import (
    MISSING,
    ConfigNode,
    UnsupportedSettingError,
    overridable_by_flags,
)
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.spec.backbone import NO_NECK
from roiserve.spec.coco import COCO_NAMES

_SIZE_DIVISOR, _WHITE = 32, 255
_LOADERS = ("LoadImageFromFile", "LoadImageFromNDArray", "LoadImageFromWebcam")
_RESIZERS = (
    *("Resize", "FixScaleResize", "FixShapeResize", "ResizeShortestEdge"),
    *("RandomResize", "RandomChoiceResize"),
)
_PASSTHROUGH_STEPS = (
    *("LoadAnnotations", "LoadPanopticAnnotations", "FilterAnnotations", "PackDetInputs"),
    *("ImageToTensor", "DefaultFormatBundle", "Collect"),
)
_STEPS = (*_LOADERS, *_RESIZERS, "RandomFlip", "Normalize", "Pad", *_PASSTHROUGH_STEPS)
_SIDES = ("preprocessing.short_side", "preprocessing.long_side")
_FACTORS_OF_ONE = (1, [1], (1, 1), [1, 1])
_Scale = tuple[PositiveInt, PositiveInt]
_Mean = tuple[float] | tuple[float, float, float]
_Std = tuple[PositiveFloat] | tuple[PositiveFloat, PositiveFloat, PositiveFloat]
_TOO_LITTLE_PADDING = f"padding to less than a multiple of {_SIZE_DIVISOR}"


def read_input(root: ConfigNode, preprocessor: ConfigNode, settings: ImportSettings) -> None:
    datasets = list(_test_datasets(root))
    _read_class_names(datasets[-1], settings)
    # The innermost data set's pipeline runs first.
    pipelines = [(one, "pipeline") for one in reversed(datasets) if "pipeline" in one]
    if not pipelines and "test_pipeline" in root:
        pipelines = [(root, "test_pipeline")]
    steps = [step for owner, key in pipelines for step in owner.children(key)]

    # Version 2 wraps its steps in one that sets their scale, and has no data preprocessor.
    wrapper = next((step for step in steps if class_name(step) == "MultiScaleFlipAug"), None)
    if wrapper:
        wrapper.require("flip", False, cause="augmentation at test time")
        wrapper.ignore("flip_direction", "img_scale", "scale_factor")
        place = steps.index(wrapper)
        steps[place : place + 1] = wrapper.children("transforms")

    pixels = _PipelineState(settings)
    for step in steps:
        _read_step(step, wrapper, pixels, settings)
    if "mean" in preprocessor or "type" in preprocessor:
        _read_preprocessor(preprocessor, pixels, settings)
    elif not steps and "img_norm_cfg" in root:
        normalisation = root.child("img_norm_cfg")
        pixels.normalise(normalisation, normalisation.get("to_rgb", True))

    if steps and not pixels.is_resized:
        owner, key = pipelines[0]
        settings.keep_image_size(f"the lack of a Resize in {owner.name(key)}")
    if wrapper:
        wrapper.require_all_read()
        if not pixels.is_padded and _takes_any_canvas(settings):
            settings.read({"canvas_step": 1}, "preprocessing")
        elif not pixels.is_padded:
            name = wrapper.name("transforms")
            raise UnsupportedSettingError(f"a Pad in {name}", MISSING, _TOO_LITTLE_PADDING)
    if wrapper or pixels.is_normalised:  # or the configuration is only a fragment
        pixels.record()


class _PipelineState:
    """What the steps so far have done to an image. Its normalisations add up to one."""

    def __init__(self, settings: ImportSettings) -> None:
        self._settings = settings
        self._mean, self._std = np.zeros(1), np.ones(1)  # in RGB order
        self.is_bgr = True
        self.may_exceed_8_bits = False  # whether the loader keeps more than 8 bits
        self.is_resized = self.is_normalised = self.is_padded = False

    def normalise(self, step: ConfigNode, swaps_channels: bool) -> None:
        self.is_bgr ^= swaps_channels
        to_rgb = slice(None, None, -1 if self.is_bgr else 1)
        with overridable_by_flags(self._settings, "preprocessing.mean"):
            mean = step.get("mean", None, _Mean | None) or [0]
            if self.may_exceed_8_bits and not self.is_normalised and max(mean) > _WHITE:
                raise UnsupportedSettingError(step.name("mean"), mean, "input of more than 8 bits")
            self._mean = self._mean + self._std * mean[to_rgb]
        with overridable_by_flags(self._settings, "preprocessing.std"):
            std = step.get("std", None, _Std | None) or [1]
            self._std = self._std * std[to_rgb]
        self.is_normalised = True

    def record(self) -> None:
        values = {"mean": self._mean.tolist(), "std": self._std.tolist()}
        self._settings.read(values, "preprocessing")
        self._settings.read({"bgr": self.is_bgr})


def _test_datasets(root: ConfigNode) -> Iterator[ConfigNode]:
    """The data sets that wrap each other, outermost first."""
    if loader := next((key for key in ("test_dataloader", "val_dataloader") if key in root), None):
        dataset = root.child(loader)
    else:
        dataset = (root.child("data").children("test") or [ConfigNode({})])[0]
    yield dataset
    while key := next((key for key in ("dataset", "datasets") if key in dataset), None):
        dataset = (dataset.children(key) or [ConfigNode({})])[0]
        yield dataset


def _read_class_names(dataset: ConfigNode, settings: ImportSettings) -> None:
    metainfo = dataset.child("metainfo")
    names = metainfo.raw("classes") or metainfo.raw("CLASSES") or dataset.raw("classes")
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        settings.class_names["from its configuration"] = names
    elif not names and class_name(dataset) == "CocoDataset":  # it then loads only COCO's classes
        settings.class_names["from COCO, as in its CocoDataset"] = COCO_NAMES


def _read_step(
    step: ConfigNode, wrapper: ConfigNode | None, pixels: _PipelineState, settings: ImportSettings
) -> None:
    name = require_type(step, *_STEPS, part="step in the test pipeline")
    if pixels.is_padded and name not in ("RandomFlip", *_PASSTHROUGH_STEPS):
        raise UnsupportedSettingError(
            step.name("type"), name, "a change to an image after its padding"
        )
    if name in _LOADERS:
        colours = step.require("color_type", "color", "grayscale", "unchanged")
        pixels.may_exceed_8_bits = colours == "unchanged"
        step.require("to_float32", False, cause="resizing in floating point")
        pixels.is_bgr = step.require("channel_order", "bgr", "rgb") == "bgr"
        step.ignore("imdecode_backend", "backend_args", "file_client_args", "ignore_empty")
    elif name in _RESIZERS:
        _read_resizing(step, wrapper, pixels, settings)
    elif name == "RandomFlip":
        if not wrapper:  # which would overrule it
            for key in ("prob", "flip_ratio"):
                step.require(key, None, 0, cause="flipping at test time")
        step.ignore("*")
    elif name == "Normalize":
        pixels.normalise(step, step.get("to_rgb", True))
    elif name == "Pad":
        if not wrapper:  # version 3's also moves the edges that boxes are clipped to
            raise UnsupportedSettingError(
                step.name("type"), name, "padding before the data preprocessor"
            )
        step.require("pad_val", 0, {"img": 0, "masks": 0, "seg": 255})
        step.require("size", None, cause="padding to a fixed size")
        _read_padding(step, "size_divisor", settings)
        pixels.is_padded = True
    else:
        step.ignore("*")
    step.require_all_read()


def _read_resizing(
    step: ConfigNode, wrapper: ConfigNode | None, pixels: _PipelineState, settings: ImportSettings
) -> None:
    name = class_name(step)
    if pixels.is_normalised:
        raise UnsupportedSettingError(step.name("type"), name, "resizing after normalisation")
    step.require("backend", "cv2")
    step.require("interpolation", "bilinear")
    step.ignore("*clip_*border")
    with overridable_by_flags(settings, *_SIDES):
        if name != "Resize" or pixels.is_resized:
            cause = "a second resizing" if pixels.is_resized else "this kind of resizing"
            raise UnsupportedSettingError(step.name("type"), name, cause)
        owner, key = (wrapper, "img_scale") if wrapper else (step, "scale")
        keeps_ratio = step.get("keep_ratio", wrapper is not None)
        if key not in owner and owner.raw("scale_factor") in _FACTORS_OF_ONE:
            settings.keep_image_size(owner.name("scale_factor"))
        elif not keeps_ratio:
            raise UnsupportedSettingError(
                step.name("keep_ratio"), False, "stretching to a fixed size"
            )
        else:
            settings.read(dict(zip(_SIDES, sorted(_sides(owner, key)), strict=True)))
    if wrapper:  # it has decided the scale
        step.ignore("img_scale", "multiscale_mode", "ratio_range")
    if all(map(settings.is_given, _SIDES)):
        step.ignore("*")
    pixels.is_resized = True


def _sides(step: ConfigNode, key: str) -> Sequence[int]:
    if key not in step:
        step.require("scale_factor", None, cause="resizing by a factor")
    step.ignore("scale_factor")
    scale: Any = step.get(key, None, PositiveInt | _Scale | tuple[_Scale])
    if isinstance(scale, int):
        return scale, scale
    sides: Sequence[int] = scale[0] if len(scale) == 1 else scale
    return sides


def _read_preprocessor(
    preprocessor: ConfigNode, pixels: _PipelineState, settings: ImportSettings
) -> None:
    require_type(preprocessor, "DetDataPreprocessor", part="data preprocessor")
    if pixels.is_padded:
        raise UnsupportedSettingError(
            preprocessor.path, "set", "a change to an image after its padding"
        )
    swaps_channels = preprocessor.get("bgr_to_rgb", False) | preprocessor.get("rgb_to_bgr", False)
    pixels.normalise(preprocessor, swaps_channels)
    preprocessor.require("pad_value", 0)
    if "type" in preprocessor:
        _read_padding(preprocessor, "pad_size_divisor", settings)
    preprocessor.ignore("pad_mask", "pad_seg", "*_pad_value", "boxtype2tensor", "non_blocking")
    preprocessor.ignore("batch_augments")


def _read_padding(node: ConfigNode, key: str, settings: ImportSettings) -> None:
    step = node.get(key, 1)
    if step % _SIZE_DIVISOR and not _takes_any_canvas(settings):
        raise UnsupportedSettingError(node.name(key), step, _TOO_LITTLE_PADDING)
    settings.read({"canvas_step": step}, "preprocessing")


def _takes_any_canvas(settings: ImportSettings) -> bool:
    """Only our own pyramids need each map to be twice the size of the next."""
    return settings.exports_backbone or settings.peek("backbone.neck") == NO_NECK
