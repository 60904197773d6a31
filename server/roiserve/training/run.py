"""From a labelled folder to a model folder."""

import copy
import hashlib
import logging
import shutil
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import cast

import torch

from roiserve.convert.calibrate import calibrate_folder
from roiserve.core.errors import DataError
from roiserve.core.images import DEFAULT_DECODE_OPTIONS, DecodeOptions
from roiserve.models.backbones.resnet import ResNet
from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize import optimize_for_cpu
from roiserve.spec import TrainedFamily, TrainedSpec
from roiserve.store.folder import SPEC_FILE, Model, save_model
from roiserve.store.hub import load_backbone
from roiserve.system.files import move_files
from roiserve.training.augmentation import View, forget_images, image_views, tile_views
from roiserve.training.checkpoint import Checkpoint
from roiserve.training.datasets import (
    LabelledImage,
    drop_unreadable,
    read_dataset,
    set_decode_options,
)
from roiserve.training.features import FeatureCache, Features, LiveFeatures
from roiserve.training.finetune import inherit, load_start
from roiserve.training.loop import Trainer
from roiserve.training.mask_targets import with_usable_masks
from roiserve.training.object_sizes import report_object_sizes
from roiserve.training.recipe import (
    MAX_HELD_OUT,
    adjusted,
    default_epochs,
    default_spec,
    hold_out,
    untrained_detector,
    with_decode_options,
)
from roiserve.training.workers import image_workers
from roiserve_common.progress import track_progress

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
    start, spec = load_start(settings.start, settings.family) if settings.start else (None, None)
    options = settings.decode_options.fill_from(
        spec.decode_options if spec else DEFAULT_DECODE_OPTIONS
    )
    images, held_out = _images(data, settings.validate, options)
    labels = _labels(data, images)
    if spec is None:
        spec = default_spec(labels, settings.family or "rfcn")
    spec = adjusted(spec, settings.size, settings.tile, settings.masks)
    spec = with_decode_options(spec, options).model_copy(update={"labels": labels})
    if spec.mask_head:
        images = with_usable_masks(images)
    views = _views(images, spec, cached)
    if not views:
        report_object_sizes(images, spec)
        raise DataError("every object is too small to learn at this --tile and --size")
    validation = [row[0] for row in _views(held_out, spec, cached)[:MAX_HELD_OUT]]
    epochs = settings.epochs or default_epochs(len(views))
    amount = f"{len(views)} tiles of {len(images)} photos" if spec.tile else f"{len(images)} photos"
    length = "1 epoch" if epochs == 1 else f"{epochs} epochs"
    _log.info("Training on %s for %s: %s", amount, length, ", ".join(labels))
    report_object_sizes(images, spec)

    # Build the model.
    trunk, trunk_digest = _trunk(spec, start)
    detector = untrained_detector(spec, trunk, settings.seed).to(device)
    inherited = inherit(detector, labels, start) if start else set()
    if settings.train_backbone:
        spec = spec.model_copy(update={"backbone": None})
    for frozen in (trunk.conv1, trunk.layer1) if settings.train_backbone else (trunk,):
        frozen.requires_grad_(False)

    # Train it.
    unfinished = out / ".training"
    unfinished.mkdir(parents=True, exist_ok=True)
    identity = {
        "family": spec.family,
        "backbone": "trained" if settings.train_backbone else "frozen",
        "size": settings.size or "default",
        "tile": spec.tile,
        "bands": spec.bands,
        "range": spec.range,
        "masks": spec.mask_head is not None,
        "start": start and start.digest[:12],
        "data": _digest(images),
        "epochs": epochs,
        "seed": settings.seed,
    }
    checkpoint = Checkpoint(unfinished / "checkpoint.safetensors", identity)
    trainer = Trainer(detector, spec, checkpoint, inherited)
    live = LiveFeatures(Collator(spec.preprocessing, device), trunk)
    with image_workers(device) as workers:
        features: Features = live
        if cached:
            features = FeatureCache(settings.cache or unfinished / "features", trunk_digest)
            _fill(features, [*(view for row in views for view in row), *validation], live, workers)
        trainer.train(features, views, validation, epochs, settings.seed, workers)
    forget_images()

    # Save it.
    finished = unfinished / "model"
    shutil.rmtree(finished, ignore_errors=True)  # of a run that was stopped just here
    save_model(finished, spec, detector)
    try:
        for line in calibrate_folder(finished, [image.path for image in images]):
            _log.info("%s", line)
    except Exception as error:  # the model is whole without it
        _log.warning("warning: the model is not calibrated: %s", error)
    move_files(finished, out)
    shutil.rmtree(unfinished)


def _images(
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
        images, held_out = list({one.path: one for one in (*data.train, *data.val)}.values()), []
    images, held_out = (
        drop_unreadable(set_decode_options(options, some)) for some in (images, held_out)
    )
    return images, held_out


def _labels(folder: Path, images: Sequence[LabelledImage]) -> tuple[str, ...]:
    labels = {label for image in images for label in compress(image.labels, ~image.crowd)}
    if not labels:
        raise DataError(f"no training photo in {folder} has a labelled object")
    return tuple(sorted(labels))


def _views(images: Sequence[LabelledImage], spec: TrainedSpec, cached: bool) -> list[list[View]]:
    sizing = spec.preprocessing.sizing
    if spec.tile:
        return tile_views(images, sizing, spec.tile, cached=cached)
    return [image_views(image, sizing, cached=cached) for image in images]


def _trunk(spec: TrainedSpec, start: Model | None) -> tuple[ResNet, str]:
    """The ResNet to start with, and a digest that stands for its weights."""
    if start is None:
        assert spec.backbone is not None
        return load_backbone(spec.backbone), spec.backbone.sha256
    trunk = cast(ResNet, start.detector.get_submodule("backbone.trunk"))
    return trunk, spec.backbone.sha256 if spec.backbone else start.digest


def _fill(
    cache: FeatureCache, views: Sequence[View], live: LiveFeatures, workers: Executor
) -> None:
    missing = [view for view in views if view not in cache]
    if not missing:
        return
    cache.require_room(missing)
    _log.info("Computing the backbone's features for %d views", len(missing))
    live = replace(live, trunk=copy.deepcopy(live.trunk))  # the model's own may have to be saved
    optimize_for_cpu(live.trunk)
    added = workers.map(lambda view: cache.add(view, live), missing)
    for _ in track_progress(added, len(missing), "Features"):
        pass


def _digest(images: Sequence[LabelledImage]) -> str:
    listed = [(image.path.name, image.labels, image.boxes.tolist()) for image in images]
    return hashlib.sha256(repr(listed).encode()).hexdigest()[:12]
