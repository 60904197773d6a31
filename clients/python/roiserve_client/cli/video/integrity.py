"""Notices frames that never reach the decoder, since FFmpeg reads a damaged file without an error.

What was read is compared with the sizes and the index that the container declares. Its duration and
its count of frames are no guide: an edit list, a varying rate or a longer sound track changes them.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
_MAX_ID_BYTES, _MAX_SIZE_BYTES = 4, 8
_UNKNOWN_RIFF_SIZES = (0, 0xFFFF_FFFF)


class CheckedPackets:
    """A video stream's packets, and whether they were all that its file should hold."""

    def __init__(self, path: Path, container: Any, stream: Any) -> None:
        self._path, self._container, self._stream = path, container, stream
        self._format = container.format.name
        self._count, self._has_broken_one = 0, False

    def __iter__(self) -> Iterator[Any]:
        for packet in self._container.demux(self._stream):
            self._count += packet.size > 0
            self._has_broken_one |= packet.is_corrupt
            yield packet

    def were_complete(self) -> bool:
        """Call it after the last packet, while the container is open."""
        if self._format == "mpegts":  # it declares no end, and a join looks like a broken packet
            return True
        size = self._path.stat().st_size
        index = [entry.pos + entry.size for entry in self._stream.index_entries if entry.size]
        if self._has_broken_one or max(index, default=0) > size:
            return False
        with self._path.open("rb") as file:
            if self._format == "avi":
                return self._count >= len(index) and _is_whole_avi(file, size)
            return "matroska" not in self._format or _is_whole_matroska(file, size)


def _is_whole_avi(file: BinaryIO, size: int) -> bool:
    """Whether each of its parts ends within the file. A long AVI has one for each gigabyte."""
    while (header := file.read(8)).startswith(b"RIFF"):
        if (length := int.from_bytes(header[4:], "little")) in _UNKNOWN_RIFF_SIZES:
            break  # it was written to a pipe
        if file.tell() + length > size:
            return False
        file.seek(file.tell() + length + length % 2)
    return True


def _is_whole_matroska(file: BinaryIO, size: int) -> bool:
    """Whether its elements, down to each frame's, follow one another to the segment's end."""
    end = size
    while file.tell() < end:
        name, length = _ebml_number(file, _MAX_ID_BYTES), _ebml_number(file, _MAX_SIZE_BYTES)
        if not (name and length):
            return False
        marker = 1 << length.bit_length() - 1
        is_open_ended = length == 2 * marker - 1  # as in a live recording
        element_end = end if is_open_ended else file.tell() + length - marker
        if element_end > end:
            return False
        if name == _SEGMENT:
            end = element_end
        elif name != _CLUSTER:
            file.seek(element_end)
    return True


def _ebml_number(file: BinaryIO, max_bytes: int) -> int | None:
    """A number with the leading bit that gives its length, or None if there is no valid one."""
    first = file.read(1)
    length = 9 - int.from_bytes(first, "big").bit_length()
    data = first + file.read(length - 1)
    return int.from_bytes(data, "big") if len(data) == length <= max_bytes else None
