"""The trunk's features for a view of an image: cached on disk, or live if the trunk learns."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from roiserve.core.errors import DataError
from roiserve.core.images import DEFAULT_DECODE_OPTIONS
from roiserve.models.backbones.resnet import ResNet
from roiserve.models.preprocessing.collate import Collator
from roiserve.training.augmentation import View
from roiserve_common.files import write_atomically

_LEVELS = ("c3", "c4", "c5")
_BYTES_PER_PIXEL = 512 / 8**2 + 1024 / 16**2 + 2048 / 32**2
_BYTES_PER_FILE = 20_000
_BYTES_FOR_THE_MODEL = 200e6  # with its checkpoints


class Features(Protocol):
    def load(self, view: View) -> list[Tensor]:
        """C3, C4 and C5, as a batch of one."""


@dataclass(frozen=True)
class LiveFeatures:
    batching: Collator
    trunk: ResNet

    def load(self, view: View) -> list[Tensor]:
        return self.trunk.forward(view.batch(self.batching).pixels)[1:]


class FeatureCache:
    """One file a view. Values are bytes with a scale a channel, which errs by under 0.2%."""

    def __init__(self, folder: Path, backbone_digest: str) -> None:
        self._folder = folder
        self._backbone_digest = backbone_digest
        self._image_digests: dict[Path, hashlib._Hash] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, view: View) -> bool:
        """A file that has been cut short counts as absent, and so is computed again."""
        try:
            with safe_open(self._path(view), "pt") as file:
                return set(file.keys()) == {*_LEVELS, *(f"{name}.step" for name in _LEVELS)}
        except (OSError, SafetensorError):
            return False

    def require_room(self, views: Sequence[View]) -> None:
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
    def add(self, view: View, live: Features) -> None:
        stored = {}
        for name, level in zip(_LEVELS, live.load(view), strict=True):
            cells = level.permute(0, 2, 3, 1)  # never negative: each level ends in a ReLU
            step = cells.amax((0, 1, 2)).clamp_(min=1e-12) / 255
            stored[name] = cells.div_(step).round_().to(torch.uint8).contiguous()
            stored[f"{name}.step"] = step
        write_atomically(self._path(view), save(stored))

    def load(self, view: View) -> list[Tensor]:
        path = self._path(view)
        try:
            stored = load_file(path)
        except (OSError, SafetensorError) as error:
            raise DataError(f"cannot read {path} ({error}). Run the command again.") from error
        return [
            stored[name].float().mul_(stored[f"{name}.step"]).permute(0, 3, 1, 2)
            for name in _LEVELS
        ]

    def _path(self, view: View) -> Path:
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
