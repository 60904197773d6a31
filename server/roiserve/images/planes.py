"""Reads a TIFF that stores each band as a plane, as satellite and microscope software does.

Pillow scrambles some of these, and cannot open others. But it reads any grey TIFF, so each plane
is given to it as one: the same bytes, with a new directory that lists only that plane's strips.
"""

import io
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from roiserve.images.layouts import ALPHAS, BLACK_IS_ZERO, GREYS, PLANAR, RGB, tiff_tags

_JPEG_COMPRESSIONS = (6, 7)  # their tables are not copied, and Pillow reads their planes well
_ASSOCIATED_ALPHA, _LONG = 1, 4
_SHARED_TAGS = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.BitsPerSample, Tag.SampleFormat, Tag.Orientation),
    *(Tag.Compression, Tag.Predictor, Tag.FillOrder),
    *(Tag.RowsPerStrip, Tag.TileWidth, Tag.TileLength),
)
_TAGS_BY_PLANE = (Tag.StripOffsets, Tag.StripByteCounts, Tag.TileOffsets, Tag.TileByteCounts)


class Planes:
    """A planar TIFF of one grey band, or of red, green, blue and any more."""

    def __init__(self, data: bytes, tags: Mapping[int, Any]) -> None:
        self._data, self._tags = data, tags
        self._count = tags.get(Tag.SamplesPerPixel, 1)

    @classmethod
    def of(cls, data: bytes) -> "Planes | None":
        """None for any other file."""
        tags = tiff_tags(data)
        if not tags or tags.get(Tag.PlanarConfiguration) != PLANAR:
            return None
        colours, count = tags.get(Tag.PhotometricInterpretation), tags.get(Tag.SamplesPerPixel, 1)
        is_grey = colours in GREYS and count == 1
        is_rgb = colours == RGB and isinstance(count, int) and count >= 3
        is_plain = (
            set(tags.get(Tag.BitsPerSample, ())) in ({8}, {16})
            and set(tags.get(Tag.SampleFormat, (1,))) == {1}
            and tags.get(Tag.Compression) not in _JPEG_COMPRESSIONS
        )
        return cls(data, tags) if (is_grey or is_rgb) and is_plain else None

    @property
    def has_deep_colour(self) -> bool:
        return bool(self._count > 1 and self._tags[Tag.BitsPerSample][0] == 16)

    def open_plane(self, index: int) -> Image.Image:
        """One band as a grey image, of which only the header has been read."""
        tags = self._tags
        fields = {tag: np.ravel(tags[tag])[:1].tolist() for tag in _SHARED_TAGS if tag in tags}
        for tag in (tag for tag in _TAGS_BY_PLANE if tag in tags):
            fields[tag] = np.reshape(tags[tag], (self._count, -1))[index].tolist()
        colours = tags[Tag.PhotometricInterpretation]
        fields[Tag.PhotometricInterpretation] = [BLACK_IS_ZERO if colours == RGB else colours]
        return Image.open(io.BytesIO(_with_directory(self._data, fields)), formats=["TIFF"])

    def load(self, low_bytes: bool = False) -> Image.Image:
        """The picture. Of 16-bit colours it has only the high bytes, or else the low ones."""
        if self._count == 1:
            (grey := self.open_plane(0)).load()
            return grey
        extra = next(iter(self._tags.get(Tag.ExtraSamples, ())), None) if self._count > 3 else None
        mode = "RGB" if extra not in ALPHAS else "RGBa" if extra == _ASSOCIATED_ALPHA else "RGBA"
        bands = []
        for index in range(len(mode)):
            samples = np.asarray(self.open_plane(index))
            if self.has_deep_colour and not low_bytes:
                samples = samples >> 8
            bands.append(Image.fromarray(samples.astype(np.uint8)))
        picture = Image.merge(mode, bands)
        return picture.convert("RGBA") if mode == "RGBa" else picture


def _with_directory(data: bytes, fields: Mapping[Tag, Sequence[int]]) -> bytes:
    """The TIFF with these fields, as 32-bit numbers, in place of its own."""
    order = "<" if data.startswith(b"II") else ">"
    entries, arrays = b"", b""
    for tag, values in sorted(fields.items()):
        value = values[0] if len(values) == 1 else len(data) + len(arrays)
        entries += struct.pack(f"{order}HHII", tag, _LONG, len(values), value)
        arrays += struct.pack(f"{order}{len(values)}I", *values)
    header = data[:2] + struct.pack(f"{order}HI", 42, len(data) + len(arrays))
    directory = struct.pack(f"{order}H", len(fields)) + entries + bytes(4)
    return b"".join([header, memoryview(data)[len(header) :], arrays, directory])
