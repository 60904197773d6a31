"""Loads one version of a model on every device, and warms it up beside the live traffic."""

import asyncio
import logging
from contextlib import closing
from functools import partial

from roiserve.core.errors import DeviceMemoryError, ModelError
from roiserve.engines.engine import Engine
from roiserve.scheduler.batcher import Batcher
from roiserve.scheduler.interface import ModelVersion
from roiserve.scheduler.served_model import ServedModel
from roiserve.scheduler.worker import Worker
from roiserve.system.threads import ThreadPool

_log = logging.getLogger(__name__)
_LABELS_TO_SHOW = 5


async def load_version(model: ServedModel, batcher: Batcher) -> None:
    """Makes the model's files its current version, or raises and changes nothing."""
    with batcher.loading():
        source, workers = model.source, batcher.workers
        fingerprint = model.tried_fingerprint = await asyncio.to_thread(source.fingerprint)
        _log.info("Loading %s", model.name)
        # Each thread that runs PyTorch gets its own OpenMP workers. With more workers than cores,
        # OpenMP stops spinning between layers, which slows inference. So we load models on a
        # temporary thread, whose workers end with it.
        with closing(ThreadPool(1, "load")) as thread:
            devices = (worker.device for worker in workers)
            engines = {device: await thread.run(partial(source.open, device)) for device in devices}
        if await asyncio.to_thread(source.fingerprint) != fingerprint:
            raise ModelError(f"the files of {model.name} changed while they were being read")
        if batcher.is_warming_up:
            for worker in workers:
                await _warm_up(engines[worker.device], worker, batcher)
        verb = "Reloaded" if model.is_loaded else "Loaded"
        model.switch_to(engines)
        model.serving_fingerprint = fingerprint
        _log.info("%s %s", verb, _describe(model.current.version))


async def _warm_up(engine: Engine, worker: Worker, batcher: Batcher) -> None:
    """Runs on the worker's own thread, between real batches, since cuDNN plans by thread."""
    for images in engine.warm_up_batches():
        try:
            await batcher.between_batches(worker, partial(engine.prepare, images))
        except DeviceMemoryError as error:
            if len(images) == 1:  # larger batches will run in halves
                raise ModelError(f"{error}: {engine.name} cannot run even one image") from None


def _describe(version: ModelVersion) -> str:
    labels, size = version.spec.labels, version.sizing.largest
    shown = ", ".join(labels[:_LABELS_TO_SHOW])
    if len(labels) > _LABELS_TO_SHOW:
        shown += ", ..."
    classes = "1 class" if len(labels) == 1 else f"{len(labels)} classes"
    return (
        f"{version.name}, version {version.model_version:.12}: {classes} ({shown}), and an input "
        f"of up to {size.width} by {size.height}"
    )
