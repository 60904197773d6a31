"""Starts a run from a trained model, for `train --from`."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from roiserve.core.errors import DataError
from roiserve.models.two_stage.detector import TwoStageDetector
from roiserve.spec import TrainedFamily, TrainedSpec
from roiserve.store.folder import Model, open_folder
from roiserve.training.recipe import MASK_LOGITS, output_layers

_log = logging.getLogger(__name__)


def load_pretrained(name_or_folder: str, family: TrainedFamily | None) -> tuple[Model, TrainedSpec]:
    """Loads the model to start from. `family` is the one that was asked for, if any."""
    folder = open_folder(name_or_folder)
    spec = folder.spec
    if not isinstance(spec, TrainedSpec):
        raise DataError(
            f"--from takes a built-in model or one that `roiserve train` made, but {folder.name} "
            f"is an imported {spec.family} model"
        )
    if spec.tuning:
        raise DataError(f"{folder.name} is tuned to other photos, so start from its original")
    if family not in (None, spec.family):
        raise DataError(f"the family of {folder.name} is {spec.family}, not {family}")
    return folder.load(), spec


@torch.no_grad()
def copy_pretrained_weights(
    detector: TwoStageDetector, labels: Sequence[str], start: Model
) -> set[str]:
    """Copies a trained model's weights, and returns the names of those that were copied whole.

    A layer with a row for each class takes the rows of the classes that have the same name.
    """
    new_labels, old_labels = list(labels), list(start.spec.labels)
    class_rows = {
        output_layers(detector)[-1]: (["", *new_labels], ["", *old_labels]),  # background first
        MASK_LOGITS: (new_labels, old_labels),
    }
    shared = [label for label in new_labels if label in old_labels]
    _log.info(
        "Starting from %s, with these of its classes: %s", start.name, ", ".join(shared) or "none"
    )

    old_weights, copied_whole = start.detector.state_dict(), set()
    for name, weight in detector.state_dict().items():
        if name not in old_weights:  # a new mask head
            continue
        rows = class_rows.get(name.rpartition(".")[0])
        if rows:
            _copy_rows(weight, old_weights[name], *rows)
        else:
            weight.copy_(old_weights[name])
        if not rows or shared == new_labels:
            copied_whole.add(name)
    return copied_whole


def _copy_rows(new: Tensor, old: Tensor, new_labels: list[str], old_labels: list[str]) -> None:
    old_rows = dict(zip(old_labels, old.chunk(len(old_labels)), strict=True))
    for label, rows in zip(new_labels, new.chunk(len(new_labels)), strict=True):
        if label in old_rows:
            rows.copy_(old_rows[label])
