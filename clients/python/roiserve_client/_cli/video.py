"""Reads a clip's frames, and writes them again, through PyAV."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from PIL import Image

from roiserve_client._errors import Error, invalid

_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".wmv",
)
_NO_OTHER_FILES = {"protocol_whitelist": "none"}  # a playlist could name files and URLs
_TIME_BASE = Fraction(1, 90_000)
_USUAL_RATE = Fraction(25)


class Frame(NamedTuple):
    number: int
    seconds: float
    """From the first frame."""
    picture: Image.Image
    """Upright."""
    rate: Fraction
    """The clip's usual frames per second."""
    pixel_aspect: Fraction
    """A pixel's width over its height, as it is shown."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def require_av() -> ModuleType:
    try:
        import av
    except ImportError:
        raise invalid("video needs PyAV, so run: pip install av") from None
    return av


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    av = require_av()
    # Before PyAV 19, a tag that is not UTF-8 is an error without this option. Then the option went.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with (
            path.open("rb") as file,
            av.open(file, container_options=_NO_OTHER_FILES, **lenient) as clip,
        ):
            yield clip
    except (av.FFmpegError, OSError) as error:
        raise invalid(f"cannot read the video: {error.strerror}") from None


def comment_in(path: Path) -> str:
    try:
        with _opened(path) as clip:
            return str(clip.metadata.get("comment", ""))
    except Error:
        return ""


def frames_of(path: Path) -> Iterator[Frame]:
    """Yields every frame that can be decoded, and then raises `Error` if there was damage."""
    with _opened(path) as clip:
        if (stream := clip.streams.best("video")) is None:
            raise invalid("the file has no video in it")
        rate, aspect = stream.guessed_rate or _USUAL_RATE, stream.sample_aspect_ratio or Fraction(1)
        start, count = None, 0
        for count, frame in enumerate(_decoded(clip.demux(stream)), 1):
            seconds = float((count - 1) / rate) if frame.time is None else frame.time
            start = seconds if start is None else start
            picture = frame.to_image()
            if frame.rotation:  # as a phone records it
                picture = picture.rotate(frame.rotation, expand=True)
            upright_aspect = 1 / aspect if frame.rotation % 180 else aspect
            yield Frame(count - 1, seconds - start, picture, rate, upright_aspect)
        if not count:
            raise invalid("the video has no frames")


def _decoded(packets: Iterable[Any]) -> Iterator[Any]:
    damaged = 0
    for packet in packets:
        try:
            yield from packet.decode()
        except require_av().InvalidDataError:
            damaged += 1
    if damaged:
        raise invalid(f"the video is damaged, so {damaged} of its frames were left out")


class ClipWriter(ExitStack):
    """Writes H.264 in MP4, with each frame at its own time. The first frame makes the file."""

    def __init__(self, path: Path, comment: str) -> None:
        super().__init__()
        self._path, self._comment, self._av = path, comment, require_av()
        self._stream: Any = None
        self._last_tick = -1

    def write(self, drawn: Frame) -> None:
        if self._stream is None:
            self._open(drawn)
        frame = self._av.VideoFrame.from_image(drawn.picture)
        self._last_tick = max(round(drawn.seconds / _TIME_BASE), self._last_tick + 1)
        frame.pts, frame.time_base = self._last_tick, _TIME_BASE
        self._encode(frame)

    def _open(self, first: Frame) -> None:
        file = self.enter_context(self._path.open("wb"))
        self._clip = self.enter_context(self._av.open(file, "w", format="mp4"))
        self._clip.metadata["comment"] = self._comment
        stream = self._clip.add_stream(
            "libx264", first.rate, options={"crf": "20", "preset": "veryfast"}
        )
        codec = stream.codec_context
        # H.264 needs even sides.
        codec.width, codec.height = (side + side % 2 for side in first.picture.size)
        codec.sample_aspect_ratio = first.pixel_aspect
        codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
        self._stream = stream
        self.callback(self._encode, None)  # the frames that the encoder still holds

    def _encode(self, frame: Any) -> None:
        self._clip.mux(self._stream.encode(frame))
