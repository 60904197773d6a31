"""Decodes a video stream's packets into frames, each with its number and its time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from PIL import Image

from roiserve_client.cli.video.pyav import require_av, video_stream
from roiserve_client.cli.video.timeline import Stamped, assign_seconds, sort_timestamps
from roiserve_common.errors import invalid

_USUAL_RATE = Fraction(25)
_MAX_B_FRAMES = 16
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the alpha


class Frame(NamedTuple):
    number: int
    seconds: float
    image: Image.Image | bytes
    """As it is shown. Colour of 16 bits, which Pillow cannot hold, is a PNG file."""
    rate: Fraction
    """The stream's usual frames per second."""


class RawFrame(NamedTuple):
    """A frame as it is stored."""

    number: int
    seconds: float
    pixels: Any
    """PyAV's `VideoFrame`."""
    rate: Fraction
    pixel_aspect: float
    """A pixel's width over its height."""


class Decoder:
    def __init__(self, container: Any, is_live: bool = False) -> None:
        if (stream := video_stream(container)) is None:
            raise invalid("it has no video in it")
        if stream.codec_context is None:
            raise invalid("FFmpeg has no decoder for its video")
        self.stream, self._codec = stream, _codec_for(stream)
        self.damaged = 0
        """The packets that could not be decoded."""
        rate = stream.guessed_rate or _USUAL_RATE
        self._rate = Fraction(rate.numerator, rate.denominator)
        # The container's word wins. Without one the codec's counts, and that may change midway.
        aspect = stream.sample_aspect_ratio
        self._fixed_aspect = aspect if aspect != stream.codec_context.sample_aspect_ratio else None
        self._origin = None if is_live else _start_time(container, stream)
        self._window = _MAX_B_FRAMES if stream.codec_context.has_b_frames and not is_live else 0

    def decode(self, packets: Iterable[Any]) -> Iterator[RawFrame]:
        stamped = sort_timestamps(map(self._stamp, self._decode_packets(packets)), self._window)
        for number, ((pixels, aspect), seconds) in enumerate(assign_seconds(stamped, self._origin)):
            yield RawFrame(number, seconds, pixels, self._rate, aspect)

    def _decode_packets(self, packets: Iterable[Any]) -> Iterator[Any]:
        try:
            for packet in packets:
                yield from self._decode_packet(packet)
        except require_av().InvalidDataError:  # the container's, after which nothing can be read
            self.damaged += 1
            yield from self._decode_packet(None)

    def _decode_packet(self, packet: Any) -> list[Any]:
        try:
            return list(self._codec.decode(packet))
        except require_av().InvalidDataError:
            self.damaged += 1
            return []

    def _stamp(self, pixels: Any) -> Stamped[tuple[Any, float]]:
        tick = float(self.stream.time_base)
        aspect = float(self._fixed_aspect or self._codec.sample_aspect_ratio or 1)
        timestamp = None if pixels.pts is None else pixels.pts * tick
        return Stamped((pixels, aspect), timestamp, pixels.duration * tick or float(1 / self._rate))


def _codec_for(stream: Any) -> Any:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and stream.codec_context.name in _ALPHA_DECODERS:
        return require_av().CodecContext.create(_ALPHA_DECODERS[stream.codec_context.name], "r")
    return stream.codec_context


def _start_time(container: Any, stream: Any) -> float | None:
    """Where a player's clock starts: with the earliest stream, which may be the sound."""
    if stream.start_time is None or container.format.name == "avi":  # whose stamps are guesses
        return None
    starts = [
        track.start_time * float(track.time_base)
        for track in (stream, *container.streams.audio)
        if track.start_time is not None
    ]
    return float(min(starts))
