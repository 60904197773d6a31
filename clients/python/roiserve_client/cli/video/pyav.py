"""Imports PyAV, which is optional and slow to load, and opens its inputs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from roiserve_common.errors import MissingExtra, invalid

_OLDEST_PYAV = 18
_NEEDS_PYTHON = "" if sys.version_info >= (3, 11) else ", in Python 3.11 or later"
_NO_OTHER_FILES = {"protocol_whitelist": "none"}  # a playlist could name files and URLs


def require_av() -> ModuleType:
    try:
        import av
    except ImportError:
        raise MissingExtra(f"video needs PyAV, so run: pip install av{_NEEDS_PYTHON}") from None
    if _major_version(av) < _OLDEST_PYAV:
        raise MissingExtra(
            f"PyAV {av.__version__} gives some clips the wrong colours, so run: "
            f"pip install 'av>={_OLDEST_PYAV}'{_NEEDS_PYTHON}"
        )
    return av


def _major_version(av: ModuleType) -> int:
    return int(av.__version__.split(".")[0])


def open_input(source: object, options: dict[str, str], **settings: object) -> Any:
    av = require_av()
    # Before PyAV 19, a tag that is not UTF-8 is an error without this option. Then the option went.
    if _major_version(av) < 19:
        settings["metadata_errors"] = "replace"
    return av.open(source, container_options=options, **settings)


@contextmanager
def open_file(path: Path) -> Iterator[Any]:
    """The file's container, which can open nothing else. FFmpeg's errors become `Error`."""
    av = require_av()
    try:
        with path.open("rb") as file, open_input(file, _NO_OTHER_FILES) as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise invalid(f"cannot read the video: {error.strerror}") from None


def video_stream(container: Any) -> Any:
    """The stream that FFmpeg would show, or None. An album's cover is not a video."""
    stream = container.streams.best("video")
    cover = require_av().stream.Disposition.attached_pic
    return None if stream is None or stream.disposition & cover else stream
