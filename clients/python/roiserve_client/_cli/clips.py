"""`detect` for a clip, whose frames are streamed to the model."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from PIL import Image

from roiserve_client import Client, Error, Result, draw
from roiserve_client._cli import drawing, video
from roiserve_client._cli.entries import Entry
from roiserve_client._cli.job import Job


def detect_clip(job: Job, clip: Path) -> None:
    path, is_drawn = job.drawings and job.drawings.path_for(clip), False
    try:
        with video.ClipWriter(path, drawing.MARK) if path else nullcontext() as writer:
            for frame, outcome in _frame_outcomes(job, clip):
                if isinstance(outcome, Error) and outcome.code.name == "INVALID_ARGUMENT":
                    raise outcome  # every other frame would get it too
                job.record(Entry(clip, outcome, frame=frame))
                if writer is not None:
                    found = [] if isinstance(outcome, Error) else outcome.detections
                    writer.write(frame._replace(picture=draw(frame.picture, found)))
                    is_drawn = True
    except Error as error:
        job.record(Entry(clip, error))
    if job.drawings and path and is_drawn:
        job.drawings.drawn.append(path)


def _frame_outcomes(job: Job, clip: Path) -> Iterator[tuple[video.Frame, Result | Error]]:
    unanswered = deque[video.Frame]()

    def pictures() -> Iterator[Image.Image]:
        for frame in video.frames_of(clip):
            unanswered.append(frame)
            yield frame.picture

    outcomes: Iterator[Result | Error]
    if isinstance(job.client, Client):
        outcomes = job.client.detect_stream(pictures(), **job.settings)
    else:
        outcomes = (job.client.detect(picture, **job.settings) for picture in pictures())
    for outcome in outcomes:
        yield unanswered.popleft(), outcome
