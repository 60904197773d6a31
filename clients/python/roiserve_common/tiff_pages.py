"""Which of a TIFF's directories are pages, as opposed to overviews, thumbnails and masks.

It reads only the directories' entries, within fixed limits, and needs no library. A TIFF library
loads every value that a directory declares, which a small file can make gigabytes.
"""

import io
import math
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_DIRECTORIES, _MAX_TAGS, _MAX_NUMBERS = 10_000, 500_000, 2_000_000
_MAX_THUMBNAIL_SIDE = 256

_NEW_SUBFILE_TYPE, _SUBFILE_TYPE, _WIDTH, _HEIGHT, _TILE_WIDTH = 254, 255, 256, 257, 322
_REDUCED_OR_MASK, _OLD_REDUCED = 0b101, 2
_PAGE, _OLD_PAGE = 0b10, 3
WHOLE_NUMBER_FORMATS = {3: "H", 4: "I", 16: "Q"}
_TEXT_TYPES = (1, 2, 7)
TYPE_BYTES = {3: 2, 8: 2} | dict.fromkeys((4, 9, 11, 13), 4)
TYPE_BYTES |= dict.fromkeys((5, 10, 12, 16, 17, 18), 8)

_Entry = tuple[int, int, int, bytes]
"""A tag, its type, its count of values, and the values or their offset."""


class Layout(NamedTuple):
    """How a file stores its directories, by its byte order and by whether it is a BigTIFF."""

    order: str
    tag_count: struct.Struct
    entry: struct.Struct
    offset: struct.Struct
    first_offset: int

    @classmethod
    def of(cls, file: BinaryIO) -> "Layout":
        file.seek(0)
        header = file.read(16).ljust(16, b"\0")
        order, is_big = "<" if header.startswith(b"II") else ">", b"+" in header[2:4]
        tag_count, entry, offset = (
            struct.Struct(order + form)
            for form in (("Q", "HHQ8s", "Q") if is_big else ("H", "HHI4s", "I"))
        )
        return cls(order, tag_count, entry, offset, *offset.unpack_from(header, offset.size))


class _Directory(NamedTuple):
    offset: int
    width: int = 0
    height: int = 0
    is_tiled: bool = False
    is_marked_as_extra: bool = False
    is_marked_as_page: bool = False


def is_tiff(start: bytes) -> bool:
    """Whether a file that starts with these bytes is a TIFF or a BigTIFF."""
    return start.startswith(_SIGNATURES)


def tiff_pages(file: BinaryIO) -> list[int]:
    """Each page's index among a TIFF's directories, as `tifffile.TiffFile.pages` counts them.

    There is always one. A directory that was cut off counts as a page, so that its loss is
    noticed. Raises `ValueError` if the directories are over a limit.
    """
    return [index for index, _ in _pages(file)] or [0]


def ends_early(file: BinaryIO) -> bool:
    """Whether the last page's directory lies past the end of the file."""
    pages = [page for _, page in _pages(file)]
    return len(pages) > 1 and not pages[-1].width


def page_offsets(file: BinaryIO) -> list[int]:
    """Where the directory of each of those pages starts."""
    return [page.offset for _, page in _pages(file)] or [Layout.of(file).first_offset]


def _pages(file: BinaryIO) -> Iterator[tuple[int, _Directory]]:
    last_page = None
    for index, directory in enumerate(_directories(file)):
        if not (directory.is_marked_as_extra or (last_page and _shrinks(directory, last_page))):
            yield index, directory
            last_page = directory


def _shrinks(directory: _Directory, page: _Directory) -> bool:
    """Whether it is an overview or a thumbnail with no mark, as slide scanners write them."""
    if directory.is_marked_as_page:
        return False
    if not (directory.height and page.height and 2 * directory.width <= page.width + 1):
        return False
    shapes = directory.width / directory.height, page.width / page.height
    is_small = max(directory.width, directory.height) <= min(_MAX_THUMBNAIL_SIDE, page.width / 4)
    return math.isclose(*shapes, rel_tol=0.02) and (page.is_tiled or is_small)


def _directories(file: BinaryIO) -> Iterator[_Directory]:
    file_bytes = file.seek(0, io.SEEK_END)
    order, count_form, entry_form, offset_form, offset = Layout.of(file)
    seen, tags = set[int](), 0
    while offset and offset not in seen:
        seen.add(offset)
        file.seek(min(offset, file_bytes))
        (count,) = count_form.unpack(file.read(count_form.size).ljust(count_form.size, b"\0"))
        if offset + count_form.size + count * entry_form.size > file_bytes:
            yield _Directory(offset)
            return
        tags += count
        if len(seen) > _MAX_DIRECTORIES or tags > _MAX_TAGS:
            raise ValueError(
                f"the TIFF has more than {_MAX_DIRECTORIES:,} directories or {_MAX_TAGS:,} tags"
            )
        entries = list(entry_form.iter_unpack(file.read(count * entry_form.size)))
        _check_values(entries, file_bytes)
        link = file.read(offset_form.size).ljust(offset_form.size, b"\0")
        if entries:
            yield _describe(offset, entries, order)
        else:
            yield _Directory(offset, is_marked_as_extra=True)
        (offset,) = offset_form.unpack(link)


def _check_values(entries: list[_Entry], file_bytes: int) -> None:
    """Many tags may point at the same long value, which a reader would load once for each."""
    total_bytes = numbers = 0
    for _, kind, count, _ in entries:
        if (size := count * TYPE_BYTES.get(kind, 1)) <= file_bytes:  # readers skip any other
            total_bytes += size
            numbers += 0 if kind in _TEXT_TYPES else count
    if total_bytes > 2 * file_bytes or numbers > _MAX_NUMBERS:
        raise ValueError(
            f"the tags of one of the TIFF's directories hold more than {_MAX_NUMBERS:,} numbers, "
            f"or more than twice the file's bytes"
        )


def _describe(offset: int, entries: list[_Entry], order: str) -> _Directory:
    numbers = {
        tag: struct.unpack_from(order + WHOLE_NUMBER_FORMATS[kind], value.ljust(8, b"\0"))[0]
        for tag, kind, count, value in entries
        if tag <= _TILE_WIDTH and count == 1 and kind in WHOLE_NUMBER_FORMATS
    }
    is_extra = (
        numbers.get(_NEW_SUBFILE_TYPE, 0) & _REDUCED_OR_MASK
        or numbers.get(_SUBFILE_TYPE) == _OLD_REDUCED
    )
    is_page = numbers.get(_NEW_SUBFILE_TYPE, 0) & _PAGE or numbers.get(_SUBFILE_TYPE) == _OLD_PAGE
    width, height = numbers.get(_WIDTH, 0), numbers.get(_HEIGHT, 0)
    return _Directory(offset, width, height, _TILE_WIDTH in numbers, bool(is_extra), bool(is_page))
