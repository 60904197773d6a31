"""`roiserve detect`"""

import sys
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from PIL import Image

from roiserve_client import Client, Error, Result, draw
from roiserve_client._bands import checked_bands, checked_range
from roiserve_client._blocking import BlockingCalls
from roiserve_client._cli import drawing, video
from roiserve_client._cli.options import between, connect_as_given, parsed_by
from roiserve_client._cli.printing import JsonList, Table, discard_output
from roiserve_client._errors import invalid
from roiserve_client._folders import FolderRun, find_photos, outcomes_in_order
from roiserve_client._options import Options, parse_min_scores
from roiserve_client._results import model_named
from roiserve_client._text import printable

EXAMPLES = (
    "detect photo.jpg --draw out/",
    "detect clip.mp4 --label person --json",
    "detect field.tif --tile 768",
)
_STDIN = Path("-")
_CONCURRENCY, _DRAWING_CONCURRENCY = 16, 6  # a caller that draws holds a whole picture
_MAX_QUIET_SHRINKING = 4


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="FILE",
        type=Path,
        nargs="+",
        help="An image, a video, a folder of images, or - for an image on standard input.",
    )
    add = parser.add_argument_group("What to find").add_argument
    add(
        "--min-score",
        metavar="[LABEL:]S",
        action="append",
        default=[],
        help="Leave out boxes that score less. By default 0.5. Repeat it for each class.",
    )
    add(
        "--max-boxes",
        metavar="N",
        type=between(int, 1, 1e9),
        help="Keep only the best in each image.",
    )
    add(
        "--label",
        dest="labels",
        metavar="NAME",
        action="append",
        help="Look only for this class. Repeatable.",
    )
    add("--boxes-only", action="store_true", help="Leave out masks and keypoints.")
    add(
        "--tile",
        metavar="N",
        type=int,
        help="Cut large images into tiles of N pixels, to find small objects. 0 runs them whole.",
    )
    add = parser.add_argument_group("What to read").add_argument
    add("--page", metavar="N", type=between(int, 1, 1e9), help="Read only this page, from 1.")
    add(
        "--bands",
        metavar="R,G,B",
        type=parsed_by(checked_bands),
        help="The bands to show, from 1, or one for grey. By default, the model's.",
    )
    add(
        "--range",
        metavar="LOW,HIGH",
        type=parsed_by(checked_range),
        help="The sample values of black and white. By default, the model's.",
    )
    add = parser.add_argument_group("Output").add_argument
    add("--json", action="store_true", help="Print JSON instead of a table.")
    add("--draw", metavar="DIR", type=Path, help="Save copies here, with their objects drawn on.")
    add("--coco", metavar="FILE", type=Path, help="Write COCO results here.")
    add("--annotations", metavar="FILE", type=Path, help="A COCO file, whose ids --coco will use.")
    parser.set_defaults(local=None)


def add_local_option(parser: ArgumentParser, load: Callable[[str], BlockingCalls]) -> None:
    """Adds --local, where the server's package is installed to load a model."""
    parser.add_argument_group("With no server").add_argument(
        "--local",
        metavar="MODEL",
        help="Run this built-in model or folder here. [ROISERVE_DEVICE, ROISERVE_PRECISION]",
    )
    parser.set_defaults(load=load)


def _open_client(given: Namespace) -> BlockingCalls:
    if given.local is None:
        return connect_as_given(given)
    if given.model:
        raise invalid("--local names the model, so leave out --model")
    client: BlockingCalls = given.load(given.local)
    return client


def run(given: Namespace) -> int:
    """Find the objects in images and videos."""
    sources = _sources(given.paths, given.draw)
    clips = list(filter(video.is_video, sources))
    if clips:
        video.require_av()
    if clips and given.coco:
        raise invalid(f"--coco is for images, but {clips[0]} is a video; use --json")
    drawings = drawing.drawing_paths(sources, given.draw) if given.draw else {}
    with _open_client(given) as client:
        job = _Job(client, given, sources, drawings)
        with closing(job.printer):
            job.detect_photos([source for source in sources if source not in clips])
            for clip in clips:
                job.detect_clip(clip)
    for line in job.closing_lines():
        print(printable(line), file=sys.stderr)
    return int(job.has_failed)


def _sources(paths: Sequence[Path], skip: Path | None) -> list[Path]:
    found = ([path] if path == _STDIN else find_photos(path, skip) for path in paths)
    return list(dict.fromkeys(source for some in found for source in some))


def _min_scores(flags: Sequence[str]) -> dict[str, float]:
    try:
        return parse_min_scores(flags)
    except ValueError as error:
        raise invalid(f"--min-score: {error}") from None


