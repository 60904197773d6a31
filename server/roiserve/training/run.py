"""From a labelled folder to a model folder."""

import hashlib
import logging
import shutil
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import torch

from roiserve.errors import DataError
from roiserve.models.batch import Batching
from roiserve.models.folder import SPEC_FILE, save_model
from roiserve.models.hub import load_backbone
from roiserve.models.layers import freeze
from roiserve.models.resnet import ResNet50
from roiserve.models.spec import Preprocessing
from roiserve.progress import with_progress
from roiserve.training.checkpoint import Checkpoint
from roiserve.training.features import FeatureCache, View
from roiserve.training.loop import Trainer
from roiserve.training.recipe import default_spec, untrained_detector, views_of
from roiserve.training.voc import TRAINING_SPLITS, LabelledPhoto, read_voc
from roiserve.training.workers import photo_workers

_log = logging.getLogger(__name__)


def train_model(
    data: Path, out: Path, *, epochs: int, seed: int, cache_folder: Path | None = None
) -> None:
    """Until it finishes, a run keeps its state in `out`, and picks up from there."""
    if (out / SPEC_FILE).exists():
        raise DataError(f"{out} already holds a model; name another --out, or delete it")
    photos = read_voc(data, TRAINING_SPLITS)
    labels = sorted({label for photo in photos for label in photo.labels})
    if not labels:
        raise DataError(f"no photo in {data} has a labelled object")
    spec = default_spec(labels)
    trunk = load_backbone(spec.backbone)
    detector = untrained_detector(spec, trunk, seed)

    unfinished = out / ".training"
    unfinished.mkdir(parents=True, exist_ok=True)
    settings = {"epochs": epochs, "seed": seed, "data": _digest(photos)}
    checkpoint = Checkpoint(unfinished / "checkpoint.safetensors", settings)
    cache = FeatureCache(cache_folder or unfinished / "features", spec.backbone.sha256)
    trainer = Trainer(detector, labels, cache, checkpoint)
    views = [views_of(photo, spec.preprocessing.sizing) for photo in photos]
    with photo_workers() as workers:
        missing = [view for row in views for view in row if view not in cache]
        _fill(cache, missing, trunk, spec.preprocessing, workers)
        trainer.train(views, epochs, seed, workers)
    save_model(out, spec, detector)
    shutil.rmtree(unfinished)


def _fill(
    cache: FeatureCache,
    views: Sequence[View],
    trunk: ResNet50,
    preprocessing: Preprocessing,
    workers: Executor,
) -> None:
    _log.info("Computing the backbone's features for %d views", len(views))
    freeze(trunk, torch.device("cpu"), torch.float32)
    batching = Batching(preprocessing.mean, preprocessing.std)
    added = workers.map(lambda view: cache.add(view, batching, trunk), views)
    for _ in with_progress(added, len(views), "Features"):
        pass


def _digest(photos: Sequence[LabelledPhoto]) -> str:
    listed = [(photo.path.name, photo.labels, photo.boxes.tolist()) for photo in photos]
    return hashlib.sha256(repr(listed).encode()).hexdigest()[:12]
