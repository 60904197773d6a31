"""Cuts a file down to what its appearance depends on, and limits the count of its parts.

A decoder works for every chunk or block, however empty, and metadata can cost it far more than
pixels, or make it refuse a sound file. `jpeg.py` does the same for a JPEG.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress

from roiserve.core.errors import ImageError
from roiserve.images.orientation import Orientation, read_orientation

MAX_CHUNKS = 100_000

PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_XMP_KEY, _HEX_EXIF_KEY = b"XML:com.adobe.xmp\0", b"Raw profile type exif\0"
_MAX_TEXT_BYTES = 1 << 20
_GIF_SCREEN_BYTES, _GIF_CONTROL_BYTES, _GIF_CONTROL = 13, 8, b"!\xf9"
_RIFF_HEADER_BYTES = 12
_EXIF_ITEM = re.compile(rb"(infe.{8}(?:..)?)Exif", re.DOTALL)


def strip_png(data: bytes) -> tuple[bytes, Orientation]:
    """The PNG with no metadata, and the orientation that its metadata asked for."""
    view, start = memoryview(data), len(PNG_START)
    kept, metadata = [view[:start]], dict[bytes, memoryview]()
    for _ in _bounded_steps("PNG", "chunks"):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        chunk, kind = view[start:end], data[start + 4 : start + 8]
        if kind in _PNG_PIXEL_CHUNKS or (kind == b"tRNS" and _has_valid_crc(chunk)):
            kept.append(chunk)
        elif kind == b"eXIf" and _has_valid_crc(chunk):
            metadata[kind] = chunk
        elif kind in _PNG_TEXT_CHUNKS:
            metadata |= {
                k: chunk for k in (_XMP_KEY, _HEX_EXIF_KEY) if data.startswith(k, start + 8)
            }
        if kind == b"IEND" or (start := end) >= len(data):
            break
    if sum(map(len, kept)) != len(data):
        data = b"".join(kept)
    return data, _png_orientation(metadata) if metadata else None


def _has_valid_crc(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def _png_orientation(chunks: dict[bytes, memoryview]) -> Orientation:
    exif = xmp = b""
    with suppress(ValueError, IndexError, zlib.error):
        if b"eXIf" in chunks:
            exif = bytes(chunks[b"eXIf"][8:-4])
        elif _HEX_EXIF_KEY in chunks:  # ImageMagick's, after a name and a length
            exif = bytes.fromhex(_png_text(chunks[_HEX_EXIF_KEY]).split(b"\n", 3)[3].decode())
        if _XMP_KEY in chunks:
            xmp = _png_text(chunks[_XMP_KEY])
    return read_orientation(exif, xmp)


def _png_text(chunk: memoryview) -> bytes:
    kind, text = bytes(chunk[4:8]), bytes(chunk[8:-4][:_MAX_TEXT_BYTES]).partition(b"\0")[2]
    if kind == b"iTXt":  # after its flags come its language and its translated key
        is_compressed, text = bool(text[0]), text[2:].split(b"\0", 2)[2]
    elif is_compressed := kind == b"zTXt":
        text = text[1:]
    return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES) if is_compressed else text


def strip_gif(data: bytes) -> bytes:
    """The GIF with no extension before its first frame, but the one that gives its transparency."""
    flags = int.from_bytes(data[10:11])
    offset = screen_end = _GIF_SCREEN_BYTES + (6 << (flags & 7) if flags & 0x80 else 0)
    control, is_in_extension = b"", False
    for _ in _bounded_steps("GIF", "blocks"):
        if offset >= len(data) or (
            not is_in_extension and data[offset] in b",;"
        ):  # a frame, or the end
            break
        if is_in_extension:
            is_in_extension, offset = data[offset] > 0, offset + 1 + data[offset]
        elif data.startswith(b"!", offset):
            if data.startswith(_GIF_CONTROL, offset):
                control = data[offset : offset + _GIF_CONTROL_BYTES - 1] + b"\0"
            is_in_extension, offset = True, offset + 2
        else:
            offset += 1
    return b"".join([data[:screen_end], control, memoryview(data)[offset:]])


def strip_avif(data: bytes) -> bytes:
    """The AVIF with its EXIF renamed, so that it is not loaded. Its boxes give its orientation."""
    check_heif_item_count(data)
    return _EXIF_ITEM.sub(rb"\1skip", data)


def check_heif_item_count(data: bytes) -> None:
    """Limits the items of an AVIF or a HEIC, each of which a decoder may look up among all."""
    if data.count(b"infe") > (limit := MAX_CHUNKS // 10):
        raise ImageError(f"the image has more than {limit:,} items; save it again")


def check_webp(data: bytes) -> None:
    offset = _RIFF_HEADER_BYTES
    for _ in _bounded_steps("WebP", "chunks"):
        length = int.from_bytes(data[offset + 4 : offset + 8], "little")
        # An animation's frame has 16 bytes of its own, and then chunks.
        offset += 8 + (16 if data.startswith(b"ANMF", offset) else length + length % 2)
        if offset >= min(len(data), 8 + int.from_bytes(data[4:8], "little")):
            return


def _bounded_steps(format_name: str, parts: str) -> Iterator[int]:
    """Counts a loop's steps, and refuses the file if the loop has not ended by the limit."""
    yield from range(MAX_CHUNKS)
    raise ImageError(f"the {format_name} has more than {MAX_CHUNKS:,} {parts}; save it again")
