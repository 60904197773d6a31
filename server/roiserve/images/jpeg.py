"""A JPEG's segments: their limits, those that a decoder needs, and a missing end marker."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from PIL import Image

from roiserve.core.errors import ImageError
from roiserve.core.images import Size
from roiserve.images.orientation import EXIF_START, Turn, turn_to_upright

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
MAX_SEGMENTS = 4096
MAX_SCANS = 100
"""Each is a pass over the whole image, however few its bytes. Encoders write about ten."""
_MAX_TABLE_BYTES = 1 << 16

_START_OF_IMAGE, _END_OF_IMAGE, _START_OF_SCAN, _EXIF_OR_XMP, _COMMENT = 216, 217, 218, 225, 254
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAMES = (0xC2, 0xC6, 0xCA, 0xCE)
_NOT_TABLES = frozenset((*range(0xE0, 0xF0), _COMMENT, _START_OF_IMAGE, _END_OF_IMAGE))
_COLOUR_SEGMENTS = {0xE0: b"JFIF\0", 0xEE: b"Adobe"}  # they say which colours the samples are
_MIN_COLOUR_SEGMENT = 16
_XMP_START = b"http://ns.adobe.com/xap/1.0/\0"
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # a decoder passes over any other
_SEARCH_BYTES = 1 << 18  # a search holds the interpreter's lock

# The decoder reads a few bytes past the last pixel's.
_PADDINGS = (bytes(16), bytes(range(101, 245, 9)))
_PROGRESSIVE_REPEATS = 1000  # a last scan changes pixels so little that it takes much to show


class Jpeg(NamedTuple):
    """A JPEG that is within the limits."""

    data: bytes
    """The file, with only what its pixels depend on."""
    size: Size
    turn: Turn
    scans: list[bytes]
    """The header of each scan."""
    is_progressive: bool


def read_jpeg(data: bytes) -> Jpeg:
    """Raises `ImageError` for a file over a limit. Any damage is left for a decoder to find."""
    tables, colours, scans = list[bytes](), dict[int, bytes](), list[bytes]()
    frame = exif = xmp = b""
    first_scan, table_bytes, is_progressive = len(data), 0, False
    segments = _segments(data)
    for marker, start, end in segments:
        if marker == _START_OF_SCAN:
            first_scan = start
            scans.append(data[start + 4 : end])
            break
        if marker not in _NOT_TABLES:
            tables.append(data[start:end])
            if (table_bytes := table_bytes + end - start) > _MAX_TABLE_BYTES:
                raise ImageError(f"the JPEG has more than {_MAX_TABLE_BYTES:,} bytes of tables")
            if marker in _FRAMES and not frame:
                frame, is_progressive = data[start + 4 : end], marker in _PROGRESSIVE_FRAMES
        elif marker in _COLOUR_SEGMENTS and end - start >= _MIN_COLOUR_SEGMENT:
            if data.startswith(_COLOUR_SEGMENTS[marker], start + 4):
                colours[marker] = data[start:end]
        elif marker == _EXIF_OR_XMP and data.startswith(EXIF_START, start + 4):
            exif = exif or data[start + 4 : end]
        elif marker == _EXIF_OR_XMP and data.startswith(_XMP_START, start + 4):
            xmp = data[start + 4 : end]

    # If the first scan has every component in full, a decoder reads no other.
    if scans and (is_progressive or scans[0][:1] != frame[5:6]):
        _add_later_scans(data, segments, scans)
    header = b"".join([JPEG_START, *colours.values(), *tables])
    if len(header) != first_scan:
        data = b"".join([header, memoryview(data)[first_scan:]])
    size = Size(int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5]))
    return Jpeg(data, size, turn_to_upright(exif, xmp), scans, is_progressive)


def _add_later_scans(
    data: bytes, segments: Iterator[tuple[int, int, int]], scans: list[bytes]
) -> None:
    for marker, start, end in segments:
        if marker == _END_OF_IMAGE:  # a phone may append a clip, or more pictures
            return
        if marker == _START_OF_SCAN:
            scans.append(data[start + 4 : end])
        if len(scans) > MAX_SCANS:
            raise ImageError(f"the JPEG has more than {MAX_SCANS} scans; save it again")


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start and end. A scan's compressed pixels follow its end."""
    at = len(JPEG_START)
    for _ in range(MAX_SEGMENTS):
        while not (found := _MARKER.search(data, at, at + _SEARCH_BYTES + 1)):
            if (at := at + _SEARCH_BYTES) >= len(data):
                return
        start, at = found.span()
        marker = data[start + 1]
        if marker not in (_START_OF_IMAGE, _END_OF_IMAGE):
            at += int.from_bytes(data[at : at + 2])
        yield marker, start, at
    raise ImageError(f"the JPEG has more than {MAX_SEGMENTS:,} segments; save it again")


def with_ending(jpeg: Jpeg, load: Callable[[bytes], Image.Image]) -> bytes:
    """A JPEG that lacks only its end marker, made loadable. Raises if it lacks pixels too.

    If two different endings give the same picture, none of its pixels came from them.
    """
    if jpeg.is_progressive:
        tails = [padding * _PROGRESSIVE_REPEATS + JPEG_END for padding in _PADDINGS]
    else:  # with the marker, missing rows would be filled with grey
        tails = list(_PADDINGS)
    endings = [jpeg.data.removesuffix(b"\xff") + tail for tail in tails]
    lacks_scans = jpeg.is_progressive and not _has_every_scan(jpeg)
    if lacks_scans or len({_digest(load(ended)) for ended in endings}) > 1:
        raise ValueError("it ends before its last pixel")
    return endings[0]


def _has_every_scan(jpeg: Jpeg) -> bool:
    """Whether a progressive JPEG has begun the last scan of each component's 64 coefficients."""
    finished = Counter[int]()
    for scan in jpeg.scans:
        first, last, precision = scan[-3:]
        for component in scan[1:-3:2]:
            finished[component] += 0 if precision % 16 else last - first + 1
    return set(finished.values()) == {64}


def _digest(picture: Image.Image) -> bytes:
    digest = hashlib.sha256()
    for top in range(0, picture.height, 64):
        digest.update(picture.crop((0, top, picture.width, top + 64)).tobytes())
    return digest.digest()
