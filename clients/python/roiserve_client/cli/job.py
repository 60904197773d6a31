"""One run of `detect`: how its sources reach the model, and where their entries go."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from roiserve_client._blocking import BlockingCalls
from roiserve_client._options import Options
from roiserve_client.cli.entries import Entry, ImageOutput, Pixels
from roiserve_client.cli.outputs import Outputs
from roiserve_client.cli.printing import JsonList, Table
from roiserve_client.cli.sources import Sources
from roiserve_client.results import Result, find_model
from roiserve_common.errors import Error, invalid
from roiserve_common.terminal import discard_output, printable
from roiserve_common.thresholds import parse_min_scores

_MAX_QUIET_SHRINKING = 4


class Job:
    """Made before any image is sent. A source that fails is reported, and the rest go on."""

    def __init__(self, client: BlockingCalls, given: Namespace, sources: Sources) -> None:
        self.client = client
        self.model = find_model(given.model, client.list_models())
        self.settings = _settings(given)
        """The keywords of each call."""
        self.printer = JsonList() if given.json else Table(sources, self.model.labels)
        self._outputs = Outputs(given, sources, self.model)
        self.drawings = self._outputs.drawings
        self.has_failed = False
        self._most_shrunk = (0.0, Path())

    @property
    def saves_images(self) -> bool:
        return bool(self._outputs.of_pixels)

    def save_images(self, entry: Entry, pixels: Pixels) -> None:
        """Writes the files that need an entry's pixels. Any thread may call it."""
        for output in self._outputs.of_pixels:
            self._save(output, entry, pixels)

    def save_crops(self, entry: Entry, pixels: Pixels) -> None:
        """For a frame, whose drawing goes into a clip."""
        if self._outputs.crops:
            self._save(self._outputs.crops, entry, pixels)

    def record(self, entry: Entry) -> None:
        """Prints an entry, and hands it to the outputs."""
        try:
            self.printer.add(entry)
        except BrokenPipeError:
            if not (self._outputs.of_entries or self.saves_images):
                raise
            discard_output()  # the reader has left, but the files are still wanted
        for output in self._outputs.of_entries:
            output.add(entry)
        if isinstance(entry.outcome, Error):
            self.report(entry.place, entry.outcome)
        elif not entry.is_map:
            shrunk = (self._shrinking(entry.outcome), entry.source)
            self._most_shrunk = max(self._most_shrunk, shrunk)

    def report(self, place: object, cause: object) -> None:
        self.has_failed = True
        print(printable(f"error: {place}: {cause}"), file=sys.stderr)

    def finish(self) -> None:
        for output in self._outputs.of_entries:
            output.finish()
        for line in self._closing_lines():
            print(printable(line), file=sys.stderr)

    def _save(self, output: ImageOutput, entry: Entry, pixels: Pixels) -> None:
        if isinstance(entry.outcome, Result):
            try:
                output.save(entry, entry.outcome, pixels)
            except Exception as error:  # Pillow raises many types
                self.report(entry.place, f"cannot {output.action}: {error}")

    def _shrinking(self, result: Result) -> float:
        """How many times smaller the model saw the image, if it was run whole."""
        if not self.model.input_width:
            return 0.0
        sides = sorted((result.width, result.height))
        input_sides = sorted((self.model.input_width, self.model.input_height))
        return max(side / seen for side, seen in zip(sides, input_sides, strict=True))

    def _closing_lines(self) -> Iterator[str]:
        factor, source = self._most_shrunk
        if factor > _MAX_QUIET_SHRINKING and self.settings["tile"] is None and not self.model.tile:
            tile = max(self.model.input_width, self.model.input_height)
            yield (
                f"note: the model saw {source} at 1/{factor:.0f} of its size. If its objects are "
                f"small, try --tile {tile}."
            )
        for output in self._outputs.of_pixels:
            yield from output.closing_lines()


def _settings(given: Namespace) -> dict[str, Any]:
    try:
        min_scores = parse_min_scores(given.min_score)
    except ValueError as error:
        raise invalid(f"--min-score: {error}") from None
    options = {name: one for name, one in vars(given).items() if name in Options.__annotations__}
    return {"model": given.model, "min_score": min_scores, **options}
