"""Writes a drawn clip."""

from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

from roiserve_client.cli.video.decoder import Frame
from roiserve_client.cli.video.pyav import require_av
from roiserve_common.files import atomic_write

_TIME_BASE = Fraction(1, 90_000)
_BT709, _LIMITED_RANGE = 1, 1  # FFmpeg's numbers


class ClipWriter(ExitStack):
    """Writes H.264 in MP4, with each frame at its own time.

    The file appears when the block ends, if it wrote a frame and raised nothing.
    """

    def __init__(self, path: Path, comment: str) -> None:
        super().__init__()
        self._path, self._comment, self._av = path, comment, require_av()
        self._stream: Any = None
        self._last_tick = -1

    @property
    def has_frames(self) -> bool:
        return self._stream is not None

    def write(self, drawn: Frame) -> None:
        """Takes a frame whose image is RGB."""
        rgb = self._av.VideoFrame.from_image(drawn.image)
        if self._stream is None:
            self._open(rgb.width, rgb.height, drawn.rate)
        codec = self._stream.codec_context
        frame = rgb.reformat(
            codec.width, codec.height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        self._last_tick = max(round(drawn.seconds / _TIME_BASE), self._last_tick + 1)
        frame.pts, frame.time_base = self._last_tick, _TIME_BASE
        self._encode(frame)

    def _open(self, width: int, height: int, rate: Fraction) -> None:
        file = self.enter_context(atomic_write(self._path))
        self._clip = self.enter_context(self._av.open(file, "w", format="mp4"))
        self._clip.metadata["comment"] = self._comment
        stream = self._clip.add_stream("libx264", rate, options={"crf": "20", "preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height = width + width % 2, height + height % 2  # as H.264 needs
        codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
        codec.colorspace, codec.color_range = _BT709, _LIMITED_RANGE  # or players would guess
        self._stream = stream
        self.callback(self._encode, None)  # the frames that the encoder still holds

    def _encode(self, frame: Any) -> None:
        self._clip.mux(self._stream.encode(frame))