class _Job:
    """One run of the command. A source that fails is reported, and the rest go on."""

    def __init__(
        self,
        client: BlockingCalls,
        given: Namespace,
        sources: Sequence[Path],
        drawings: dict[Path, Path],
    ) -> None:
        self._client, self._given, self._drawings = client, given, drawings
        self._model = model_named(given.model, client.list_models())
        self._settings: dict[str, Any] = {
            "model": given.model,
            "min_score": _min_scores(given.min_score),
            **{
                name: value
                for name, value in vars(given).items()
                if name in Options.__annotations__
            },
        }
        self._stdin = sys.stdin.buffer.read() if _STDIN in sources else b""
        self._drawn: list[Path] = []
        self._most_shrunk = (0.0, Path())
        self.printer = JsonList() if given.json else Table(sources, self._model.labels)
        self.has_failed = False
        if given.draw:
            given.draw.mkdir(parents=True, exist_ok=True)

    def detect_photos(self, photos: list[Path]) -> None:
        def image_of(photo: Path) -> Path | bytes:
            return self._stdin if photo == _STDIN else photo

        def detect(photo: Path) -> Result:
            result = self._client.detect(image_of(photo), **self._settings)
            if path := self._drawings.get(photo):
                try:
                    drawing.save(draw(image_of(photo), result), path)
                    self._drawn.append(path)
                except Exception as error:  # Pillow raises many types
                    self._report(photo, f"cannot draw it: {error}")
            return result

        given, shows_bar = self._given, not sys.stdout.isatty()  # or the rows show the progress
        run = FolderRun(photos, self._model, shows_bar, given.coco, given.annotations)
        concurrency = _DRAWING_CONCURRENCY if given.draw else _CONCURRENCY
        with closing(outcomes_in_order(run, detect, concurrency)) as outcomes:
            for photo, outcome in outcomes:
                self._record(photo, outcome)
        run.finish()

    def detect_clip(self, clip: Path) -> None:
        path, is_drawn = self._drawings.get(clip), False
        try:
            with video.ClipWriter(path, drawing.MARK) if path else nullcontext() as writer:
                for frame, outcome in self._frame_outcomes(clip):
                    if isinstance(outcome, Error) and outcome.code.name == "INVALID_ARGUMENT":
                        raise outcome  # every other frame would get it too
                    self._record(clip, outcome, frame)
                    if writer is not None:
                        found = [] if isinstance(outcome, Error) else outcome.detections
                        writer.write(frame._replace(picture=draw(frame.picture, found)))
                        is_drawn = True
        except Error as error:
            self._record(clip, error)
        if path and is_drawn:
            self._drawn.append(path)

    def closing_lines(self) -> Iterator[str]:
        factor, source = self._most_shrunk
        if factor > _MAX_QUIET_SHRINKING and self._given.tile is None and not self._model.tile:
            tile = max(self._model.input_width, self._model.input_height)
            yield (
                f"note: the model saw {source} at 1/{factor:.0f} of its size. If its objects are "
                f"small, try --tile {tile}."
            )
        if len(self._drawn) == 1:
            yield f"Drew {self._drawn[0]}"
        elif self._drawn:
            yield f"Drew {len(self._drawn)} files in {self._given.draw}"

    def _frame_outcomes(self, clip: Path) -> Iterator[tuple[video.Frame, Result | Error]]:
        unanswered = deque[video.Frame]()

        def pictures() -> Iterator[Image.Image]:
            for frame in video.frames_of(clip):
                unanswered.append(frame)
                yield frame.picture

        outcomes: Iterator[Result | Error]
        if isinstance(self._client, Client):
            outcomes = self._client.detect_stream(pictures(), **self._settings)
        else:
            outcomes = (self._client.detect(picture, **self._settings) for picture in pictures())
        for outcome in outcomes:
            yield unanswered.popleft(), outcome

    def _record(
        self, source: Path, outcome: Result | Error, frame: video.Frame | None = None
    ) -> None:
        try:
            self.printer.add(source, outcome, frame)
        except BrokenPipeError:
            if not (self._given.coco or self._given.draw):
                raise
            discard_output()  # the reader has left, but the files are still wanted
        if isinstance(outcome, Error):
            self._report(source, f"frame {frame.number}: {outcome}" if frame else str(outcome))
        elif self._model.input_width:
            sides = sorted((outcome.width, outcome.height))
            input_sides = sorted((self._model.input_width, self._model.input_height))
            factor = max(side / seen for side, seen in zip(sides, input_sides, strict=True))
            self._most_shrunk = max(self._most_shrunk, (factor, source))

    def _report(self, source: Path, cause: str) -> None:
        self.has_failed = True
        print(printable(f"error: {source}: {cause}"), file=sys.stderr)
