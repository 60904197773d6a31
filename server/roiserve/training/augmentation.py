"""How training shows an image to the model: whole or in tiles, scaled and mirrored."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from roiserve.core.errors import DataError, ImageError, RequestError
from roiserve.core.images import Crop, DecodedImage, DecodeOptions, Size
from roiserve.images.decoder import decode_crop, decode_full_size
from roiserve.images.size_policy import SizePolicy
from roiserve.images.tiles import inference_crops
from roiserve.models.backbones.resnet import ResNet
from roiserve.models.detector import ImageBatch
from roiserve.models.preprocessing.collate import Collator
from roiserve.training.datasets import LabelledImage

_MIRRORED_SCALE = 5 / 6
_MULTISCALE_FACTORS = (1, 5 / 6, 7 / 6, 2 / 3, 4 / 3)
_MIN_ZOOM, _MAX_ZOOM = 0.7, 2.0
_NEGATIVE_TILE_RATIO = 0.25
# A crop's object is neither learnt nor background if the crop shows too little of it.
_MIN_VISIBLE_SHARE = 0.4
_MIN_SIDE_AT_INPUT = 8


@dataclass(frozen=True)
class AugmentedView:
    """One way of showing an image, or a crop of it, to the trunk."""

    image: LabelledImage
    sizing: SizePolicy
    mirrored: bool
    crop: Crop | None = None

    @property
    def original(self) -> Size:
        return self.crop.size if self.crop else self.image.size

    @property
    def resized(self) -> Size:
        return self.sizing.resized(self.original)

    @cached_property
    def cropped(self) -> LabelledImage:
        """The image's labels in the frame of the crop, before any resizing or mirroring."""
        if self.crop is None:
            return self.image
        return _crop_labels(self.image, self.crop, self.resized.width / self.original.width)

    def batch(self, collator: Collator) -> ImageBatch:
        image = self._decode()
        if self.mirrored:
            image = replace(image, pixels=image.pixels[:, ::-1].copy())
        return collator([image])

    def boxes(self) -> Tensor:
        """The boxes of `cropped` [K, 4], in this view's pixels."""
        scale = torch.tensor(self.resized) / torch.tensor(self.original)
        boxes = torch.from_numpy(self.cropped.boxes) * scale.flip(0).repeat(2)
        if self.mirrored:
            boxes[:, [0, 2]] = self.resized.width - boxes[:, [2, 0]]
        return boxes

    def to_image_coordinates(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Takes coordinates from this view's pixels to those of the whole upright image."""
        crop = self.crop or Crop.whole(self.image.size)
        across, down = x / self.resized.width, y / self.resized.height
        if self.mirrored:
            across = 1 - across
        return crop.x1 + across * crop.size.width, crop.y1 + down * crop.size.height

    def _decode(self) -> DecodedImage:
        if self.crop is None:
            return self.image.decode(self.sizing)
        image = _decode_cached(self.image.path, self.image.decode_options)
        return decode_crop(image, self.crop, self.sizing)


def image_views(
    image: LabelledImage, sizing: SizePolicy, *, cached: bool = True
) -> list[AugmentedView]:
    """The first is as it is served. Each cached view costs disk, so one has two augmentations."""
    scales = (1, _MIRRORED_SCALE) if cached else _MULTISCALE_FACTORS * 2
    return [
        AugmentedView(image, _scale_policy(sizing, scale), mirrored=index % 2 == 1)
        for index, scale in enumerate(scales)
    ]


def tile_views(
    images: Sequence[LabelledImage], sizing: SizePolicy, tile: int, *, cached: bool = True
) -> list[list[AugmentedView]]:
    """A row of views for each crop that a tiled request would run, the first as it is served.

    Most tiles of a large image are empty and teach little, so only some of those are kept.
    """
    sizing = _scale_policy(sizing, 1)
    served = [
        AugmentedView(image, sizing, False, crop)
        for image in images
        for crop in _inference_crops(image, tile, sizing)
    ]
    is_kept = np.array([not view.cropped.crowd.all() for view in served], np.bool_)
    empty = np.random.default_rng(0).permutation(np.flatnonzero(~is_kept))
    is_kept[empty[: round(_NEGATIVE_TILE_RATIO * is_kept.sum())]] = True
    count = 2 if cached else 2 * len(_MULTISCALE_FACTORS)
    return [
        [view, *(_random_crop(view, index) for index in range(1, count))]
        for view in compress(served, is_kept)
    ]


def _inference_crops(image: LabelledImage, tile: int, sizing: SizePolicy) -> list[Crop]:
    try:
        return inference_crops(image.size, tile, sizing)
    except RequestError as error:
        raise DataError(f"{image.path}: {error}") from error


def _random_crop(view: AugmentedView, index: int) -> AugmentedView:
    """Another crop near a tile, larger or smaller. It is the same in every run, for the cache."""
    assert view.crop is not None
    random = np.random.default_rng([zlib.crc32(view.image.boxes.tobytes()), *view.crop, index])
    zoom = np.exp(random.uniform(np.log(_MIN_ZOOM), np.log(_MAX_ZOOM)))
    limits = np.array(view.image.size[::-1])
    sides = np.ceil(np.array(view.original[::-1]) / zoom).clip(max=limits)

    objects = view.cropped.boxes[~view.cropped.crowd]
    target = random.choice(objects) if len(objects) else np.array(Crop.whole(view.original))
    centre = view.crop[:2] + (target[:2] + target[2:]) / 2
    start = (centre - sides * random.uniform(0.2, 0.8, 2)).round().clip(0, limits - sides)
    crop = Crop(*map(int, (*start, *(start + sides))))
    return AugmentedView(view.image, view.sizing, index % 2 == 1, crop)


def _scale_policy(sizing: SizePolicy, scale: float) -> SizePolicy:
    short, long = (round(side * scale) for side in (sizing.short_side, sizing.long_side))
    return replace(sizing, short_side=short, long_side=long, canvas_step=ResNet.STRIDE)


def _crop_labels(image: LabelledImage, crop: Crop, scale: float) -> LabelledImage:
    """The labels inside a crop, which the model sees enlarged by `scale`."""
    origin, limits = np.tile(crop[:2], 2), np.tile(crop.size[::-1], 2)
    boxes = (image.boxes - origin).clip(0, limits).astype(np.float32)
    sides, whole_sides = boxes[:, 2:] - boxes[:, :2], image.boxes[:, 2:] - image.boxes[:, :2]
    is_inside = (sides > 0).all(1)

    # No tile can show much of an object that is larger than itself.
    most_visible = np.minimum(whole_sides, limits[:2]).prod(1)
    is_clear = sides.prod(1) >= _MIN_VISIBLE_SHARE * most_visible
    if scale < 1:  # as in the pass over the whole image, which leaves small objects to the tiles
        is_clear &= np.sqrt(sides.prod(1)) * scale >= _MIN_SIDE_AT_INPUT
    return LabelledImage(
        image.path,
        crop.size,
        boxes[is_inside],
        tuple(compress(image.labels, is_inside)),
        image.difficult[is_inside],
        (image.crowd | ~is_clear)[is_inside],
        tuple(compress(image.segmentations, is_inside)),
        image.decode_options,
    )


@lru_cache(maxsize=4)  # an image's tiles are cached one after another, by a few threads
def _decode_cached(path: Path, options: DecodeOptions) -> Image.Image:
    try:
        return decode_full_size(path.read_bytes(), options)
    except ImageError as error:
        raise DataError(f"{path}: {error}") from error


def clear_image_cache() -> None:
    """Frees the decoded images that crops were last taken from."""
    _decode_cached.cache_clear()
