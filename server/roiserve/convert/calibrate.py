"""Tries a model's lower precisions on typical images, and records which of them may be served."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from roiserve.convert.precision_check import (
    TOP_INSTANCES_LIMIT,
    measure_drift,
    predict_in_precision,
)
from roiserve.core.errors import DataError, ImageError, ModelError
from roiserve.core.images import DecodedImage, Size
from roiserve.images.decoder import decode, decode_crop, decode_full_size
from roiserve.images.tiles import tile_grid
from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize import cpu_supports_precision
from roiserve.optimize.calibration import Calibration, collect_statistics, quantisable_convolutions
from roiserve.spec import ModelSpec
from roiserve.store.calibration_file import LOWER_PRECISIONS, CalibrationFile, serialise
from roiserve.store.folder import CALIBRATION_FILE, Model, load_model
from roiserve_common.files import write_atomically
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
_MAX_IMAGES = 32


def calibrate_folder(folder: Path, paths: Sequence[Path]) -> list[str]:
    """Writes a folder's calibration, from up to 32 of the images. Returns a report's lines."""
    (folder / CALIBRATION_FILE).unlink(missing_ok=True)  # an earlier one may be void, and warn
    model = load_model(str(folder))
    if model.spec.native_size:
        raise ModelError(f"a {model.spec.family} model runs in fp32 only, so has no calibration")
    if model.spec.tuning:
        raise ModelError("a tuned model's precision is part of its tuning: tune its original again")
    _log.info("Calibrating on %d images", min(len(paths), _MAX_IMAGES))
    images = _sample_images(paths, model.spec)
    ranges = measure_ranges(model, images) if quantisable_convolutions(model.detector) else {}

    exact = predict_in_precision("fp32", model, ranges, images)
    allowed, report = [], []
    for precision in (name for name in LOWER_PRECISIONS if ranges or name != "int8"):
        if not cpu_supports_precision(precision):
            report.append(f"{precision} is not allowed, since this CPU cannot try it.")
            continue
        drift = measure_drift(exact, predict_in_precision(precision, model, ranges, images))
        if drift.is_acceptable:
            allowed.append(precision)
        report.append(f"{precision} is {'' if drift.is_acceptable else 'not '}allowed: {drift}.")
    if allowed:
        report.append("A CPU will serve the fastest of those allowed. --precision fp32 is exact.")
    else:
        report.append("A CPU will serve the model in fp32.")
    calibration = CalibrationFile(ranges, tuple(allowed))
    write_atomically(folder / CALIBRATION_FILE, serialise(calibration, model.spec, model.digest))
    return report


def measure_ranges(model: Model, images: Sequence[DecodedImage]) -> Calibration:
    """What the plain model's quantisable convolutions see in these images."""
    collator = Collator(model.spec.preprocessing)
    batches = (
        collator([replace(image, row_limit=TOP_INSTANCES_LIMIT)], limit_rows=True)
        for image in track_progress(images, len(images), "Measuring ranges")
    )
    model.detector.eval().to(memory_format=torch.channels_last)
    return collect_statistics(model.detector, batches)


def _sample_images(paths: Sequence[Path], spec: ModelSpec) -> list[DecodedImage]:
    """Evenly chosen images, as the model will see them. One that cannot be read is left out."""
    count, images = min(len(paths), _MAX_IMAGES), []
    for index in range(count):
        path = paths[index * len(paths) // count]
        try:
            images.append(_decode(path.read_bytes(), spec, share=(index + 0.5) / count))
        except (ImageError, OSError) as error:
            _log.warning("warning: %s: left out, since %s", path, error)
    if not images:
        raise DataError("none of the images to calibrate on can be read")
    return images


def _decode(file: bytes, spec: ModelSpec, share: float) -> DecodedImage:
    """The image, or for a tiled model the tile that lies this `share` of the way through it."""
    sizing = spec.preprocessing.sizing
    if not spec.tile:
        return decode(file, sizing, spec.decode_options)
    image = decode_full_size(file, spec.decode_options)
    tiles = tile_grid(Size(image.height, image.width), spec.tile, sizing)
    return decode_crop(image, tiles[int(share * len(tiles))], sizing)
