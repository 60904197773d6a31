"""Second tries at a JPEG or a PNG whose pixels are sound, but which Pillow turns away."""

import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator

from PIL import ExifTags, Image

_PNG_START, _JPEG_START, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_PNG_APPEARANCE_CHUNKS = (b"tRNS", b"eXIf")
_JPEG_APPLICATION_MARKERS, _JPEG_START_OF_SCAN = range(0xE0, 0xF0), 0xDA
_JPEG_COLOUR_SEGMENTS = (b"Adobe", b"JFIF\0")  # they say which colours the samples are
_MIN_SEGMENT = 16
# The decoder reads a few bytes past the last pixel's.
_PADDINGS = (bytes(16), bytes(range(101, 245, 9)))
_PROGRESSIVE_REPEATS = 1000  # a last scan changes pixels so little that it takes much to show
_JPEG_SCAN = re.compile(rb"\xff\xda\x00.([\x01-\x04])", re.DOTALL)


def without_metadata(data: bytes) -> bytes:
    """A PNG or a JPEG with only what its appearance depends on. Any other file stays as it is."""
    if data.startswith(_PNG_START):
        return b"".join([_PNG_START, *_needed_chunks(memoryview(data))])
    if data.startswith(_JPEG_START):
        return b"".join([_JPEG_START, *_needed_segments(memoryview(data))])
    return data


def with_jpeg_ending(data: bytes, progressive: bool, load: Callable[[bytes], Image.Image]) -> bytes:
    """A JPEG that lacks only its end marker, made loadable. Raises if it lacks pixels too.

    If two different endings give the same picture, none of its pixels came from them.
    """
    if progressive:
        tails = [padding * _PROGRESSIVE_REPEATS + _JPEG_END for padding in _PADDINGS]
    else:  # with the marker, missing rows would be filled with grey
        tails = list(_PADDINGS)
    endings = [data.removesuffix(b"\xff") + tail for tail in tails]
    if (progressive and not _has_every_scan(data)) or len(
        {_digest(load(ended)) for ended in endings}
    ) > 1:
        raise ValueError("it ends before its last pixel")
    return endings[0]


def _has_every_scan(jpeg: bytes) -> bool:
    """Whether a progressive JPEG has begun the last scan of each component's 64 coefficients."""
    bare, finished = without_metadata(jpeg), Counter[int]()
    for scan in _JPEG_SCAN.finditer(bare):
        end = scan.end() + 2 * ord(scan[1])
        first, last, precision = bare[end : end + 3]
        for component in bare[scan.end() : end : 2]:
            finished[component] += 0 if precision % 16 else last - first + 1
    return set(finished.values()) == {64}


def _digest(picture: Image.Image) -> bytes:
    digest = hashlib.sha256()
    for top in range(0, picture.height, 64):
        digest.update(picture.crop((0, top, picture.width, top + 64)).tobytes())
    return digest.digest()


def _needed_chunks(png: memoryview) -> Iterator[memoryview]:
    start = len(_PNG_START)
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        chunk, kind = png[start:end], bytes(png[start + 4 : start + 8])
        if kind in _PNG_PIXEL_CHUNKS or (kind in _PNG_APPEARANCE_CHUNKS and _is_intact(chunk)):
            yield chunk
        if kind == b"IEND":
            return
        start = end


def _is_intact(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def _needed_segments(jpeg: memoryview) -> Iterator[bytes | memoryview]:
    start = len(_JPEG_START)
    while start + 4 < len(jpeg) and jpeg[start] == 0xFF and jpeg[start + 1] != _JPEG_START_OF_SCAN:
        end = start + 2 + int.from_bytes(jpeg[start + 2 : start + 4])
        segment = jpeg[start:end]
        names_colours = segment[4:9] in _JPEG_COLOUR_SEGMENTS and len(segment) >= _MIN_SEGMENT
        if jpeg[start + 1] not in _JPEG_APPLICATION_MARKERS or names_colours:
            yield segment
        elif bytes(segment[4:10]) == b"Exif\0\0":
            yield _only_orientation(bytes(segment[4:]))
        start = end
    yield jpeg[start:]


def _only_orientation(exif: bytes) -> bytes:
    """An EXIF segment with no other tag, or nothing if the orientation cannot be read."""
    stored, kept = Image.Exif(), Image.Exif()
    try:
        stored.load(exif)
        kept[ExifTags.Base.Orientation] = int(stored[ExifTags.Base.Orientation])
        body = kept.tobytes()
    except Exception:  # Pillow raises many types
        return b""
    return b"\xff\xe1" + (2 + len(body)).to_bytes(2) + body
