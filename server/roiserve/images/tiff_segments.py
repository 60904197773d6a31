"""Decodes a TIFF page's strips or tiles, within limits on the work that its tags can ask for."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, TiffPage

from roiserve.core.errors import ImageError
from roiserve.images.containers import MAX_CHUNKS
from roiserve.images.jpeg import MAX_SEGMENTS, parse_jpeg
from roiserve.images.limits import BYTES_PER_PIXEL, MAX_SAMPLE_BYTES

_JPEGS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_JPEG_XLS = (COMPRESSION.JPEGXL, COMPRESSION.JPEGXL_DNG)
_COMPRESSIONS = (
    *(COMPRESSION.NONE, COMPRESSION.PACKBITS, COMPRESSION.LZW, COMPRESSION.LZMA, COMPRESSION.ZSTD),
    *(COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.LERC, COMPRESSION.WEBP),
    *(COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4, *_JPEGS, *_JPEG_XLS),
)
_WITH_PREDICTORS = (
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.LZMA,
    COMPRESSION.ZSTD,
)
_MAX_TABLE_BYTES, _MIN_JPEG_SEGMENTS = 4096, 48
_MAX_SHARED_BYTES = 64 << 20  # a writer may point all its blank tiles at one copy
_PIXELS_PER_SEGMENT = 500  # which take as long to decode as a segment takes to start
_JPEG_BLOCK_SIDE = 32
_JPEG_COLOURS = {1: "GRAYSCALE", 3: "RGB", 4: "CMYK"}  # by the count of components
_LERC_START, _ZSTD_START, _LERC_HEADER_BYTES = b"Lerc2 ", b"\x28\xb5\x2f\xfd", 1 << 16
_LERC_DEPTH = slice(22, 26)  # of its header: the values for each pixel


class Segments:
    """A page's strips or tiles. One that is unsupported or over a limit is refused at the start."""

    def __init__(self, page: TiffPage, data: bytes) -> None:
        self._page, self._data = page, data
        self.dtype = _sample_type(page)
        self.no_data = _no_data(page, self.dtype)
        _check_compression(page)
        if page.compression not in _WITH_PREDICTORS:
            page.predictor = 1  # a converter may have left the tag behind, and libtiff ignores it
        self._lengths = _byte_counts(page, len(data))
        is_interleaved_jpeg = page.compression in _JPEGS and page.planarconfig == 1
        self.converts_to_rgb = is_interleaved_jpeg and page.photometric == PHOTOMETRIC.YCBCR
        self._count = math.prod(page.chunked)
        self.cost_in_pixels = self._check_cost()
        """The count of ordinary pixels that would take as much time and memory."""

    def _check_cost(self) -> int:
        page = self._page
        # A tile is decoded whole, however little of it the image covers.
        decoded_bytes = self._count * math.prod(map(int, page.chunks)) * self.dtype.itemsize
        stored_bytes = sum(self._lengths)
        if self._count > MAX_CHUNKS:
            raise ImageError(
                f"the TIFF has more than {MAX_CHUNKS:,} strips or tiles; use larger ones"
            )
        if decoded_bytes > MAX_SAMPLE_BYTES:
            raise ImageError(
                f"the TIFF's strips or tiles hold {decoded_bytes:,} bytes of samples; "
                f"the limit is {MAX_SAMPLE_BYTES:,}"
            )
        if min(len(page.dataoffsets), len(page.databytecounts)) < self._count:
            raise ValueError("it lacks some of its strips or tiles")
        if stored_bytes > len(self._data) + _MAX_SHARED_BYTES:
            raise ValueError("its strips or tiles have more bytes than the file")
        table_bytes = len(page.jpegtables or b"")  # which are read again for each segment
        if table_bytes > _MAX_TABLE_BYTES:
            raise ImageError(f"the TIFF's JPEG tables have more than {_MAX_TABLE_BYTES:,} bytes")
        segments = self._count * (_PIXELS_PER_SEGMENT + table_bytes // BYTES_PER_PIXEL)
        return max(max(decoded_bytes, stored_bytes) // BYTES_PER_PIXEL, segments)

    def read(self, bands: Sequence[int]) -> NDArray[Any]:
        """The samples [height, width, bands]. Only one segment of the other bands is ever held."""
        page = self._page
        size = page.imagelength, page.imagewidth
        samples = np.empty((*size, len(bands)), self.dtype)
        for index in range(self._count):
            _, (plane, _, top, left, _), (_, *shape) = page.decode(None, index)
            # Where each band goes, and where it is in a segment, which has one plane or every band.
            copies = [
                (destination, band - plane)
                for destination, band in enumerate(bands)
                if 0 <= band - plane < shape[2]
            ]
            if copies:
                target = samples[top : top + shape[0], left : left + shape[1]]
                segment = self._decode(index, shape)[: target.shape[0], : target.shape[1]]
                expected = (*target.shape[:2], shape[2]), self.dtype.itemsize
                if (segment.shape, segment.itemsize) != expected:
                    raise ValueError("a strip or tile does not hold what its tags say")
                for destination, source in copies:
                    target[..., destination] = segment[..., source]
        return samples

    def _decode(self, index: int, shape: Sequence[int]) -> NDArray[Any]:
        """One segment, [height, width, bands].

        Some codecs take their size from their own header, and tifffile would let them allocate any
        amount. So we call those ourselves, with an array to fill or after a look at that header.
        """
        page = self._page
        start, length = page.dataoffsets[index], self._lengths[index]
        if not start:  # GDAL leaves out a tile that has no data
            return np.broadcast_to(np.array(self.no_data or 0, self.dtype), shape)
        data = self._data[start : start + length]
        if len(data) < length and page.compression != COMPRESSION.NONE:
            raise ValueError("it ends before its last pixel")
        if page.compression == COMPRESSION.LERC:
            return self._decode_lerc(data, np.zeros(shape, self.dtype))
        if page.compression == COMPRESSION.WEBP:
            out = np.zeros(shape, self.dtype)
            return imagecodecs.webp_decode(data, hasalpha=shape[2] == 4, out=out).reshape(shape)
        if page.compression in _JPEG_XLS:
            return imagecodecs.jpegxl_decode(data, out=np.zeros(shape, self.dtype)).reshape(shape)
        if page.compression in _JPEGS:
            return self._decode_jpeg(data, shape)
        segment, _, _ = page.decode(data, index)
        assert segment is not None
        return np.asarray(segment[0])

    def _decode_jpeg(self, data: bytes, shape: Sequence[int]) -> NDArray[Any]:
        """The TIFF's tags say what the components are. The decoder would guess YCbCr for three."""
        # A page has one JPEG's limit to share, however many it is cut into.
        page, max_segments = self._page, max(_MIN_JPEG_SEGMENTS, MAX_SEGMENTS // self._count)
        jpeg = parse_jpeg(data, max_segments)
        largest = page.tilelength or page.rowsperstrip, shape[1]
        if any(
            side > limit + _JPEG_BLOCK_SIDE for side, limit in zip(jpeg.size, largest, strict=True)
        ):
            raise ValueError("a JPEG in it is larger than its strip or tile")
        colour_space = _JPEG_COLOURS.get(shape[2])
        is_ycbcr = self.converts_to_rgb or (colour_space == "RGB" and page.is_jfif)
        decoded = imagecodecs.jpeg8_decode(
            data,
            tables=page.jpegtables,
            colorspace=None if is_ycbcr else colour_space,
            outcolorspace=colour_space,
        )
        return np.atleast_3d(decoded)

    def _decode_lerc(self, data: bytes, out: NDArray[Any]) -> NDArray[Any]:
        """LERC may be wrapped in Deflate or Zstandard, and has a mask in place of NaN."""
        if not data.startswith(_LERC_START):
            unwrap = (
                imagecodecs.zstd_decode if data.startswith(_ZSTD_START) else imagecodecs.zlib_decode
            )
            data = bytes(unwrap(data, out=2 * out.nbytes + _LERC_HEADER_BYTES))
        if not data.startswith(_LERC_START):
            raise ValueError("a strip or tile in it is not LERC")
        # libtiff moves an 8-bit alpha band that is all or nothing into the mask.
        alpha_is_mask = int.from_bytes(data[_LERC_DEPTH], "little") == out.shape[2] - 1 > 0
        stored = np.zeros_like(out[..., :-1]) if alpha_is_mask else out
        _, is_valid = imagecodecs.lerc_decode(data, masks=True, out=stored)
        if not out.dtype.newbyteorder(self._page.parent.byteorder).isnative:
            stored.byteswap(inplace=True)  # libtiff gave LERC the file's bytes as numbers
        if alpha_is_mask:
            out[..., :-1], out[..., -1] = stored, 255 if is_valid is None else 255 * is_valid
        if is_valid is not None and out.dtype.kind == "f":
            out[~is_valid] = np.nan
        return out


def _byte_counts(page: TiffPage, file_bytes: int) -> list[int]:
    """Some writers give a segment its offset and a count of 0. It then runs up to the next one."""
    starts = list(map(int, page.dataoffsets))
    in_order = sorted({*starts, file_bytes})
    gaps = {start: end - start for start, end in pairwise(in_order) if start}
    pairs = zip(starts, page.databytecounts, strict=False)
    return [int(count) or gaps.get(start, 0) for start, count in pairs]


def _sample_type(page: TiffPage) -> np.dtype[Any]:
    if page.dtype is None or not isinstance(page.bitspersample, int) or page.imagedepth > 1:
        raise ImageError(
            "the TIFF's samples are of mixed or unknown types, or form a volume; "
            "save it with whole numbers or floats of one size, and a page for each slice"
        )
    return np.dtype(np.uint8) if page.dtype.kind == "b" else page.dtype


def _no_data(page: TiffPage, dtype: np.dtype[Any]) -> float | None:
    """GDAL's value for a missing sample, as the samples' type holds it."""
    try:
        value = float(page.tags.valueof("GDAL_NODATA").replace(",", "."))
        with np.errstate(over="ignore"):
            return float(dtype.type(value if dtype.kind == "f" else int(value)).real)
    except (AttributeError, OverflowError, TypeError, ValueError):
        return None


def _check_compression(page: TiffPage) -> None:
    if page.compression not in _COMPRESSIONS:
        raise ImageError(
            f"the TIFF's compression ({int(page.compression)}) is not supported; use LZW or Deflate"
        )
    is_subsampled = page.photometric == PHOTOMETRIC.YCBCR and page.is_subsampled
    if is_subsampled and (page.compression not in _JPEGS or page.planarconfig != 1):
        raise ImageError("the TIFF has subsampled YCbCr that is not a JPEG; save it as RGB")
