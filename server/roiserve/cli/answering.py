"""Gets a model's answers for `roiserve eval`, from an engine here or from a server."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress
from textwrap import shorten
from typing import NamedTuple

from roiserve.core.errors import Code, DataError, ImageError, RequestError
from roiserve.core.images import DecodedImage, DecodeOptions, RowLimit
from roiserve.core.instances import MASKS, Detection, Instances
from roiserve.core.masks import encode_masks
from roiserve.core.requests import Options
from roiserve.engines.engine import Engine
from roiserve.images.decoding import decode, decode_crop, decode_whole
from roiserve.images.sizing import Sizing
from roiserve.images.tiles import pieces_of
from roiserve.service.merging import merge
from roiserve.service.selection import Selection
from roiserve.training.datasets import LabelledPhoto, decoded_with
from roiserve.training.datasets.photos import warn_of_unreadable
from roiserve_client import Client, Error
from roiserve_client.embedding import model_named, with_progress

_log = logging.getLogger(__name__)
_CALLERS = 8
_MAX_LIST_LENGTH = 200


class _PhotoResult(NamedTuple):
    photo: LabelledPhoto
    detections: Sequence[Detection]
    masks: Sequence[str] | None


class Results(NamedTuple):
    """All that a model finds in the photos that could be read, down to its lowest score."""

    photos: list[LabelledPhoto]
    detections: list[Sequence[Detection]]
    masks: list[Sequence[str]]
    """Each detection's RLE `counts`. It is empty unless masks are being scored."""
    lowest_score: float
    is_tiled: bool


def run_engine(
    engine: Engine, photos: Sequence[LabelledPhoto], tile: int | None, asked: DecodeOptions
) -> Results:
    """Runs the photos on the engine itself, since a service would refuse a file of over 64 MiB."""
    spec = engine.spec
    photos = decoded_with(asked.or_else(spec.decode_options), photos)
    _check_labels(spec.labels, photos)
    rule = spec.mask_rule if _scores_masks(spec.mask_rule is not None, photos) else None
    lowest = spec.thresholds.min_score
    selection = Selection(Options(lowest, tile=tile), spec)

    def run(image: DecodedImage) -> Instances:
        row_limit = RowLimit() if rule else RowLimit(max_rows=0)
        (found,) = engine.run([replace(image, row_limit=row_limit)]).instances
        return found

    def answer(photo: LabelledPhoto) -> _PhotoResult:
        found = selection.apply(_detect(photo, selection.tile, spec.preprocessing.sizing, run))
        masks = encode_masks(found.extras[MASKS], found.boxes, photo.size, rule) if rule else None
        return _PhotoResult(photo, replace(found, extras={}), masks)

    results = map(_or_nothing(answer), photos)
    return _collect(results, len(photos), lowest, bool(selection.tile))


def _detect(
    photo: LabelledPhoto, tile: int, sizing: Sizing, run: Callable[[DecodedImage], Instances]
) -> Instances:
    crops = pieces_of(photo.size, tile, sizing) if tile else []
    if len(crops) < 2:
        return run(decode(photo.path.read_bytes(), sizing, photo.decode_options))
    picture = decode_whole(photo.path.read_bytes(), photo.decode_options)
    return merge({crop: run(decode_crop(picture, crop, sizing)) for crop in crops})


def ask_server(
    client: Client,
    name: str,
    photos: Sequence[LabelledPhoto],
    tile: int | None,
    asked: DecodeOptions,
) -> Results:
    served = model_named(name, client.list_models())
    own = DecodeOptions.of_model(served.bands, served.range)
    photos = decoded_with(asked.or_else(own), photos)
    _check_labels(served.labels, photos)
    scores_masks = _scores_masks(MASKS in served.extra_outputs, photos)

    def answer(photo: LabelledPhoto) -> _PhotoResult:
        try:
            result = client.detect(
                photo.path,
                name,
                served.min_score,
                boxes_only=not scores_masks,
                tile=tile,
                bands=asked.bands or None,
                range=asked.range,
            )
        except Error as error:
            if error.code.name == Code.INVALID_ARGUMENT.name:
                photo.require_readable()  # a bad photo is left out, but a bad request ends the run
            raise DataError(f"{photo.path}: {error}") from error
        found = [Detection(one.label, one.score, one.box) for one in result.detections]
        masks = [one.mask.counts for one in result.detections if one.mask]
        return _PhotoResult(photo, found, masks if scores_masks else None)

    is_tiled = bool(served.tile if tile is None else tile)
    with ThreadPoolExecutor(_CALLERS) as callers:
        results = callers.map(_or_nothing(answer), photos)
        return _collect(results, len(photos), served.min_score, is_tiled)


def _or_nothing(
    answer: Callable[[LabelledPhoto], _PhotoResult],
) -> Callable[[LabelledPhoto], _PhotoResult | None]:
    """Leaves out a photo that cannot be read, with a warning."""

    def attempt(photo: LabelledPhoto) -> _PhotoResult | None:
        try:
            return answer(photo)
        except (ImageError, OSError) as error:
            warn_of_unreadable(photo, error)
            return None
        except RequestError as error:
            raise DataError(f"{photo.path}: {error}") from error

    return attempt


def _collect(
    results: Iterable[_PhotoResult | None], count: int, lowest_score: float, is_tiled: bool
) -> Results:
    given = [one for one in with_progress(results, count, "Evaluating") if one]
    if not given:
        raise DataError("none of the photos can be read")
    return Results(
        [one.photo for one in given],
        [one.detections for one in given],
        [one.masks for one in given if one.masks is not None],
        lowest_score,
        is_tiled,
    )


def _check_labels(known: Collection[str], photos: Sequence[LabelledPhoto]) -> None:
    present = {label for photo in photos for label in compress(photo.labels, ~photo.crowd)}
    if present and present.isdisjoint(known):
        raise DataError(
            f"the photos have none of the model's labels. Theirs are {_listed(sorted(present))}, "
            f"and the model's are {_listed(known)}. To name an imported model's classes, import "
            f"it with --labels."
        )
    if unknown := sorted(present.difference(known)):
        _log.warning(
            "warning: the model has no label for these, which score 0: %s", ", ".join(unknown)
        )


def _listed(labels: Iterable[str]) -> str:
    return shorten(", ".join(map(repr, labels)), _MAX_LIST_LENGTH)


def _scores_masks(has_masks: bool, photos: Sequence[LabelledPhoto]) -> bool:
    are_labelled = any(any(photo.outlines) for photo in photos)
    if has_masks and not are_labelled:
        _log.warning("warning: the model gives masks, but the labels have none to score them by")
    return has_masks and are_labelled
