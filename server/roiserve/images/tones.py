"""Turns a decoded picture's samples, of any depth, into the 8-bit RGB that a model takes."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

_MAX_SMALL_SHARE = 1 / 4  # of the range, which is what 14 bits in 16 use
_MIN_OUTLIERS, _OUTLIER_SHARE = 4, 1e-4
_PIXELS_PER_STRIP = 1 << 20
_GDAL_NO_DATA_TAG, _NO_DATA = 42113, re.compile(r"\d{1,5}\b")

Strips = Callable[[tuple[int, int, int, int]], NDArray[Any]]
"""Gives the samples inside a box of a picture."""


def on_white(image: Image.Image) -> Image.Image:
    """The picture as RGB. It is laid on a white page, since alpha may hide any colours."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def deep_grey_to_bytes(grey: Image.Image) -> Image.Image:
    """Scales deep grey down. Pillow leaves it as stored, which may be 12 bits, or inverted."""

    def samples(box: tuple[int, int, int, int]) -> NDArray[Any]:
        return np.asarray(grey.crop(box))

    tags = getattr(grey, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    no_data = _NO_DATA.match(str(tags.get(_GDAL_NO_DATA_TAG, "")))
    tones = _tone_table(grey, samples, bits, int(no_data[0]) if no_data else None)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        tones = ~tones
    if isinstance(transparent := grey.info.get("transparency"), int):
        tones[transparent] = 255
    result = Image.new("L", grey.size)
    for box in _strips(grey):
        result.paste(Image.fromarray(tones[samples(box)]), box)
    return result


def stretch_deep_colour(high: Image.Image, low_bytes: Callable[[], Image.Image]) -> None:
    """Stretches a 16-bit RGB or RGBA picture in place, if it uses a small part of its range.

    Pillow keeps only each sample's `high` byte. `low_bytes` decodes the other, if it is needed.
    """
    bands = np.array(high.histogram()).reshape(-1, 256)
    darkest, brightest = _without_outliers(bands[:3].sum(0))
    if brightest - darkest > _MAX_SMALL_SHARE * 256:
        return
    if high.mode == "RGBA" and not bands[3, round(_MAX_SMALL_SHARE * 256) :].any():
        high.putalpha(255)  # a sensor's fourth band, which many writers mark as alpha
    low = low_bytes()

    def samples(box: tuple[int, int, int, int]) -> NDArray[Any]:
        upper, lower = (np.asarray(part.crop(box))[..., :3] for part in (high, low))
        return np.asarray(upper.astype(np.uint16) << 8 | lower)

    tones = _tone_table(high, samples, bits=16)
    for box in _strips(high):
        strip = np.array(high.crop(box))
        strip[..., :3] = tones[samples(box)]
        high.paste(Image.fromarray(strip), box)


def _tone_table(
    picture: Image.Image, samples: Strips, bits: int, no_data: int | None = None
) -> NDArray[np.uint8]:
    """The byte for each sample's value: its top bits, unless the picture needs stretching.

    Sensors store 10 to 14 bits, or temperatures, in 16. Their top bits would be almost flat.
    """
    values = np.arange(1 << 16)
    counts = np.zeros_like(values)
    for box in _strips(picture):
        counts += np.bincount(samples(box).ravel(), minlength=len(values))
    if counts[values != no_data].any():
        counts[values == no_data] = 0
    used = np.flatnonzero(counts)
    for darkest, brightest in ((used[0], used[-1]), _without_outliers(counts)):
        if 0 < brightest - darkest < _MAX_SMALL_SHARE * (1 << bits):
            stretched = (values - darkest) * 255 / (brightest - darkest)
            return np.asarray(np.rint(stretched).clip(0, 255), np.uint8)
    return (values >> bits - 8).astype(np.uint8)


def _without_outliers(counts: NDArray[Any]) -> tuple[int, int]:
    """A histogram's range, but for a sensor's few dead or hot pixels."""
    below = counts.cumsum()
    outliers = min(_MIN_OUTLIERS + _OUTLIER_SHARE * below[-1], below[-1] // 100)
    return int(below.searchsorted(outliers, "right")), int(below.searchsorted(below[-1] - outliers))


def _strips(picture: Image.Image) -> Iterator[tuple[int, int, int, int]]:
    """Boxes of whole rows. Working on one at a time keeps NumPy's copies small."""
    rows = max(1, _PIXELS_PER_STRIP // picture.width)
    for top in range(0, picture.height, rows):
        yield 0, top, picture.width, min(top + rows, picture.height)
