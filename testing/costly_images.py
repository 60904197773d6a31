"""Small files that would cost a decoder far more than their bytes or their pixels suggest."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

_ASCII, _LONG = 2, 4


def _saved(image: Image.Image, format: str, **settings: object) -> bytes:
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def _tiny(format: str, **settings: object) -> bytes:
    return _saved(Image.new("RGB", (16, 16), "teal"), format, **settings)


def png_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def repeated_scans(count: int = 10_000, side: int = 1400) -> bytes:
    """A progressive JPEG whose last scan comes `count` times more."""
    jpeg = _saved(Image.new("L", (side, side), 128), "JPEG", progressive=True)
    return jpeg[:-2] + count * jpeg[jpeg.rindex(b"\xff\xda") : -2] + jpeg[-2:]


def empty_segments(count: int = 500_000) -> bytes:
    """A JPEG with four bytes of empty metadata, `count` times."""
    jpeg = _tiny("JPEG")
    return jpeg[:2] + count * b"\xff\xe5\x00\x02" + jpeg[2:]


def empty_png_chunks() -> bytes:
    png = _tiny("PNG")
    return png[:33] + 150_000 * png_chunk(b"IDAT", b"") + png[33:]


def inflating_png_profiles() -> bytes:
    png = _tiny("PNG")
    return png[:33] + 2000 * png_chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(10**6))) + png[33:]


def long_gif_comment() -> bytes:
    gif = _tiny("GIF")
    start = 13 + (6 << (gif[10] & 7))
    return gif[:start] + b"!\xfe" + 150_000 * b"\1x" + b"\0" + gif[start:]


def empty_webp_chunks() -> bytes:
    body = _tiny("WEBP")[8:] + 150_000 * b"JUNK\0\0\0\0"
    return b"RIFF" + struct.pack("<I", len(body)) + body


def empty_bmp_rows() -> bytes:
    """A run-length BMP of 100 megapixels, each of whose rows ends after its first."""
    header = struct.pack("<IiiHHIIiiII", 40, 10_000, 10_000, 1, 8, 1, 0, 0, 0, 1, 0) + bytes(4)
    return b"BM" + struct.pack("<III", 0, 0, 14 + len(header)) + header + 10_000 * b"\1\0\0\0"


def shared_exif_values(format: str) -> bytes:
    """An image whose 2,000 EXIF tags each claim the same 36 kB."""
    tags = b"".join(struct.pack("<HHII", 1000 + n, 7, 36_000, 8) for n in range(2000))
    exif = (b"II*\0\x08\0\0\0" + struct.pack("<H", 2000) + tags).ljust(40_000, b"\0")
    harmless = b"II*\0\x08\0\0\0\1\0" + struct.pack("<HHII", 1000, 7, len(exif) - 26, 26)
    file = _tiny(format, exif=b"Exif\0\0" + harmless.ljust(len(exif), b"\0"))
    start = file.index(b"II*\0")
    if format == "PNG":
        end = start + int.from_bytes(file[start - 8 : start - 4]) + 4
        return file[: start - 8] + png_chunk(b"eXIf", exif) + file[end:]
    return file[:start] + exif + file[start + len(exif) :]


def damaged_fax(rows: int = 14_000) -> bytes:
    """A Group 3 fax with noise in place of most of its codes, on which libtiff prints each row."""
    noise = np.random.default_rng(0)
    page = Image.fromarray(noise.random((rows, 64)) < 0.2)
    fax = np.frombuffer(_saved(page, "TIFF", compression="group3"), np.uint8).copy()
    fax[200:-1000:3] ^= noise.integers(256, size=len(fax[200:-1000:3]), dtype=np.uint8)
    return fax.tobytes()


def tiff_of(tags: dict[int, int | list[int]], data: bytes = b"", pages: int = 1) -> bytes:
    """A grey TIFF of 16 by 16 pixels unless `tags` say otherwise. `data` is at offset 8."""
    entries, arrays = b"", b""
    for tag, value in sorted(({256: 16, 257: 16, 258: 8, 262: 1} | tags).items()):
        values = value if isinstance(value, list) else [value]
        stored = values[0] if len(values) == 1 else 8 + len(data) + len(arrays)
        entries += struct.pack("<HHII", tag, _LONG, len(values), stored)
        arrays += struct.pack(f"<{len(values)}I", *values)
    directory, first = struct.pack("<H", len(entries) // 12) + entries, 8 + len(data) + len(arrays)
    offsets = [first + page * (len(directory) + 4) for page in range(1, pages)]
    chain = b"".join(directory + struct.pack("<I", offset) for offset in (*offsets, 0))
    return b"II*\0" + struct.pack("<I", first) + data + arrays + chain


def one_tile(data: bytes, compression: int, side: int = 16) -> bytes:
    return tiff_of({259: compression, 322: side, 323: side, 324: 8, 325: len(data)}, data)


def huge_tile() -> bytes:
    return one_tile(zlib.compress(bytes(1000)), compression=8, side=60_000)


def many_strips() -> bytes:
    return tiff_of({257: 900_000, 278: 1, 273: 8, 279: 16}, bytes(16))


def many_bands() -> bytes:
    return tiff_of({256: 4000, 257: 4000, 277: 60_000, 273: 0, 279: 0})


def strips_that_share_bytes() -> bytes:
    data = zlib.compress(bytes(16)).ljust(200_000, b"\0")
    return tiff_of({257: 1000, 259: 8, 278: 1, 273: [8] * 1000, 279: [len(data)] * 1000}, data)


def many_pages() -> bytes:
    return tiff_of({273: 8, 279: 256}, bytes(256), pages=20_000)


def shared_tiff_values() -> bytes:
    """A TIFF with 4,000 descriptions, each of which claims the whole file."""
    tags = 4000 * struct.pack("<HHII", 270, _ASCII, 900_000, 8)
    return (b"II*\0\x08\0\0\0" + struct.pack("<H", 4000) + tags).ljust(10**6, b"\0")
