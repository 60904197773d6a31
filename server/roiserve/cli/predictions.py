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
from roiserve.images.decoder import decode, decode_crop, decode_whole
from roiserve.images.size_policy import SizePolicy
from roiserve.images.tiles import inference_crops
from roiserve.service.result_filter import ResultFilter
from roiserve.service.tile_merge import merge
from roiserve.training.datasets import LabelledImage
from roiserve.training.datasets.annotations import set_decode_options, warn_unreadable
from roiserve_client import Client, Error
from roiserve_client.results import find_model
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
_CALLERS = 8
_MAX_LIST_LENGTH = 200


class _ImageResult(NamedTuple):
    image: LabelledImage
    detections: Sequence[Detection]
    masks: Sequence[str] | None


class Results(NamedTuple):
    """All that a model finds in the images that could be read, down to its lowest score."""

    images: list[LabelledImage]
    detections: list[Sequence[Detection]]
    masks: list[Sequence[str]]
    """Each detection's RLE `counts`. It is empty unless masks are being scored."""
    lowest_score: float
    is_tiled: bool


def run_engine(
    engine: Engine, images: Sequence[LabelledImage], tile: int | None, asked: DecodeOptions
) -> Results:
    """Runs the images on the engine itself, since a service would refuse a file of over 64 MiB."""
    spec = engine.spec
    images = set_decode_options(asked.fill_from(spec.decode_options), images)
    _check_labels(spec.labels, images)
    rule = spec.mask_rule if _scores_masks(spec.mask_rule is not None, images) else None
    lowest = spec.thresholds.min_score
    selection = ResultFilter(Options(lowest, tile=tile), spec)

    def run(image: DecodedImage) -> Instances:
        row_limit = RowLimit() if rule else RowLimit(max_rows=0)
        (found,) = engine.run([replace(image, row_limit=row_limit)]).instances
        return found

    def answer(photo: LabelledImage) -> _ImageResult:
        found = selection.apply(_detect(photo, selection.tile, spec.preprocessing.sizing, run))
        masks = encode_masks(found.extras[MASKS], found.boxes, photo.size, rule) if rule else None
        return _ImageResult(photo, replace(found, extras={}), masks)

    results = map(_or_nothing(answer), images)
    return _collect(results, len(images), lowest, bool(selection.tile))


def _detect(
    photo: LabelledImage, tile: int, sizing: SizePolicy, run: Callable[[DecodedImage], Instances]
) -> Instances:
    crops = inference_crops(photo.size, tile, sizing) if tile else []
    if len(crops) < 2:
        return run(decode(photo.path.read_bytes(), sizing, photo.decode_options))
    picture = decode_whole(photo.path.read_bytes(), photo.decode_options)
    return merge({crop: run(decode_crop(picture, crop, sizing)) for crop in crops})


def ask_server(
    client: Client,
    name: str,
    images: Sequence[LabelledImage],
    tile: int | None,
    asked: DecodeOptions,
) -> Results:
    served = find_model(name, client.list_models())
    own = DecodeOptions.from_model(served.bands, served.range)
    images = set_decode_options(asked.fill_from(own), images)
    _check_labels(served.labels, images)
    scores_masks = _scores_masks(MASKS in served.extra_outputs, images)

    def answer(image: LabelledImage) -> _ImageResult:
        try:
            result = client.detect(
                image.path,
                name,
                served.min_score,
                boxes_only=not scores_masks,
                tile=tile,
                bands=asked.bands or None,
                range=asked.range,
            )
        except Error as error:
            if error.code.name == Code.INVALID_ARGUMENT.name:
                image.require_readable()  # a bad image is left out, but a bad request ends the run
            raise DataError(f"{image.path}: {error}") from error
        found = [Detection(one.label, one.score, one.box) for one in result.detections]
        masks = [one.mask.counts for one in result.detections if one.mask]
        return _ImageResult(image, found, masks if scores_masks else None)

    is_tiled = bool(served.tile if tile is None else tile)
    with ThreadPoolExecutor(_CALLERS) as callers:
        results = callers.map(_or_nothing(answer), images)
        return _collect(results, len(images), served.min_score, is_tiled)


def _or_nothing(
    answer: Callable[[LabelledImage], _ImageResult],
) -> Callable[[LabelledImage], _ImageResult | None]:
    """Leaves out an image that cannot be read, with a warning."""

    def attempt(image: LabelledImage) -> _ImageResult | None:
        try:
            return answer(image)
        except (ImageError, OSError) as error:
            warn_unreadable(image, error)
            return None
        except RequestError as error:
            raise DataError(f"{image.path}: {error}") from error

    return attempt


def _collect(
    results: Iterable[_ImageResult | None], count: int, lowest_score: float, is_tiled: bool
) -> Results:
    given = [one for one in track_progress(results, count, "Evaluating") if one]
    if not given:
        raise DataError("none of the photos can be read")
    return Results(
        [one.image for one in given],
        [one.detections for one in given],
        [one.masks for one in given if one.masks is not None],
        lowest_score,
        is_tiled,
    )


def _check_labels(known: Collection[str], images: Sequence[LabelledImage]) -> None:
    present = {label for image in images for label in compress(image.labels, ~image.crowd)}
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


def _scores_masks(has_masks: bool, images: Sequence[LabelledImage]) -> bool:
    are_labelled = any(any(image.segmentations) for image in images)
    if has_masks and not are_labelled:
        _log.warning("warning: the model gives masks, but the labels have none to score them by")
    return has_masks and are_labelled
