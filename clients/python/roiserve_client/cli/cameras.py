"""`detect` for a live camera, which goes on until it is told to stop."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import grpc

from roiserve_client.cli import video
from roiserve_client.cli.clips import record_frames
from roiserve_client.cli.job import DetectJob
from roiserve_client.cli.sources import CAMERA
from roiserve_client.results import Result
from roiserve_common.errors import Error

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def detect_camera(job: DetectJob, camera: video.Camera) -> None:
    job.printer.begin()
    with _stop_on_signal(camera.stop), closing(camera.frames()) as frames:
        outcomes = ((frame, _detect(job, frame)) for frame in frames)
        record_frames(job, CAMERA, outcomes, url=camera.name)


def _detect(job: DetectJob, frame: video.Frame) -> Result | Error:
    """One call at a time, so that no frame grows old in a queue, even while the server is away."""
    try:
        return job.impatient_client.detect(frame.image, **job.settings)
    except Error as error:
        if error.code is grpc.StatusCode.UNAUTHENTICATED:
            raise
        return error


@contextmanager
def _stop_on_signal(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal lets the frame in hand finish, and the outputs close. A second does not."""
    earlier = {number: signal.getsignal(number) for number in _STOP_SIGNALS}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        restore()
        stop()

    for number in _STOP_SIGNALS:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
