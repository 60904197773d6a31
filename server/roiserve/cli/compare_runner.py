"""Runs the two sides of a comparison, each a model, a server or a file of recorded answers."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import roiserve
from roiserve.cli.options import print_lines
from roiserve.comparison.predictions import Predictions
from roiserve.comparison.recordings import Recording, read_recording
from roiserve.comparison.report import report_json, report_lines
from roiserve.comparison.summary import Comparison
from roiserve.core.errors import Code, DataError
from roiserve.core.images import DecodeOptions
from roiserve_client import Client, Error, Model
from roiserve_client.local import LocalClient
from roiserve_client.results import find_model
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
_ADDRESS = re.compile(r"(?P<server>(grpcs?://[^/]+|[^/]+:\d+))(/(?P<model>.*))?")
_TIMEOUT_SECONDS = 600
_CONCURRENCY = 4


class SideOptions(NamedTuple):
    device: str = "auto"
    precision: str = "auto"
    min_score: float = 0.0
    boxes_only: bool = False
    annotations: Path | None = None
    connect: Callable[[str], Client] = Client


class ComparisonRun(NamedTuple):
    """A finished comparison, and what its report says of how it was made."""

    sides: list[str]
    """Each in words."""
    min_score: float
    comparison: Comparison
    decode_options: DecodeOptions
    """Those of the first side that is a model, to draw the images with."""

    def print_text(self) -> None:
        print_lines(f"A is {self.sides[0]}.", f"B is {self.sides[1]}.")
        if self.min_score:
            print_lines(f"Only objects that score {self.min_score:g} or more are compared.")
        print_lines("", *report_lines(self.comparison))

    def print_json(self) -> None:
        heading = {"a": self.sides[0], "b": self.sides[1], "min_score": self.min_score}
        print(json.dumps(heading | report_json(self.comparison), indent=2))


class _LiveSide(NamedTuple):
    """A model, in this process or behind a server."""

    name: str
    client: Client | LocalClient
    model: Model

    def predict(self, image: Path, min_score: float, boxes_only: bool) -> Predictions | None:
        min_score = max(min_score, self.model.min_score)
        try:
            result = self.client.detect(
                image, self.model.name, min_score, _TIMEOUT_SECONDS, boxes_only=boxes_only
            )
        except Error as error:
            if error.code.name != Code.INVALID_ARGUMENT.name:
                raise DataError(f"{self.name} failed on {image}: {error}") from error
            _log.warning("warning: %s has no answer for %s: %s", self.name, image, error)
            return None
        return Predictions(result.detections, min_score, self.model.max_boxes)

    def __str__(self) -> str:
        return f"{self.name}, version {self.model.version:.12}, by {self.model.plan}"


def run_comparison(
    names: Sequence[str], images: Sequence[Path], options: SideOptions, comparison: Comparison
) -> ComparisonRun:
    """Adds both sides' predictions for each image to `comparison`."""
    with ExitStack() as stack:
        live = {name: _open(name, options, stack) for name in names if not is_recording(name)}
        model = next((side.model for side in live.values()), None)
        recorded = {
            name: read_recording(Path(name), images, model, options.annotations)
            for name in names
            if name not in live
        }
        _check_class_id_schemes({recording.numbering for recording in recorded.values()})
        min_score = max(
            [options.min_score, *(side.guessed_min_score for side in recorded.values())]
        )
        sides: list[_LiveSide | Recording] = [live.get(name) or recorded[name] for name in names]

        def predict(image: Path) -> list[Predictions | None]:
            return [side.predict(image, min_score, options.boxes_only) for side in sides]

        pool = ThreadPoolExecutor(_CONCURRENCY)
        stack.callback(pool.shutdown, cancel_futures=True)
        pairs = track_progress(pool.map(predict, images), len(images), "Comparing")
        for image, (expected, found) in zip(images, pairs, strict=True):
            comparison.add(image, expected, found)
    descriptions = [str(live.get(name, f"{name}, as recorded")) for name in names]
    decoding = DecodeOptions.from_model(model.bands, model.range) if model else DecodeOptions()
    return ComparisonRun(descriptions, min_score, comparison, decoding)


def compare_and_report(expected: str, found: str, images: Sequence[Path]) -> Comparison:
    """Compares a source's recording with its import, in float32 on the CPU, and reports."""
    comparison = Comparison(may_lack_extras=True)  # an import drops a head only for --boxes-only
    logging.disable(logging.INFO)  # those lines would call the model by its staging folder's name
    try:
        run = run_comparison([expected, found], images, SideOptions("cpu", "fp32"), comparison)
    finally:
        logging.disable(logging.NOTSET)
    run._replace(sides=[Path(expected).stem, "the import"]).print_text()
    return comparison


def is_recording(name: str) -> bool:
    return Path(name).suffix.lower() == ".json" and not Path(name).is_dir()


def _open(name: str, options: SideOptions, stack: ExitStack) -> _LiveSide:
    client: Client | LocalClient
    address = None if Path(name).exists() else _ADDRESS.fullmatch(name)
    if address:
        client = stack.enter_context(options.connect(address["server"]))
    else:
        client = stack.enter_context(roiserve.load(name, options.device, options.precision))
    served_name = address["model"] if address else None
    return _LiveSide(name, client, find_model(served_name, client.list_models()))


def _check_class_id_schemes(numberings: set[str]) -> None:
    if len(numberings) > 1:
        raise DataError(
            f"one file numbers its classes {max(numberings)}, and the other does not. Pass "
            f"--annotations to name them, or compare each with the model."
        )
