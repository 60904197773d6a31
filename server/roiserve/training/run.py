"""From a labelled folder to a model folder."""

import hashlib
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import cast

import torch

from roiserve.convert.calibrate import calibrate_folder
from roiserve.core.errors import DataError
from roiserve.core.images import DEFAULT_DECODE_OPTIONS, DecodeOptions
from roiserve.models.backbones.resnet import ResNet
from roiserve.models.preprocessing.collate import Collator
from roiserve.spec import TrainedFamily, TrainedSpec
from roiserve.store.folder import SPEC_FILE, Model, save_model
from roiserve.store.hub import load_backbone
from roiserve.system.files import move_files
from roiserve.training.augmentation import AugmentedView, clear_image_cache, image_views, tile_views
from roiserve.training.checkpoint import Checkpoint
from roiserve.training.datasets import LabelledImage, read_dataset
from roiserve.training.datasets.annotations import drop_unreadable, set_decode_options
from roiserve.training.features import FeatureCache, FeatureExtractor, Features
from roiserve.training.finetune import copy_pretrained_weights, load_pretrained
from roiserve.training.loop import Trainer
from roiserve.training.mask_targets import drop_unusable_masks
from roiserve.training.object_sizes import report_object_sizes
from roiserve.training.recipe import (
    MAX_HELD_OUT,
    apply_options,
    default_epochs,
    default_spec,
    hold_out,
    untrained_detector,
)
from roiserve.training.workers import image_workers

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """The options of `roiserve train`. None takes the value of `start`, or else the default."""

    family: TrainedFamily | None = None
    epochs: int | None = None
    seed: int = 0
    validate: bool = True
    device: str = "cpu"
    train_backbone: bool = False
    cache: Path | None = None
    size: int | None = None
    tile: int | None = None
    decode_options: DecodeOptions = DEFAULT_DECODE_OPTIONS
    masks: bool | None = None
    start: str | None = None
    """The built-in name or the folder of a model to start from."""


def train_model(data: Path, out: Path, settings: Settings) -> None:
    """Until it finishes, a run keeps its state in `out`, and picks up from there."""
    if (out / SPEC_FILE).exists():
        raise DataError(f"{out} already holds a model; name another --out, or delete it")
    device = torch.device(settings.device)
    cached = device.type == "cpu" and not settings.train_backbone

    # Decide what to learn, and from what.
    start, spec, options = None, None, settings.decode_options
    if settings.start:
        start, spec = load_pretrained(settings.start, settings.family)
        options = options.with_defaults(spec.decode_options)
    images, held_out = _load_images(data, settings.validate, options)
    labels = _class_names(data, images)
    if spec is None:
        spec = default_spec(labels, settings.family or "rfcn")
    spec = spec.model_copy(update={"labels": labels})
    spec = apply_options(spec, settings.size, settings.tile, settings.masks, options)
    if spec.mask_head:
        images = drop_unusable_masks(images)
    views = _make_views(images, spec, cached)
    if not views:
        report_object_sizes(images, spec)
        raise DataError("every object is too small to learn at this --tile and --size")
    validation = [row[0] for row in _make_views(held_out, spec, cached)[:MAX_HELD_OUT]]
    epochs = settings.epochs or default_epochs(len(views))
    amount = f"{len(views)} tiles of {len(images)} photos" if spec.tile else f"{len(images)} photos"
    length = "1 epoch" if epochs == 1 else f"{epochs} epochs"
    _log.info("Training on %s for %s: %s", amount, length, ", ".join(labels))
    report_object_sizes(images, spec)

    # Build the model.
    trunk, trunk_digest = _load_trunk(spec, start)
    detector = untrained_detector(spec, trunk, settings.seed).to(device)
    inherited = copy_pretrained_weights(detector, labels, start) if start else set()
    if settings.train_backbone:
        spec = spec.model_copy(update={"backbone": None})
    for frozen in (trunk.conv1, trunk.layer1) if settings.train_backbone else (trunk,):
        frozen.requires_grad_(False)

    # Train it.
    work_folder = out / ".training"
    work_folder.mkdir(parents=True, exist_ok=True)
    run_settings = {
        "family": spec.family,
        "backbone": "trained" if settings.train_backbone else "frozen",
        "size": settings.size or "default",
        "tile": spec.tile,
        "bands": spec.bands,
        "range": spec.range,
        "masks": spec.mask_head is not None,
        "start": start and start.digest[:12],
        "data": _data_digest(images),
        "epochs": epochs,
        "seed": settings.seed,
    }
    checkpoint = Checkpoint(work_folder / "checkpoint.safetensors", run_settings)
    trainer = Trainer(detector, spec, checkpoint, inherited)
    live = FeatureExtractor(Collator(spec.preprocessing, device), trunk)
    with image_workers(device) as workers:
        features: Features = live
        if cached:
            features = FeatureCache(settings.cache or work_folder / "features", trunk_digest)
            features.fill([*(view for row in views for view in row), *validation], live, workers)
        trainer.train(features, views, validation, epochs, settings.seed, workers)
    clear_image_cache()

    # Save it.
    staging = work_folder / "model"
    shutil.rmtree(staging, ignore_errors=True)  # of a run that was stopped just here
    save_model(staging, spec, detector)
    try:
        for line in calibrate_folder(staging, [image.path for image in images]):
            _log.info("%s", line)
    except Exception as error:  # the model is whole without it
        _log.warning("warning: the model is not calibrated: %s", error)
    move_files(staging, out)
    shutil.rmtree(work_folder)


def _load_images(
    folder: Path, validate: bool, options: DecodeOptions
) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """The images to train and to validate on. Those that cannot be decoded are left out."""
    data = read_dataset(folder)
    if not data.train:
        raise DataError(
            f"{folder} has no photos to train on; a test or val split is never used alone"
        )
    if validate:
        images, held_out = hold_out(data)
    else:
        by_path = {image.path: image for image in (*data.train, *data.val)}
        images, held_out = list(by_path.values()), []
    return (
        drop_unreadable(set_decode_options(options, images)),
        drop_unreadable(set_decode_options(options, held_out)),
    )


def _class_names(folder: Path, images: Sequence[LabelledImage]) -> tuple[str, ...]:
    labels = {label for image in images for label in compress(image.labels, ~image.crowd)}
    if not labels:
        raise DataError(f"no training photo in {folder} has a labelled object")
    return tuple(sorted(labels))


def _make_views(
    images: Sequence[LabelledImage], spec: TrainedSpec, cached: bool
) -> list[list[AugmentedView]]:
    sizing = spec.preprocessing.sizing
    if spec.tile:
        return tile_views(images, sizing, spec.tile, cached=cached)
    return [image_views(image, sizing, cached=cached) for image in images]


def _load_trunk(spec: TrainedSpec, start: Model | None) -> tuple[ResNet, str]:
    """The ResNet to start with, and a digest that stands for its weights."""
    if start is None:
        assert spec.backbone is not None
        return load_backbone(spec.backbone), spec.backbone.sha256
    trunk = cast(ResNet, start.detector.get_submodule("backbone.trunk"))
    return trunk, spec.backbone.sha256 if spec.backbone else start.digest


def _data_digest(images: Sequence[LabelledImage]) -> str:
    listed = [(image.path.name, image.labels, image.boxes.tolist()) for image in images]
    return hashlib.sha256(repr(listed).encode()).hexdigest()[:12]
