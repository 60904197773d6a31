"""Gives a model folder what it needs to run in int8."""

import copy
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from roiserve.core.errors import DataError, ImageError, ModelError
from roiserve.core.images import DecodedImage, RowLimit, Size
from roiserve.images.decoding import decode, decode_crop, decode_whole
from roiserve.images.tiles import tiles_of
from roiserve.models.detector import ImageBatch
from roiserve.models.preprocessing.batching import Batching
from roiserve.optimize import optimize_for_cpu
from roiserve.optimize.calibration import Calibration, measure, quantisable, serialise
from roiserve.optimize.int8 import Quantised, Quantiser, has_int8
from roiserve.optimize.int8_pyramid import level_limits
from roiserve.spec import ModelSpec
from roiserve.store.folder import CALIBRATION_FILE, load_model
from roiserve.system.files import write_whole
from roiserve_client.embedding import with_progress

_log = logging.getLogger(__name__)
_MAX_PHOTOS, _PHOTOS_TO_TRY = 32, 3
_MAX_ERROR = 0.1
_BEST_ROWS = RowLimit(min_score=0.0, max_rows=8)  # the instance heads must run on every photo


def calibrate_folder(folder: Path, photos: Sequence[Path]) -> None:
    """Measures a folder's model on up to 32 of the photos, and writes its calibration.

    The calibration is left out if int8 would change the backbone's output too much.
    """
    model = load_model(str(folder))
    if not quantisable(model.detector):
        raise ModelError(f"a {model.spec.family} model has no int8 form to calibrate")
    settings = model.spec.preprocessing

    _log.info("Calibrating for int8 on %d photos", min(len(photos), _MAX_PHOTOS))
    images = _sample(photos, model.spec)

    def batches(max_photos: int) -> Iterator[ImageBatch]:
        count = min(len(images), max_photos)
        for index in with_progress(range(count), count, "Calibrating"):
            batch = Batching(settings)([images[index * len(images) // count]])
            yield batch._replace(row_limits=torch.tensor([_BEST_ROWS]))

    model.detector.eval().to(memory_format=torch.channels_last)
    calibration = measure(model.detector, batches(_MAX_PHOTOS))
    file = folder / CALIBRATION_FILE
    if has_int8():
        error = backbone_error(model.detector, calibration, batches(_PHOTOS_TO_TRY))
        _log.info("In int8, the backbone's output changes by %.1f%%", 100 * error)
        if not error <= _MAX_ERROR:
            _log.warning("warning: that is too much, so the model is left without int8")
            file.unlink(missing_ok=True)
            return
    write_whole(file, serialise(calibration, model.digest))


def _sample(photos: Sequence[Path], spec: ModelSpec) -> list[DecodedImage]:
    """Evenly chosen photos, as the model will see them. One that cannot be read is left out."""
    count, images = min(len(photos), _MAX_PHOTOS), []
    for index in range(count):
        photo = photos[index * len(photos) // count]
        try:
            images.append(_decode(photo.read_bytes(), spec, share=(index + 0.5) / count))
        except (ImageError, OSError) as error:
            _log.warning("warning: %s: left out, since %s", photo, error)
    if not images:
        raise DataError("none of the photos to calibrate on can be read")
    return images


def _decode(file: bytes, spec: ModelSpec, share: float) -> DecodedImage:
    """The photo, or for a tiled model the tile that lies this `share` of the way through it."""
    sizing = spec.preprocessing.sizing
    if not spec.tile:
        return decode(file, sizing)
    picture = decode_whole(file)
    tiles = tiles_of(Size(picture.height, picture.width), spec.tile, sizing)
    return decode_crop(picture, tiles[int(share * len(tiles))], sizing)


@torch.inference_mode()
def backbone_error(
    detector: nn.Module, calibration: Calibration, photos: Iterator[ImageBatch]
) -> float:
    """The mean relative error, by the L2 norm, that int8 causes in the backbone's maps."""
    quantised = copy.deepcopy(detector)
    optimize_for_cpu(quantised, int8=calibration)
    backbones = [one.get_submodule("backbone") for one in (detector, quantised)]
    errors, limits = [], level_limits(detector, calibration)
    for photo in photos:
        levels = zip(*(tree_leaves(one(photo.pixels)) for one in backbones), strict=True)
        for exact, near in levels:
            if limits is not None:
                near = Quantised(near, Quantiser.spanning(limits)).floats()
            errors.append(float((near - exact).norm() / exact.norm()))
    return mean(errors)
