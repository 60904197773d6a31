"""How sources reach the model, and where their entries go."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from roiserve_client._blocking_client import BlockingClient
from roiserve_client._client import Client
from roiserve_client._concurrency import map_in_order, thread_pool
from roiserve_client._connection import RESTART_SECONDS
from roiserve_client._images import ImageLike
from roiserve_client._options import Options
from roiserve_client._patient_client import PatientClient
from roiserve_client.cli.drawings import Drawings
from roiserve_client.cli.entries import Entry, ImageOutput, Pixels
from roiserve_client.cli.outputs import Outputs
from roiserve_client.cli.printers import JsonList, Table
from roiserve_client.cli.sources import Sources
from roiserve_client.results import Model, Result, find_model
from roiserve_common.errors import Error, invalid
from roiserve_common.terminal import discard_output, printable
from roiserve_common.thresholds import parse_min_scores

_MAX_QUIET_DOWNSCALE = 4
_FRAMES_AT_ONCE = 8


class Job(ABC):
    """What the sources need: a way to the model, and a place for their entries."""

    drawings: Drawings | None = None
    shows_progress = False

    def __init__(self, client: BlockingClient, model: Model, settings: Mapping[str, Any]) -> None:
        self.client, self.model = client, model
        self.settings = dict(settings)
        """The keywords of each call."""

    @abstractmethod
    def record(self, entry: Entry) -> None:
        """Takes each entry, in order and from one thread."""

    def detect_frames(self, images: Iterable[ImageLike]) -> Iterator[Result | Error]:
        def detect(image: ImageLike) -> Result:
            return self.client.detect(image, **self.settings)

        with thread_pool(_FRAMES_AT_ONCE) as pool:
            yield from map_in_order(pool, detect, images, _FRAMES_AT_ONCE)

    @property
    def saves_images(self) -> bool:
        return False

    def save_images(self, entry: Entry, pixels: Pixels) -> None:  # noqa: B027
        """Writes any files that need an entry's pixels. Any thread may call it."""

    def save_crops(self, entry: Entry, pixels: Pixels) -> None:  # noqa: B027
        """For a frame, whose drawing goes into a clip."""


class DetectJob(Job):
    """One run of `detect`. A source that fails is reported, and the rest go on."""

    shows_progress = True

    def __init__(self, client: BlockingClient, args: Namespace, sources: Sources) -> None:
        """The server must be there now. Later, it is waited for while it restarts."""
        model = find_model(args.model, client.list_models())
        super().__init__(PatientClient([client], RESTART_SECONDS), model, call_settings(args))
        self.impatient_client = client
        self.printer = JsonList() if args.json else Table(sources, self.model.labels)
        self._outputs = Outputs(args, sources, self.model)
        self.drawings = self._outputs.drawings
        self.has_failed = False
        self._largest_downscale = (0.0, Path())

    def detect_frames(self, images: Iterable[ImageLike]) -> Iterator[Result | Error]:
        if not isinstance(self.impatient_client, Client):
            return super().detect_frames(images)
        self.client.list_models()  # a stream waits for its server only once it has had an answer
        return self.impatient_client.detect_stream(images, **self.settings)

    @property
    def saves_images(self) -> bool:
        return bool(self._outputs.image_outputs)

    def save_images(self, entry: Entry, pixels: Pixels) -> None:
        for output in self._outputs.image_outputs:
            self._save(output, entry, pixels)

    def save_crops(self, entry: Entry, pixels: Pixels) -> None:
        if self._outputs.crops:
            self._save(self._outputs.crops, entry, pixels)

    def record(self, entry: Entry) -> None:
        """Prints an entry, and hands it to the outputs."""
        try:
            self.printer.add(entry)
        except BrokenPipeError:
            if not (self._outputs.entry_outputs or self.saves_images):
                raise
            discard_output()  # the reader has left, but the files are still wanted
        for output in self._outputs.entry_outputs:
            output.add(entry)
        if isinstance(entry.outcome, Error):
            self.report(entry.location, entry.outcome)
        elif not entry.is_map:
            downscale = (self._downscale(entry.outcome), entry.source)
            self._largest_downscale = max(self._largest_downscale, downscale)

    def report(self, location: object, cause: object) -> None:
        self.has_failed = True
        print(printable(f"error: {location}: {cause}"), file=sys.stderr)

    def finish(self) -> None:
        for output in self._outputs.entry_outputs:
            output.finish()
        for line in self._summary_lines():
            print(printable(line), file=sys.stderr)

    def _save(self, output: ImageOutput, entry: Entry, pixels: Pixels) -> None:
        if isinstance(entry.outcome, Result):
            try:
                output.save(entry, entry.outcome, pixels)
            except Exception as error:  # Pillow raises many types
                self.report(entry.location, f"cannot {output.action}: {error}")

    def _downscale(self, result: Result) -> float:
        """How many times smaller the model saw the image, if it was run whole."""
        if not self.model.input_width:
            return 0.0
        sides = sorted((result.width, result.height))
        input_sides = sorted((self.model.input_width, self.model.input_height))
        return max(side / seen for side, seen in zip(sides, input_sides))

    def _summary_lines(self) -> Iterator[str]:
        factor, source = self._largest_downscale
        if factor > _MAX_QUIET_DOWNSCALE and self.settings["tile"] is None and not self.model.tile:
            tile = max(self.model.input_width, self.model.input_height)
            yield (
                f"note: the model saw {source} at 1/{factor:.0f} of its size. If its objects are "
                f"small, try --tile {tile}."
            )
        for output in self._outputs.image_outputs:
            yield from output.summary_lines()


def call_settings(args: Namespace) -> dict[str, Any]:
    try:
        min_scores = parse_min_scores(args.min_score)
    except ValueError as error:
        raise invalid(f"--min-score: {error}") from None
    options = {name: value for name, value in vars(args).items() if name in Options.__annotations__}
    return {"model": args.model, "min_score": min_scores, **options}
