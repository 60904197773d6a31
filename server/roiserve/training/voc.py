"""Labelled folders in the Pascal VOC layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from roiserve.errors import DataError, ImageError
from roiserve.images.decoding import DecodedImage, decode
from roiserve.images.sizing import Sizing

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

    def decode(self, sizing: Sizing) -> DecodedImage:
        try:
            return decode(self.path.read_bytes(), sizing)
        except ImageError as error:
            raise DataError(f"{self.path}: {error}") from error


def read_voc(folder: Path, splits: Sequence[str]) -> list[LabelledPhoto]:
    """Reads the first of `splits` that the folder lists."""
    lists = [folder / "ImageSets" / "Main" / f"{split}.txt" for split in splits]
    listing = next((path for path in lists if path.is_file()), None)
    if listing is None:
        raise DataError(f"{folder} is not a VOC folder: found no {' or '.join(map(str, lists))}")
    lines = listing.read_text("utf-8-sig").splitlines()
    names = [line.strip() for line in lines if line.strip()]
    if not names:
        raise DataError(f"{listing} lists no photos")
    return [_read_photo(folder, name) for name in names]


def _read_photo(folder: Path, name: str) -> LabelledPhoto:
    path = folder / "JPEGImages" / f"{name}.jpg"
    annotation = folder / "Annotations" / f"{name}.xml"
    if not path.is_file():
        raise DataError(f"{path} is listed but missing")
    try:
        objects = ElementTree.parse(annotation).findall("object")
        boxes = np.array([_box(item) for item in objects], np.float32).reshape(-1, 4)
        labels = tuple(_text(item, "name") for item in objects)
        difficult = np.array([int(item.findtext("difficult") or 0) for item in objects], np.bool_)
    except (OSError, ElementTree.ParseError, ValueError) as error:
        raise DataError(f"cannot read {annotation}: {error}") from error
    return LabelledPhoto(path, boxes, labels, difficult)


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
