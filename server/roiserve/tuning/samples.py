"""The images that a model is tuned on, in two halves: one to choose on, and one to confirm on."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from roiserve.core.errors import DataError, ImageError, NoAnnotationsError, RequestError
from roiserve.core.images import Crop, DecodedImage, DecodeOptions, Size
from roiserve.images.decoder import decode, decode_crop, decode_full_size
from roiserve.images.size_policy import SizePolicy
from roiserve.images.tiles import inference_crops
from roiserve.spec import ModelSpec
from roiserve.training.datasets import LabelledImage, read_dataset
from roiserve_common.image_files import find_images
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)
MIN_PHOTOS, MAX_SAMPLES = 20, 300
_ENOUGH_PHOTOS = 60
_MIN_SIDE_IN_OVERVIEW = 32  # in the model's pixels


@dataclass(frozen=True, eq=False)
class Sample:
    """What the model sees in one pass: a photo, or for a tiled model one tile of it."""

    path: Path
    options: DecodeOptions
    crop: Crop
    """In pixels of the upright photo."""
    is_whole: bool
    labels: LabelledImage | None
    min_side: float = 0
    """Smaller objects are not this sample's to find, as in the overview of a tiled photo."""

    @property
    def size(self) -> Size:
        return self.crop.size

    def decode(self, sizing: SizePolicy) -> DecodedImage:
        """As a server would."""
        if self.is_whole:
            return decode(self.path.read_bytes(), sizing, self.options)
        return self.decode_part(Crop.whole(self.size), sizing)

    def decode_part(self, part: Crop, sizing: SizePolicy) -> DecodedImage:
        """`part` is in the sample's own frame."""
        x, y = self.crop[:2]
        crop = Crop(x + part.x1, y + part.y1, x + part.x2, y + part.y2)
        return decode_crop(decode_full_size(self.path.read_bytes(), self.options), crop, sizing)


def read_halves(folder: Path, spec: ModelSpec) -> tuple[list[Sample], list[Sample]]:
    """Deals a folder's photos at random. A copy of a photo, or a tile of it, is never in both."""
    photos = list(_find_photos(folder).items())
    random = Random(0)
    random.shuffle(photos)
    readable = list(_read_distinct(photos, spec))
    if len(readable) < MIN_PHOTOS:
        raise DataError(
            f"{folder} has {len(readable)} different photos that can be read, which is too few to "
            f"tell what a model would lose. It takes {MIN_PHOTOS}, and 100 or more are better."
        )

    def some_samples(of_photos: Sequence[list[Sample]]) -> list[Sample]:
        samples = [sample for of_photo in of_photos for sample in of_photo]
        return random.sample(samples, min(len(samples), MAX_SAMPLES // 2))

    return some_samples(readable[0::2]), some_samples(readable[1::2])


def typical_size(samples: Sequence[Sample]) -> Size:
    return sorted((sample.size for sample in samples), key=lambda size: size.area)[
        len(samples) // 2
    ]


def _find_photos(folder: Path) -> dict[Path, LabelledImage | None]:
    """A large validation split is best, and a test split is left alone if there is any other."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    try:
        data = read_dataset(folder)
    except NoAnnotationsError:
        return dict.fromkeys(find_images(folder))
    images = data.val if len(data.val) >= _ENOUGH_PHOTOS else data.train + data.val
    return {image.path: image for image in images or data.test}


def _read_distinct(
    photos: Sequence[tuple[Path, LabelledImage | None]], spec: ModelSpec
) -> Iterator[list[Sample]]:
    """Each photo's samples, until there are enough photos."""
    seen, sizing = set[bytes](), spec.preprocessing.sizing
    for path, labels in track_progress(photos, min(len(photos), MAX_SAMPLES), "Reading photos"):
        try:
            file = path.read_bytes()
            if spec.tile:
                pixels = decode_full_size(file, spec.decode_options)
                size = Size(pixels.height, pixels.width)
                crops = inference_crops(size, spec.tile, sizing)
            else:
                crops = [Crop.whole(decode(file, sizing, spec.decode_options).original)]
        except (ImageError, RequestError, OSError) as error:
            _log.warning("warning: %s: left out, since %s", path, error)
            continue
        if (digest := hashlib.sha256(file).digest()) not in seen:
            seen.add(digest)
            whole, *tiles = (
                Sample(path, spec.decode_options, crop, len(crops) == 1, labels) for crop in crops
            )
            if tiles:
                model_pixel = whole.size.width / sizing.resized(whole.size).width
                whole = replace(whole, min_side=_MIN_SIDE_IN_OVERVIEW * model_pixel)
            yield [whole, *tiles]
        if len(seen) == MAX_SAMPLES:
            return
