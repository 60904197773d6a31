"""Follows a live RTSP camera: a thread decodes all that it sends, and keeps the newest frame."""

import logging
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import dropwhile
from queue import Empty, SimpleQueue
from urllib.parse import urlsplit

import grpc

from roiserve_client.cli.video.decoder import Decoder, Frame, RawFrame
from roiserve_client.cli.video.pyav import open_input, require_av
from roiserve_client.cli.video.renderer import Renderer
from roiserve_common.errors import Error, invalid
from roiserve_common.terminal import printable, redact_passwords

_OPTIONS = {
    "rtsp_flags": "prefer_tcp",  # a lost UDP packet smears the image until the next keyframe
    "allowed_media_types": "video",
    "protocol_whitelist": "tcp,tls,rtp,udp",
}
_OPEN_SECONDS, _SILENT_SECONDS = 30.0, 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_HANG_UP_SECONDS = 1.0
_log = logging.getLogger("roiserve_client")


def is_camera(argument: str) -> bool:
    return argument.lower().startswith(("rtsp://", "rtsps://"))


class Camera:
    """No message of its own holds the URL, and FFmpeg's are cut down to their cause."""

    def __init__(self, url: str) -> None:
        self.name = redact_passwords(url)
        """The URL, as it may be shown."""
        self._url, self._av = _normalise_url(url), require_av()
        self._newest: SimpleQueue[RawFrame | Exception | None] = SimpleQueue()
        self._is_stopped = self._is_lost = False
        self._count, self._seconds = 0, 0.0
        self._first_frame_at: float | None = None

    def frames(self) -> Generator[Frame, None, None]:
        """Yields the newest frame that has not been taken, until `stop` is called.

        Raises `Error` if the camera never gave a frame, or if it refuses the password.
        """
        renderer = Renderer()
        reader = threading.Thread(target=self._read, name="roiserve camera", daemon=True)
        reader.start()
        try:
            while (newest := self._newest.get()) and not self._is_stopped:
                if isinstance(newest, Exception):
                    raise newest
                yield renderer.render(newest)
        finally:
            self._is_stopped = True
            reader.join(_HANG_UP_SECONDS)  # a camera has few places, so give ours back

    def stop(self) -> None:
        """Ends `frames`. It takes no lock, so a signal handler may call it."""
        self._is_stopped = True
        self._newest.put(None)

    def _read(self) -> None:
        try:
            pause = _FIRST_PAUSE
            while not self._is_stopped:
                cause = self._read_connection()
                if self._is_stopped:
                    return
                if not self._count:
                    raise Error(grpc.StatusCode.UNAVAILABLE, f"cannot read the camera: {cause}")
                if not self._is_lost:
                    _log.warning("warning: %s: %s; reconnecting", printable(self.name), cause)
                    self._is_lost, pause = True, _FIRST_PAUSE
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        except Exception as error:
            self._newest.put(error)

    def _read_connection(self) -> str:
        """Offers the frames of one connection, and returns why it ended."""
        timeouts = _OPEN_SECONDS, _SILENT_SECONDS
        try:
            with open_input(self._url, _OPTIONS, format="rtsp", timeout=timeouts) as container:
                decoder = Decoder(container, is_live=True)
                packets = container.demux(decoder.stream)
                from_keyframe = dropwhile(lambda packet: not packet.is_keyframe, packets)
                self._offer(decoder.decode(from_keyframe))
        except self._av.HTTPUnauthorizedError:  # trying again could lock the account
            message = "the camera refused the user's name or password"
            raise Error(grpc.StatusCode.UNAUTHENTICATED, message) from None
        except self._av.ExitError:
            return "it did not answer in time"
        except self._av.FFmpegError as error:
            return str(error.strerror)
        return "the stream ended"

    def _offer(self, frames: Iterator[RawFrame]) -> None:
        """Each connection starts from 0, so its numbers and times are moved on to follow ours."""
        start = 0.0
        for raw in frames:
            if self._is_stopped:
                return
            if raw.number == 0:
                start = self._begin_connection()
            self._seconds = start + raw.seconds
            with suppress(Empty):
                self._newest.get_nowait()
            self._newest.put(raw._replace(number=self._count, seconds=self._seconds))
            self._count += 1

    def _begin_connection(self) -> float:
        """The time of a connection's first frame. Our own clock has measured any gap."""
        if self._first_frame_at is None:
            self._first_frame_at = time.monotonic()
            return 0.0
        _log.warning("note: %s is back", printable(self.name))
        self._is_lost = False
        return max(time.monotonic() - self._first_frame_at, self._seconds)


def _normalise_url(url: str) -> str:
    """The URL as FFmpeg takes it. It would take a part of a bare password for the host."""
    try:
        parts = urlsplit(url)
        is_sound = parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise invalid(
            f"{redact_passwords(url)} has no valid host and port. In a password, write / as %2F, "
            f"? as %3F, # as %23, [ as %5B and ] as %5D"
        )
    return parts.scheme + url[len(parts.scheme) :]
