"""Opens the two sides of `roiserve compare`: models, servers and files of recorded answers."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import roiserve
from roiserve.comparison.predictions import Predictions
from roiserve.comparison.recordings import Recording, read_recording
from roiserve.core.errors import Code, DataError
from roiserve.core.images import DEFAULT_DECODE_OPTIONS, DecodeOptions
from roiserve_client import Client, Error, Model
from roiserve_client.local import LocalClient
from roiserve_client.results import find_model

_log = logging.getLogger(__name__)
_ADDRESS = re.compile(r"(?P<server>(grpcs?://[^/]+|[^/]+:\d+))(/(?P<model>.*))?")
_SECONDS_FOR_A_IMAGE = 600


class SideOptions(NamedTuple):
    device: str = "auto"
    precision: str = "auto"
    min_score: float = 0.0
    boxes_only: bool = False
    annotations: Path | None = None
    connect: Callable[[str], Client] = Client


class _LiveSide(NamedTuple):
    """A model, in this process or behind a server."""

    name: str
    client: Client | LocalClient
    model: Model

    def answer(self, image: Path, min_score: float) -> Predictions | None:
        min_score = max(min_score, self.model.min_score)
        try:
            result = self.client.detect(image, self.model.name, min_score, _SECONDS_FOR_A_IMAGE)
        except Error as error:
            if error.code.name != Code.INVALID_ARGUMENT.name:
                raise DataError(f"{self.name} failed on {image}: {error}") from error
            _log.warning("warning: %s has no answer for %s: %s", self.name, image, error)
            return None
        return Predictions(result.detections, min_score, self.model.max_boxes)

    def __str__(self) -> str:
        return f"{self.name}, version {self.model.version:.12}, by {self.model.plan}"


class _RecordedSide(NamedTuple):
    name: str
    recording: Recording

    def answer(self, image: Path, min_score: float) -> Predictions | None:
        whole = self.recording.answers.get(image)
        return whole.above(min_score) if whole else None

    def __str__(self) -> str:
        return f"{self.name}, as recorded"


Side = _LiveSide | _RecordedSide


def open_sides(
    names: Sequence[str], images: Sequence[Path], options: SideOptions, stack: ExitStack
) -> tuple[list[Side], float]:
    """The sides, which `stack` will close, and the lowest score that all of them can show."""
    live = {name: _open(name, options, stack) for name in names if not is_recording(name)}
    model = next((side.model for side in live.values()), None)
    sides: list[Side] = []
    min_score = options.min_score
    for name in names:
        if name in live:
            sides.append(live[name])
        else:
            recording = read_recording(Path(name), images, model, options.annotations)
            sides.append(_RecordedSide(name, recording))
            min_score = max(min_score, recording.guessed_min_score)
    numberings = {side.recording.numbering for side in sides if isinstance(side, _RecordedSide)}
    if len(numberings) > 1:
        raise DataError(
            f"one file numbers its classes {max(numberings)}, and the other does not. Pass "
            f"--annotations to name them, or compare each with the model."
        )
    return sides, min_score


def decode_options_of(sides: Sequence[Side]) -> DecodeOptions:
    """The bands and the range of the first side that is a model, to draw the images with."""
    model = next((side.model for side in sides if isinstance(side, _LiveSide)), None)
    return DecodeOptions.from_model(model.bands, model.range) if model else DEFAULT_DECODE_OPTIONS


def is_recording(name: str) -> bool:
    return Path(name).suffix.lower() == ".json" and not Path(name).is_dir()


def _open(name: str, options: SideOptions, stack: ExitStack) -> _LiveSide:
    client: Client | LocalClient
    address = None if Path(name).exists() else _ADDRESS.fullmatch(name)
    if address:
        client = stack.enter_context(options.connect(address["server"]))
    else:
        client = stack.enter_context(roiserve.load(name, options.device, options.precision))
    served = address["model"] if address else None
    return _LiveSide(name, client, find_model(served, client.list_models()))
