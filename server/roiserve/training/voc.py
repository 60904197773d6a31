"""Labelled folders in the Pascal VOC layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from roiserve.errors import DataError, ImageError
from roiserve.images.decoding import DecodedImage, decode
from roiserve.images.sizing import Size, Sizing

TRAINING_SPLITS = ("trainval", "train")
TEST_SPLITS = ("test", "val")


@dataclass(frozen=True)
class LabelledPhoto:
    path: Path
    boxes: NDArray[np.float32]
    """[K, 4] as x1, y1, x2, y2, where the photo spans 0 to its width and 0 to its height."""
    labels: tuple[str, ...]
    difficult: NDArray[np.bool_]
    """[K]: objects that count neither as hits nor as misses."""
    stated_size: Size | None = None

    def decode(self, sizing: Sizing) -> DecodedImage:
        try:
            image = decode(self.path.read_bytes(), sizing)
        except ImageError as error:
            raise DataError(f"{self.path}: {error}") from error
        if image.original != self.stated_size == image.original[::-1]:
            raise DataError(
                f"{self.path} was labelled on its side: its annotation swaps the width and height "
                f"that it has once its EXIF orientation is applied"
            )
        return image


def read_voc(folder: Path, splits: Sequence[str]) -> list[LabelledPhoto]:
    """Reads the first of `splits` that the folder lists."""
    names = listed_names(folder, splits)
    if not names:
        lists = " or ".join(f"ImageSets/Main/{split}.txt" for split in splits)
        raise DataError(f"{folder} lists no photos: found no {lists} with names in it")
    return [_read_photo(folder, name) for name in names]


def listed_names(folder: Path, splits: Sequence[str]) -> list[str]:
    for split in splits:
        if (listing := folder / "ImageSets" / "Main" / f"{split}.txt").is_file():
            lines = listing.read_text("utf-8-sig", errors="replace").splitlines()
            return [line.strip() for line in lines if line.strip()]
    return []


def _read_photo(folder: Path, name: str) -> LabelledPhoto:
    path = folder / "JPEGImages" / f"{name}.jpg"
    annotation = folder / "Annotations" / f"{name}.xml"
    if not path.is_file():
        raise DataError(f"{path} is listed but missing")
    try:
        root = ElementTree.parse(annotation)
        size = Size(*(int(float(root.findtext(f"size/{side}") or 0)) for side in Size._fields))
        objects = root.findall("object")
        boxes = np.array([_box(item) for item in objects], np.float32).reshape(-1, 4)
        labels = tuple(_text(item, "name") for item in objects)
        difficult = np.array([int(item.findtext("difficult") or 0) for item in objects], np.bool_)
    except (OSError, ElementTree.ParseError, ValueError, OverflowError) as error:
        raise DataError(f"cannot read {annotation}: {error}") from error
    return LabelledPhoto(path, boxes, labels, difficult, size)


def _box(item: ElementTree.Element) -> tuple[float, float, float, float]:
    corners = [float(_text(item, f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")]
    x1, y1, x2, y2 = corners
    if not (np.isfinite(corners).all() and x1 <= x2 and y1 <= y2):
        raise ValueError(f"{corners} is not a box")
    return x1 - 1, y1 - 1, x2, y2  # VOC counts pixels from 1, and includes the last


def _text(item: ElementTree.Element, tag: str) -> str:
    text = (item.findtext(tag) or "").strip()
    if not text:
        raise ValueError(f"an object has no {tag}")
    return text
