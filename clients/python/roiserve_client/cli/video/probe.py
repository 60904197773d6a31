"""Tells a clip from an image by its contents. PyAV is asked only about what is not an image."""

import mimetypes
import re
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from roiserve_client.cli.video.pyav import open_file, video_stream
from roiserve_common.errors import Error
from roiserve_common.image_files import IMAGE_SUFFIXES
from roiserve_common.tiff_pages import is_tiff

_HEAD_BYTES, _MAX_JPEG_FRAME_BYTES = 64, 32 << 20
_STILL = re.compile(rb"\x89PNG|GIF8|BM|%PDF|RIFF....WEBP|....ftyp.*(hei[cx]|m[is]f1|avif)", re.S)
_PLAYLIST = re.compile(rb"#EXTM3U|ffconcat ")
_JPEG_START = b"\xff\xd8\xff"
_NEXT_JPEG = re.compile(rb"\xff\xd9[\0\r\n]*\xff\xd8\xff")
_MULTI_PICTURE = re.compile(rb"\xff\xe2..MPF\0", re.S)  # an image with its previews or gain map
_TEXT_CODECS = ("ansi", "bintext", "idf", "xbin")  # FFmpeg plays a text file as a film


def is_video(path: Path) -> bool:
    """Whether to read a file as a clip. Any other goes to the model as an image."""
    if path.suffix.lower() in IMAGE_SUFFIXES:  # believed, to spare opening each of a million
        return False
    head = _read_head(path, _HEAD_BYTES)
    if not head or _STILL.match(head) or is_tiff(head):
        return False
    if head.startswith(_JPEG_START) and not _is_jpeg_sequence(path):
        return False
    if not find_spec("av"):
        return True  # so that its error says what to install
    try:
        with open_file(path) as container:
            return _has_frames(container)
    except Error:  # it will fail either way, and this picks the error that explains it
        media_type, _ = mimetypes.guess_type(path.name)
        return is_playlist(path) or str(media_type).startswith("video/")


def is_playlist(path: Path) -> bool:
    return bool(_PLAYLIST.match(_read_head(path, _HEAD_BYTES)))


def _read_head(path: Path, size: int) -> bytes:
    """Empty for an unreadable file, and for a pipe, whose bytes can be read only once."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return b""


def _is_jpeg_sequence(path: Path) -> bool:
    first, *others = _NEXT_JPEG.split(_read_head(path, _MAX_JPEG_FRAME_BYTES), maxsplit=1)
    return bool(others) and not _MULTI_PICTURE.search(first)


def _has_frames(container: Any) -> bool:
    if (stream := video_stream(container)) is None:
        return True  # such as sound alone, which the reader's error will say
    if stream.codec_context and stream.codec_context.name in _TEXT_CODECS:
        return False
    if container.format.name == "image2" or container.format.name.endswith("_pipe"):
        packets = (packet for packet in container.demux(stream) if packet.size)
        return len(list(islice(packets, 2))) > 1  # an image's format, but they may be joined
    return True
