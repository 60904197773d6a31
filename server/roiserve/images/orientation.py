"""Reads an image's orientation from its EXIF or XMP, and nothing else from them.

Pillow loads every EXIF tag to find it. One odd tag then fails a sound image, and many tags that
share a long value take gigabytes.
"""

import re
import struct

from PIL import Image

from roiserve.core.images import Size

Orientation = Image.Transpose | None
"""The rotation or flip that makes an image upright."""

EXIF_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
EXIF_START = b"Exif\0\0"
_QUARTER_TURNS = {EXIF_ORIENTATIONS[orientation] for orientation in (5, 6, 7, 8)}
_ORIENTATION_TAG, _ENTRY_BYTES = 0x0112, 12
_NUMBER_FORMATS = {3: "H", 4: "I", 8: "h", 9: "i"}
_XMP_ORIENTATION = re.compile(rb"tiff:Orientation(?:=[\"']|>)([0-9])")


def read_orientation(exif: bytes, xmp: bytes) -> Orientation:
    """EXIF wins over XMP. If neither can be read, the image is shown as stored, as viewers do."""
    orientation = _exif_orientation(exif) if exif else None
    if orientation is None and (match := _XMP_ORIENTATION.search(xmp)):
        orientation = int(match[1])
    return EXIF_ORIENTATIONS.get(orientation or 1)


def upright_size(size: Size, orientation: Orientation) -> Size:
    return Size(size.width, size.height) if orientation in _QUARTER_TURNS else size


def _exif_orientation(exif: bytes) -> int | None:
    exif = exif.removeprefix(EXIF_START).removeprefix(EXIF_START)  # some writers repeat it
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, directory)
        for entry in range(directory + 2, directory + 2 + count * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, kind = struct.unpack_from(f"{order}HH", exif, entry)
            if tag == _ORIENTATION_TAG:
                return int(struct.unpack_from(order + _NUMBER_FORMATS[kind], exif, entry + 8)[0])
    except (struct.error, KeyError):
        pass
    return None
