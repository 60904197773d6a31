"""From what an annotation file says to an image with usable boxes."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from roiserve.core.errors import ImageError
from roiserve.core.images import DEFAULT_DECODE_OPTIONS, DecodedImage, DecodeOptions, Size
from roiserve.images.decoder import decode, decode_file
from roiserve.images.loader import read_header
from roiserve.images.size_policy import SizePolicy
from roiserve.system.resources import cores
from roiserve.training.datasets.segmentations import Segmentation
from roiserve_common.limits import MAX_PIXELS
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
_THUMBNAIL = SizePolicy(32, 32, canvas_step=32, reduced_decoding=True)
_MAX_DECODERS = 4
_EDGE_TOLERANCE = 1.02
LABEL_STUDIO = "Label Studio"
# Whether x and y, in the stored pixels, run backwards once a quarter turn has swapped them.
_FLIPS = {
    Image.Transpose.TRANSPOSE: (False, False),
    Image.Transpose.ROTATE_270: (False, True),
    Image.Transpose.ROTATE_90: (True, False),
    Image.Transpose.TRANSVERSE: (True, True),
}


class AnnotatedObject(NamedTuple):
    """An object as an annotation file gives it."""

    label: str
    box: Sequence[float]
    """x1, y1, x2, y2, where the annotation's frame spans 0 to its width and 0 to its height."""
    difficult: bool = False
    crowd: bool = False
    segmentation: Any = None
    """Its mask, if it has one: polygons in the same frame, or run lengths, as in COCO."""
    degrees: float = 0
    """How far the box is rotated about its centre."""


@dataclass
class Annotation:
    """What an annotation file says of one image, before that image has been found or opened."""

    source: Path
    image_name: str
    frame: Size | None
    """The size that it gives the image. (1, 1) means shares of the upright image."""
    split: str | None = None
    fallback_name: str = ""
    """To try if no image has the first."""
    image: Path | None = None
    """Where the layout leaves no doubt."""
    objects: list[AnnotatedObject] = field(default_factory=list)
    has_upright_boxes: bool = False
    """Whether its tool draws on the upright image, even if it gives the size as it is stored."""


@dataclass(frozen=True)
class LabelledImage:
    """An image's file, with its objects in the pixels of the upright image."""

    path: Path
    size: Size
    boxes: NDArray[np.float32]
    """[K, 4] as x1, y1, x2, y2, where the upright image spans 0 to its width and height."""
    labels: tuple[str, ...]
    difficult: NDArray[np.bool_]
    """[K]: objects that are trained on, but count neither as hits nor as misses."""
    crowd: NDArray[np.bool_]
    """[K]: regions of unlabelled objects, where nothing is learnt or counted."""
    segmentations: tuple[Segmentation | None, ...] = ()
    """[K]: each object's mask, if it has one."""
    decode_options: DecodeOptions = DEFAULT_DECODE_OPTIONS

    @property
    def ignored(self) -> NDArray[np.bool_]:
        """[K]: objects that evaluation does not count."""
        return self.difficult | self.crowd

    def decode(self, sizing: SizePolicy) -> DecodedImage:
        return decode_file(self.path, sizing, self.decode_options)

    def require_readable(self) -> None:
        """Raises `ImageError` or `OSError` if the whole file cannot be decoded."""
        decode(self.path.read_bytes(), _THUMBNAIL, self.decode_options)

    def mask_rle(self, index: int) -> dict[str, Any]:
        """An object's mask as COCO's RLE. A `ValueError` names the object and the cause."""
        try:
            if (segmentation := self.segmentations[index]) is None:
                raise ValueError("it has none")
            return segmentation.rle(self.size)
        except ValueError as error:
            raise ValueError(f"the {self.labels[index]} in {self.path}: {error}") from None


def set_decode_options(
    options: DecodeOptions, images: Sequence[LabelledImage]
) -> list[LabelledImage]:
    """The same images, to be read with these bands and this range."""
    return [replace(image, decode_options=options) for image in images]


def warn_unreadable(image: LabelledImage, error: Exception) -> None:
    _log.warning("warning: %s: left out, since %s", image.path, error)


def drop_unreadable(images: Sequence[LabelledImage]) -> list[LabelledImage]:
    """Decodes each image once, and leaves out with a warning those that fail."""

    def is_readable(image: LabelledImage) -> bool:
        try:
            image.require_readable()
        except (ImageError, OSError) as error:
            warn_unreadable(image, error)
            return False
        return True

    with ThreadPoolExecutor(min(cores(), _MAX_DECODERS)) as decoders:
        results = track_progress(decoders.map(is_readable, images), len(images), "Checking photos")
        return list(compress(images, list(results)))


