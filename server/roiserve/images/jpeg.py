"""A JPEG's segments: their limits, those that describe it, and a missing end marker."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from PIL import Image

from roiserve.core.errors import ImageError
from roiserve.core.images import Size
from roiserve.images.orientation import EXIF_START, Orientation, read_orientation

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
MAX_SEGMENTS = 4096
MAX_SCANS = 100
"""Each is a pass over the whole image, however few its bytes. Encoders write about ten."""

_START_OF_IMAGE, _END_OF_IMAGE, _START_OF_SCAN, _EXIF_OR_XMP = 0xD8, 0xD9, 0xDA, 0xE1
_SOF_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_SOF_MARKERS = (0xC2, 0xC6, 0xCA, 0xCE)
_DHT_DQT_MARKERS = (0xC4, 0xDB)
_ADOBE, _MIN_ADOBE_BYTES = 0xEE, 16  # its segment says which colours the samples are
_XMP_START = b"http://ns.adobe.com/xap/1.0/\0"
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # a decoder passes over any other
_SEARCH_BYTES = 1 << 18  # a search holds the interpreter's lock

# The decoder reads a few bytes past the last pixel's.
_PADDINGS = (bytes(16), bytes(range(101, 245, 9)))
_PROGRESSIVE_REPEATS = 1000  # a last scan changes pixels so little that it takes much to show


class JpegHeader(NamedTuple):
    """What the segments of a JPEG that is within the limits say."""

    stub: bytes
    """Just enough for Pillow to open. It would parse all the rest, which libjpeg reads itself."""
    size: Size
    orientation: Orientation
    scans: list[bytes]
    """The header of each scan."""
    is_progressive: bool


def parse_jpeg(data: bytes, max_segments: int = MAX_SEGMENTS) -> JpegHeader:
    """Raises `ImageError` for a file over a limit. Most damage is left for a decoder to find."""
    frame = first_scan = adobe = exif = xmp = b""
    segments, is_progressive = _segments(data, max_segments), False
    for marker, start, end in segments:
        if marker in _DHT_DQT_MARKERS:
            continue
        segment = data[start:end]
        if marker == _START_OF_SCAN:
            first_scan = segment
            break
        if marker in _SOF_MARKERS and not frame:
            frame, is_progressive = segment, marker in _PROGRESSIVE_SOF_MARKERS
        elif marker == _ADOBE and segment.startswith(b"Adobe", 4):
            adobe = segment if len(segment) >= _MIN_ADOBE_BYTES else adobe
        elif marker == _EXIF_OR_XMP and segment.startswith(EXIF_START, 4):
            exif = exif or segment[4:]
        elif marker == _EXIF_OR_XMP and segment.startswith(_XMP_START, 4):
            xmp = segment
    if not (frame and first_scan):
        raise ValueError("its JPEG header cannot be read")

    # If the first scan has every component in full, a decoder reads no other.
    scans = [first_scan[4:]]
    if is_progressive or first_scan[4:5] != frame[9:10]:
        _add_later_scans(data, segments, scans)
    stub = b"".join([JPEG_START, adobe, frame, first_scan])
    size = Size(int.from_bytes(frame[5:7]), int.from_bytes(frame[7:9]))
    return JpegHeader(stub, size, read_orientation(exif, xmp), scans, is_progressive)


def _add_later_scans(
    data: bytes, segments: Iterator[tuple[int, int, int]], scans: list[bytes]
) -> None:
    for marker, start, end in segments:
        if marker == _END_OF_IMAGE:  # a phone may append a clip, or more images
            return
        if marker == _START_OF_SCAN:
            scans.append(data[start + 4 : end])
        if len(scans) > MAX_SCANS:
            raise ImageError(f"the JPEG has more than {MAX_SCANS} scans; save it again")


def _segments(data: bytes, limit: int) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start and end. A scan's compressed pixels follow its end."""
    offset = len(JPEG_START)
    for _ in range(limit):
        while not (match := _MARKER.search(data, offset, offset + _SEARCH_BYTES + 1)):
            if (offset := offset + _SEARCH_BYTES) >= len(data):
                return
        start, offset = match.span()
        marker = data[start + 1]
        if marker not in (_START_OF_IMAGE, _END_OF_IMAGE):
            offset += int.from_bytes(data[offset : offset + 2])
        yield marker, start, offset
    raise ImageError(f"the JPEG has more than {limit:,} segments; save it again")


def repair_missing_eoi(
    data: bytes, jpeg: JpegHeader, load: Callable[[bytes], Image.Image]
) -> bytes:
    """A JPEG that lacks only its end marker, made loadable. Raises if it lacks pixels too.

    If two different endings give the same image, none of its pixels came from them.
    """
    if jpeg.is_progressive:
        tails = [padding * _PROGRESSIVE_REPEATS + JPEG_END for padding in _PADDINGS]
    else:  # with the marker, missing rows would be filled with grey
        tails = list(_PADDINGS)
    endings = [data.removesuffix(b"\xff") + tail for tail in tails]
    lacks_scans = jpeg.is_progressive and not _has_every_scan(jpeg)
    if lacks_scans or len({_digest(load(ended)) for ended in endings}) > 1:
        raise ValueError("it ends before its last pixel")
    return endings[0]


def _has_every_scan(jpeg: JpegHeader) -> bool:
    """Whether a progressive JPEG has begun the last scan of each component's 64 coefficients."""
    finished = Counter[int]()
    for scan in jpeg.scans:
        first, last, precision = scan[-3:]
        for component in scan[1:-3:2]:
            finished[component] += 0 if precision % 16 else last - first + 1
    return set(finished.values()) == {64}


def _digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256()
    for top in range(0, image.height, 64):
        digest.update(image.crop((0, top, image.width, top + 64)).tobytes())
    return digest.digest()
