"""Cuts one page out of a TIFF, as a TIFF of its own, without decoding it.

A long scan is then sent a page at a time, and the server reads each as it would the whole file.
"""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import grpc

from roiserve_client._pages import Stored, open_stored
from roiserve_common.errors import Error, invalid
from roiserve_common.limits import MAX_IMAGE_BYTES
from roiserve_common.pages import page_index
from roiserve_common.tiff_pages import TYPE_BYTES, WHOLE_NUMBER_FORMATS, Layout, page_offsets

_COMPRESSION, _FILL_ORDER, _PREDICTOR = 259, 266, 317
_BITS, _PHOTOMETRIC, _SAMPLES, _PLANES, _SAMPLE_FORMAT = 258, 262, 277, 284, 339
_GDAL_TAGS = {33922, 34264, 34735, 42112, 42113}  # a place on Earth, band names and no data
_GREYS, _CMYK = (0, 1), 5
_EXTRA_SAMPLES, _ALPHAS = 338, ((1,), (2,))
_USUAL_COMPRESSIONS = (1, 2, 3, 4, 5, 7, 8, 32773, 32946)  # none, fax, LZW, JPEG, Deflate, PackBits
_NONE, _OLD_JPEG, _DEFLATE = 1, 6, 8
_STRIP_TAGS, _TILE_TAGS = (273, 279), (324, 325)  # the offsets, and the byte counts
_POINTER_TAGS = (288, 289, 330, 513, 514, 34665, 34853, 40965)  # to free space, overviews and EXIF
_SHORT, _LONG, _POINTER_TYPES = 3, 4, (13, 18)
_HEADER_BYTES, _CHUNK_BYTES = 16, 1 << 20
_CUT_SHORT = "the TIFF is damaged: it ends before this page does"


class _Value(NamedTuple):
    """A tag's values, in the file's byte order."""

    kind: int
    length: int
    data: bytes


