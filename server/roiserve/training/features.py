"""The trunk's features for a view of an image: cached on disk, or live if the trunk learns."""

import copy
import hashlib
import logging
import shutil
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from roiserve.core.errors import DataError
from roiserve.core.images import DEFAULT_DECODE_OPTIONS
from roiserve.models.backbones.resnet import ResNet
from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize import optimize_for_cpu
from roiserve.training.augmentation import AugmentedView
from roiserve_common.files import write_atomically
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
_LEVELS = ("c3", "c4", "c5")
_BYTES_PER_PIXEL = 512 / 8**2 + 1024 / 16**2 + 2048 / 32**2
_BYTES_PER_FILE = 20_000
_BYTES_FOR_THE_MODEL = 200e6  # with its checkpoints


@dataclass(frozen=True)
class FeatureExtractor:
    """Runs the trunk for each view."""

    collator: Collator
    trunk: ResNet

    def load(self, view: AugmentedView) -> list[Tensor]:
        """C3, C4 and C5, as a batch of one."""
        return self.trunk.forward(view.batch(self.collator).pixels)[1:]


class FeatureCache:
    """One file a view. Values are bytes with a scale a channel, which errs by under 0.2%."""

    def __init__(self, folder: Path, backbone_digest: str) -> None:
        self._folder = folder
        self._backbone_digest = backbone_digest
        self._image_digests: dict[Path, hashlib._Hash] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, view: AugmentedView) -> bool:
        """A file that has been cut short counts as absent, and so is computed again."""
        try:
            with safe_open(self._path(view), "pt") as file:
                return set(file.keys()) == {*_LEVELS, *(f"{name}.step" for name in _LEVELS)}
        except (OSError, SafetensorError):
            return False

    def fill(
        self, views: Sequence[AugmentedView], live: FeatureExtractor, workers: Executor
    ) -> None:
        """Computes the features of the views that are not there yet."""
        missing = [view for view in views if view not in self]
        if not missing:
            return
        self._check_disk_space(missing)
        _log.info("Computing the backbone's features for %d views", len(missing))
        live = replace(live, trunk=copy.deepcopy(live.trunk))  # the model's own may be saved
        optimize_for_cpu(live.trunk)
        added = workers.map(lambda view: self.add(view, live), missing)
        for _ in track_progress(added, len(missing), "Features"):
            pass

    def _check_disk_space(self, views: Sequence[AugmentedView]) -> None:
        canvases = (view.sizing.canvas(view.resized) for view in views)
        needed = sum(
            height * width * _BYTES_PER_PIXEL + _BYTES_PER_FILE for height, width in canvases
        )
        needed, free = needed + _BYTES_FOR_THE_MODEL, shutil.disk_usage(self._folder).free
        if needed > free:
            raise DataError(
                f"the features need {needed / 1e9:.1f} GB, but {self._folder} has {free / 1e9:.1f} "
                f"GB free. Make room, or name a folder on another disk with --cache."
            )

    @torch.inference_mode()
    def add(self, view: AugmentedView, live: FeatureExtractor) -> None:
        stored = {}
        for name, level in zip(_LEVELS, live.load(view), strict=True):
            cells = level.permute(0, 2, 3, 1)  # never negative: each level ends in a ReLU
            scale = cells.amax((0, 1, 2)).clamp_(min=1e-12) / 255
            stored[name] = cells.div_(scale).round_().to(torch.uint8).contiguous()
            stored[f"{name}.step"] = scale
        write_atomically(self._path(view), save(stored))

    def load(self, view: AugmentedView) -> list[Tensor]:
        path = self._path(view)
        try:
            stored = load_file(path)
        except (OSError, SafetensorError) as error:
            raise DataError(f"cannot read {path} ({error}). Run the command again.") from error
        return [
            stored[name].float().mul_(stored[f"{name}.step"]).permute(0, 3, 1, 2)
            for name in _LEVELS
        ]

    def _path(self, view: AugmentedView) -> Path:
        image = view.image.path
        if image not in self._image_digests:
            self._image_digests[image] = hashlib.sha256(image.read_bytes())
        key = self._image_digests[image].copy()
        sides = (view.sizing.short_side, view.sizing.long_side, view.sizing.canvas_step)
        key.update(repr((self._backbone_digest, sides, view.mirrored)).encode())
        if view.image.decode_options != DEFAULT_DECODE_OPTIONS:
            key.update(repr(tuple(view.image.decode_options)).encode())
        if view.crop:
            key.update(repr(tuple(view.crop)).encode())
        return self._folder / f"{key.hexdigest()[:32]}.safetensors"


Features = FeatureExtractor | FeatureCache
