"""Gets a model's predictions for `roiserve eval`, from an engine here or from a server."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import compress
from textwrap import shorten
from typing import NamedTuple

import roiserve_client
from roiserve.comparison.predictions import Predictions
from roiserve.core.errors import Code, DataError, ImageError, RequestError
from roiserve.core.images import DecodedImage, DecodeOptions
from roiserve.core.instances import MASKS, Detection, Instances
from roiserve.core.requests import Options
from roiserve.engines.engine import Engine
from roiserve.images.decoder import decode, decode_crop, decode_full_size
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
_CONCURRENCY = 8
_MAX_LIST_LENGTH = 200
_Found = Sequence[roiserve_client.Detection]


class EvalPredictions(NamedTuple):
    """All that a model finds in the images that could be read, down to its lowest score."""

    images: list[LabelledImage]
    detections: list[list[Detection]]
    masks: list[list[str]]
    """Each detection's RLE `counts`. It is empty unless masks are being scored."""
    lowest_score: float
    is_tiled: bool


def predict_locally(
    engine: Engine, images: Sequence[LabelledImage], tile: int | None, decoding: DecodeOptions
) -> EvalPredictions:
    """Runs the images on the engine itself, since a service would refuse a file of over 64 MiB."""
    spec, lowest = engine.spec, engine.spec.thresholds.min_score
    images = set_decode_options(decoding.with_defaults(spec.decode_options), images)
    _check_labels(spec.labels, images)
    scores_masks = _should_score_masks(spec.mask_rule is not None, images)
    result_filter = ResultFilter(Options(lowest, tile=tile, boxes_only=not scores_masks), spec)

    def run(image: DecodedImage) -> Instances:
        return engine.run([replace(image, row_limit=result_filter.tile_row_limit)]).instances[0]

    def predict(image: LabelledImage) -> _Found:
        found = _detect(image, result_filter.tile, spec.preprocessing.sizing, run)
        return Predictions.from_instances(result_filter.apply(found), image.size, spec).detections

    attempts = map(partial(_try_image, predict), images)
    return _collect(images, attempts, scores_masks, lowest, bool(result_filter.tile))


def _detect(
    image: LabelledImage, tile: int, sizing: SizePolicy, run: Callable[[DecodedImage], Instances]
) -> Instances:
    crops = inference_crops(image.size, tile, sizing) if tile else []
    if len(crops) < 2:
        return run(decode(image.path.read_bytes(), sizing, image.decode_options))
    pixels = decode_full_size(image.path.read_bytes(), image.decode_options)
    return merge({crop: run(decode_crop(pixels, crop, sizing)) for crop in crops})


def predict_on_server(
    client: Client,
    name: str,
    images: Sequence[LabelledImage],
    tile: int | None,
    decoding: DecodeOptions,
) -> EvalPredictions:
    served = find_model(name, client.list_models())
    defaults = DecodeOptions.from_model(served.bands, served.range)
    images = set_decode_options(decoding.with_defaults(defaults), images)
    _check_labels(served.labels, images)
    scores_masks = _should_score_masks(MASKS in served.extra_outputs, images)

    def predict(image: LabelledImage) -> _Found:
        try:
            return client.detect(
                image.path,
                name,
                served.min_score,
                boxes_only=not scores_masks,
                tile=tile,
                bands=decoding.bands or None,
                range=decoding.range,
            ).detections
        except Error as error:
            if error.code.name == Code.INVALID_ARGUMENT.name:
                image.require_readable()  # a bad image is left out, but a bad request ends the run
            raise DataError(f"{image.path}: {error}") from error

    is_tiled = bool(served.tile if tile is None else tile)
    with ThreadPoolExecutor(_CONCURRENCY) as pool:
        attempts = pool.map(partial(_try_image, predict), images)
        return _collect(images, attempts, scores_masks, served.min_score, is_tiled)


def _try_image(predict: Callable[[LabelledImage], _Found], image: LabelledImage) -> _Found | None:
    """None, with a warning, for an image that cannot be read."""
    try:
        return predict(image)
    except (ImageError, OSError) as error:
        warn_unreadable(image, error)
        return None
    except RequestError as error:
        raise DataError(f"{image.path}: {error}") from error


def _collect(
    images: Sequence[LabelledImage],
    attempts: Iterable[_Found | None],
    scores_masks: bool,
    lowest_score: float,
    is_tiled: bool,
) -> EvalPredictions:
    results = EvalPredictions([], [], [], lowest_score, is_tiled)
    for image, found in zip(
        images, track_progress(attempts, len(images), "Evaluating"), strict=True
    ):
        if found is not None:
            results.images.append(image)
            results.detections.append([Detection(det.label, det.score, det.box) for det in found])
            if scores_masks:
                results.masks.append([det.mask.counts for det in found if det.mask])
    if not results.images:
        raise DataError("none of the photos can be read")
    return results


def _check_labels(known: Collection[str], images: Sequence[LabelledImage]) -> None:
    present = {label for image in images for label in compress(image.labels, ~image.crowd)}
    if present and present.isdisjoint(known):
        raise DataError(
            f"the photos have none of the model's labels. Theirs are {_quote(sorted(present))}, "
            f"and the model's are {_quote(known)}. To name an imported model's classes, import "
            f"it with --labels."
        )
    if unknown := sorted(present.difference(known)):
        _log.warning(
            "warning: the model has no label for these, which score 0: %s", ", ".join(unknown)
        )


def _quote(labels: Iterable[str]) -> str:
    return shorten(", ".join(map(repr, labels)), _MAX_LIST_LENGTH)


def _should_score_masks(has_masks: bool, images: Sequence[LabelledImage]) -> bool:
    are_labelled = any(any(image.segmentations) for image in images)
    if has_masks and not are_labelled:
        _log.warning("warning: the model gives masks, but the labels have none to score them by")
    return has_masks and are_labelled
