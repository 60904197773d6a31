"""The frozen backbone's features, computed once for each view of each photo and kept on disk."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from roiserve.files import write_whole
from roiserve.images.sizing import Sizing
from roiserve.models.batch import Batching
from roiserve.models.resnet import Features, ResNet50
from roiserve.training.voc import LabelledPhoto


@dataclass(frozen=True)
class View:
    """One way of showing a photo to the backbone."""

    photo: LabelledPhoto
    sizing: Sizing
    mirrored: bool


@dataclass(frozen=True)
class Example:
    features: Features
    """A batch of one."""
    size: Tensor
    """[1, 2]: the view's height and width."""
    boxes: Tensor
    """[K, 4]: the photo's boxes, in the view's pixels."""


class FeatureCache:
    """One file a view. Values are bytes with a scale a channel, which errs by under 0.2%."""

    def __init__(self, folder: Path, backbone_digest: str) -> None:
        self._folder = folder
        self._backbone_digest = backbone_digest
        folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, view: View) -> bool:
        return self._path(view).exists()

    @torch.inference_mode()
    def add(self, view: View, batching: Batching, backbone: ResNet50) -> None:
        image = view.photo.decode(view.sizing)
        if view.mirrored:
            image = replace(image, pixels=image.pixels[:, ::-1].copy())
        batch = batching([image])
        stored = {"size": batch.sizes, "original": torch.tensor([image.original])}
        for name, level in backbone(batch.pixels)._asdict().items():
            cells = level.permute(0, 2, 3, 1)  # never negative: each level ends in a ReLU
            step = cells.amax((0, 1, 2)).clamp_(min=1e-12) / 255
            stored[name] = cells.div_(step).round_().to(torch.uint8).contiguous()
            stored[f"{name}.step"] = step
        write_whole(self._path(view), save(stored))

    def load(self, view: View) -> Example:
        stored = load_file(self._path(view))
        levels = (
            stored[name].float().mul_(stored[f"{name}.step"]).permute(0, 3, 1, 2)
            for name in Features._fields
        )
        size = stored["size"]
        boxes = torch.from_numpy(view.photo.boxes) * (size / stored["original"]).flip(1).repeat(
            1, 2
        )
        if view.mirrored:
            boxes[:, [0, 2]] = size[0, 1] - boxes[:, [2, 0]]
        return Example(Features(*levels), size, boxes)

    def _path(self, view: View) -> Path:
        key = hashlib.sha256(view.photo.path.read_bytes())
        sides = (view.sizing.short_side, view.sizing.long_side, view.sizing.canvas_step)
        key.update(repr((self._backbone_digest, sides, view.mirrored)).encode())
        return self._folder / f"{key.hexdigest()[:32]}.safetensors"
