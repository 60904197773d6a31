"""`detect` for a clip, whose frames are streamed to the model."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Union

from PIL import Image

from roiserve_client import Error, Result, draw
from roiserve_client.cli import video
from roiserve_client.cli.entries import Entry, Pixels
from roiserve_client.cli.job import Job

Outcomes = Iterator[tuple[video.Frame, Union[Result, Error]]]


def detect_clip(job: Job, clip: Path) -> None:
    record_frames(job, clip, _frame_outcomes(job, clip))


def record_frames(job: Job, source: Path, outcomes: Outcomes, url: str = "") -> None:
    """Records and draws a video's frames. A camera has a `url`."""
    # Any other error leaves no drawn clip. But a camera's frames cannot be had again.
    ending = Error if url else video.DamagedClip
    try:
        with job.drawings.clip_writer(source) if job.drawings else nullcontext() as writer:
            try:
                for frame, outcome in outcomes:
                    _record_frame(job, Entry(source, outcome, frame=frame, url=url), frame, writer)
            except ending as error:
                job.record(Entry(source, error, url=url))
    except Error as error:
        job.record(Entry(source, error, url=url))
    else:
        if job.drawings and writer and writer.has_frames:
            job.drawings.drawn.append(job.drawings.path_for(source))


def _record_frame(
    job: Job, entry: Entry, frame: video.Frame, writer: video.ClipWriter | None
) -> None:
    outcome = entry.outcome
    if isinstance(outcome, Error) and outcome.code.name == "INVALID_ARGUMENT":
        raise outcome  # every other frame would get it too
    job.save_crops(entry, Pixels(frame.image))
    job.record(entry)
    if writer is not None:
        found = [] if isinstance(outcome, Error) else outcome.detections
        writer.write(frame._replace(image=draw(frame.image, found)))


def _frame_outcomes(job: Job, clip: Path) -> Outcomes:
    unanswered = deque[video.Frame]()

    def images() -> Iterator[Image.Image | bytes]:
        for frame in video.read_frames(clip):
            unanswered.append(frame)
            yield frame.image

    for outcome in job.detect_frames(images()):
        yield unanswered.popleft(), outcome