class Tiff:
    """A TIFF's pages. Threads may share it. It keeps no file open, and its faults raise `Error`."""

    def __init__(self, file: Stored) -> None:
        self._file = file
        with self._open() as opened:
            self._layout = Layout.of(opened)
            self._offsets = page_offsets(opened)
            self._size = opened.seek(0, io.SEEK_END)
        self.page_count = len(self._offsets)
        self.is_one_image = self._offsets == [self._layout.first_offset]
        """Whether any reader would take its only page, with no other page or thumbnail first."""

    def page(self, number: int | None) -> bytes:
        """A TIFF that has only this page, and fits in a request."""
        offset = self._offsets[page_index(number, self.page_count)]
        with self._open() as file:
            if self.is_one_image and self._size <= MAX_IMAGE_BYTES:
                return self._read(file, 0, self._size)
            tags = self._read_tags(file, offset)
            if self._numbers(tags, _COMPRESSION) == (_OLD_JPEG,):
                return self._unlink_other_pages(file, offset)
            return self._copy(file, tags)

    def whole_numbers(self) -> dict[int, int]:
        """The first page's tags, each with its first value, or 0 if that is no whole number."""
        with self._open() as file:
            tags = self._read_tags(file, self._offsets[0])
        return {tag: (*self._numbers(tags, tag), 0)[0] for tag in tags}

    def is_ordinary(self) -> bool:
        """Whether its first page is a plain image, which any image library shows alike."""
        with self._open() as file:
            tags = self._read_tags(file, self._offsets[0])

        def first(tag: int) -> int:
            return (*self._numbers(tags, tag), 1)[0]

        colours = 1 if first(_PHOTOMETRIC) in _GREYS else 3
        may_be_a_map = not _GDAL_TAGS.isdisjoint(tags)
        if may_be_a_map:  # whose extra band may be infrared, and whose deep samples may be no data
            max_samples, max_bits = colours, 8
        else:
            # Pillow would take a band with no mark for alpha too.
            has_alpha = self._numbers(tags, _EXTRA_SAMPLES) in _ALPHAS
            max_samples = colours + (has_alpha or first(_PHOTOMETRIC) == _CMYK)
            max_bits = 16 if first(_SAMPLES) == 1 else 8
        lengths = self._numbers(tags, _TILE_TAGS[1]) + self._numbers(tags, _STRIP_TAGS[1])
        return (
            first(_SAMPLES) <= max_samples
            and first(_BITS) <= max_bits
            and first(_SAMPLE_FORMAT) == 1
            and 1 in (first(_SAMPLES), first(_PLANES))
            and first(_COMPRESSION) in _USUAL_COMPRESSIONS
            and all(lengths)
        )

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with open_stored(self._file) as file:
                yield file
        except (OSError, ValueError) as error:
            raise invalid(f"cannot read the image: {error}") from None

    def _read(self, file: BinaryIO, offset: int, length: int) -> bytes:
        if offset + length > self._size:
            raise invalid(_CUT_SHORT)
        _check_size(length)
        file.seek(offset)
        return file.read(length)

    def _read_entries(self, file: BinaryIO, offset: int) -> bytes:
        layout = self._layout
        (count,) = layout.tag_count.unpack(self._read(file, offset, layout.tag_count.size))
        return self._read(file, offset + layout.tag_count.size, count * layout.entry.size)

    def _read_tags(self, file: BinaryIO, offset: int) -> dict[int, _Value]:
        layout, tags = self._layout, dict[int, _Value]()
        for tag, kind, count, data in layout.entry.iter_unpack(self._read_entries(file, offset)):
            length = count * TYPE_BYTES.get(kind, 1)
            if tag in _POINTER_TAGS or kind in _POINTER_TYPES or length > self._size:
                continue
            if length > layout.offset.size:
                (start,) = layout.offset.unpack(data)
                data = self._read(file, start, length)
            tags.setdefault(tag, _Value(kind, count, data[:length]))
        return tags

    def _numbers(self, tags: dict[int, _Value], tag: int) -> tuple[int, ...]:
        if tag not in tags or tags[tag].kind not in WHOLE_NUMBER_FORMATS:
            return ()
        kind, count, data = tags[tag]
        return struct.unpack(f"{self._layout.order}{count}{WHOLE_NUMBER_FORMATS[kind]}", data)

    def _value(self, kind: int, *numbers: int) -> _Value:
        form = f"{self._layout.order}{len(numbers)}{WHOLE_NUMBER_FORMATS[kind]}"
        return _Value(kind, len(numbers), struct.pack(form, *numbers))

    def _copy(self, file: BinaryIO, tags: dict[int, _Value]) -> bytes:
        """A new file: the header, the page's strips or tiles, and then its tags."""
        offsets_tag, lengths_tag = _TILE_TAGS if _TILE_TAGS[0] in tags else _STRIP_TAGS
        offsets, lengths = self._numbers(tags, offsets_tag), self._numbers(tags, lengths_tag)
        if not offsets or len(offsets) != len(lengths):
            raise invalid("the TIFF is damaged: it does not say where this page's pixels are")
        segments = list(zip(offsets, lengths))
        compresses = sum(lengths) > MAX_IMAGE_BYTES // 2 and self._is_raw(tags)
        read = self._deflate if compresses else self._read

        out = bytearray(self._read(file, 0, _HEADER_BYTES))
        moved = {segment: (0, 0) for segment in segments if not all(segment)}  # GDAL's empty tiles
        for segment in segments:
            if segment not in moved:  # blank tiles may share their bytes
                data = read(file, *segment)
                moved[segment] = _append(out, data), len(data)
        tags[offsets_tag] = self._value(_LONG, *(moved[segment][0] for segment in segments))
        tags[lengths_tag] = self._value(_LONG, *(moved[segment][1] for segment in segments))
        if compresses:
            tags[_COMPRESSION] = self._value(_SHORT, _DEFLATE)
        self._append_directory(out, tags)
        return bytes(out)

    def _is_raw(self, tags: dict[int, _Value]) -> bool:
        """Whether the samples are stored plainly, so that Deflate would give them back the same."""
        plain = (_COMPRESSION, _FILL_ORDER, _PREDICTOR)
        return all(self._numbers(tags, tag) in ((), (_NONE,)) for tag in plain)

    def _deflate(self, file: BinaryIO, offset: int, length: int) -> bytes:
        compressor, out = zlib.compressobj(level=1), bytearray()
        for done in range(0, length, _CHUNK_BYTES):
            chunk = self._read(file, offset + done, min(_CHUNK_BYTES, length - done))
            out += compressor.compress(chunk)
            _check_size(len(out))
        return bytes(out + compressor.flush())

    def _append_directory(self, out: bytearray, tags: dict[int, _Value]) -> None:
        layout = self._layout
        directory = bytearray(layout.tag_count.pack(len(tags)))
        for tag, (kind, count, data) in sorted(tags.items()):
            if len(data) > layout.offset.size:
                data = layout.offset.pack(_append(out, data))
            directory += layout.entry.pack(tag, kind, count, data)
        directory += layout.offset.pack(0)  # no other follows
        layout.offset.pack_into(out, layout.offset.size, _append(out, directory))

    def _unlink_other_pages(self, file: BinaryIO, offset: int) -> bytes:
        """The whole file, with the other pages unlinked. Old JPEG's tables may lie anywhere."""
        layout, out = self._layout, bytearray(self._read(file, 0, self._size))
        link = offset + layout.tag_count.size + len(self._read_entries(file, offset))
        out[link : link + layout.offset.size] = layout.offset.pack(0)
        layout.offset.pack_into(out, layout.offset.size, offset)
        return bytes(out)


def _append(out: bytearray, data: bytes | bytearray) -> int:
    """Returns where the data went, which is at an even offset."""
    out += bytes(len(out) % 2)
    _check_size(len(out) + len(data))
    out += data
    return len(out) - len(data)


def _check_size(length: int) -> None:
    if length > MAX_IMAGE_BYTES:
        raise Error(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"the page needs more than {MAX_IMAGE_BYTES:,} bytes, which is the limit for one "
            f"image; save the TIFF with JPEG compression, or at a lower resolution",
        )