@np.errstate(all="ignore")  # corners that overflow are reported below
def to_labelled_image(
    path: Path, annotation: Annotation, warnings: list[str]
) -> LabelledImage | None:
    """Fits an annotation to its image, with a warning for all that it leaves out or changes."""
    try:
        size, orientation = read_header(path)
    except ImageError as error:
        warnings.append(f"{path}: left out, since {error}")
        return None
    frame = mask_frame = annotation.frame or size
    mask_orientation = None
    boxes = np.array(list(map(_axis_aligned_box, annotation.objects)), np.float64).reshape(-1, 4)
    where = f"{annotation.source}: {path.name}"
    if max(frame) > MAX_PIXELS:
        warnings.append(
            f"{where} is left out, since no photo has the size that it is labelled with"
        )
        return None
    if frame not in (size, (1, 1)):
        sizes = f"{size.width}x{size.height}, but labelled as {frame.width}x{frame.height}"
        if frame.has_same_aspect_ratio(size):
            warnings.append(f"{where} is {sizes}, so its boxes are scaled")
        elif orientation in _FLIPS and frame.has_same_aspect_ratio(Size(*size[::-1])):
            if _are_upright(boxes, frame, annotation.has_upright_boxes):
                mask_frame = Size(*frame[::-1])
                if not annotation.has_upright_boxes:
                    warnings.append(f"{where} is {sizes}, but its boxes only fit it upright")
            else:
                warnings.append(
                    f"{where} was labelled on its side, so its boxes are turned upright"
                )
                boxes, mask_orientation = (
                    _transpose_boxes(boxes, frame, *_FLIPS[orientation]),
                    orientation,
                )
            frame = Size(*frame[::-1])
        else:
            warnings.append(f"{where} is left out, since it is {sizes}")
            return None
    limits = np.tile(size[::-1], 2)
    boxes *= limits / np.tile(frame[::-1], 2)

    kept = []
    for index, (obj, box) in enumerate(zip(annotation.objects, boxes, strict=True)):
        if reason := _reason_to_drop(obj, box, limits):
            corners = ", ".join(f"{corner:g}" for corner in obj.box)
            warnings.append(f"{where}: the {obj.label} box ({corners}) is left out, since {reason}")
        else:
            kept.append(index)
    objects = [annotation.objects[index] for index in kept]
    masks = [obj.segmentation for obj in objects]
    return LabelledImage(
        path,
        size,
        boxes[kept].clip(0, limits).astype(np.float32),
        tuple(obj.label for obj in objects),
        np.array([obj.difficult for obj in objects], np.bool_),
        np.array([obj.crowd for obj in objects], np.bool_),
        tuple(Segmentation(mask, mask_frame, mask_orientation) if mask else None for mask in masks),
    )


def _axis_aligned_box(obj: AnnotatedObject) -> Sequence[float]:
    """The axis-aligned box around a rotated one."""
    if not obj.degrees:
        return obj.box
    x1, y1, x2, y2 = obj.box
    if not (math.isfinite(obj.degrees) and x1 < x2 and y1 < y2):
        return [math.nan] * 4
    cos, sin = (abs(part(math.radians(obj.degrees))) for part in (math.cos, math.sin))
    width, height = cos * (x2 - x1) + sin * (y2 - y1), sin * (x2 - x1) + cos * (y2 - y1)
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _are_upright(boxes: NDArray[np.float64], sideways: Size, by_default: bool) -> bool:
    """Whether boxes were drawn on the upright image, though its size is given on its side."""
    fit_sideways, fit_upright = (
        not (boxes[:, 2:] > _EDGE_TOLERANCE * np.array(limits)).any()
        for limits in (sideways[::-1], sideways)
    )
    return by_default if fit_sideways == fit_upright else fit_upright


def _transpose_boxes(
    boxes: NDArray[np.float64], stored: Size, reverse_x: bool, reverse_y: bool
) -> NDArray[np.float64]:
    x, y = boxes[:, 0::2], boxes[:, 1::2]
    x = stored.width - x[:, ::-1] if reverse_x else x
    y = stored.height - y[:, ::-1] if reverse_y else y
    return np.stack([y, x], axis=2).reshape(-1, 4)


def _reason_to_drop(
    obj: AnnotatedObject, box: NDArray[np.float64], limits: NDArray[np.int64]
) -> str | None:
    if not obj.label:
        return "it has no class"
    if not np.isfinite(box).all():
        return "its corners are not numbers"
    if (box[2:] - box[:2] <= 1).any():
        return "it is inverted, or no more than a pixel across"
    inside = box.clip(0, limits)
    if np.prod(inside[2:] - inside[:2]) < np.prod(box[2:] - box[:2]) / 4:
        return "it lies mostly outside the photo"
    return None
