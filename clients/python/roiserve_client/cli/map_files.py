"""Which files `detect` reads in windows. Telling that does not need the `geo` extra."""

from __future__ import annotations

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from roiserve_client._pages import TIFF_SUFFIXES, read_head
from roiserve_client._tiff import Tiff
from roiserve_common.errors import Error, MissingExtra, invalid
from roiserve_common.image_files import IMAGE_SUFFIXES
from roiserve_common.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from roiserve_common.tiff_pages import is_tiff

_MAP_SIGNATURES = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51", b"EHFA_HEADER_TAG")  # JPEG 2000, Erdas
_WIDTH, _HEIGHT, _ORIENTATION = 256, 257, 274
_GEOREFERENCE_TAGS = {33922, 34264, 34735}  # a tie point, a matrix and a coordinate system


def is_map(file: Path, wants_tiles: bool, wants_geojson: bool) -> bool:
    """With `--geojson` every file is. Otherwise, only one that a single call could not take."""
    if wants_geojson:
        if (tiff := _as_tiff(file)) and not tiff.is_one_image:
            raise invalid(f"--geojson needs files of one image each, but {file} has several")
        return True
    if file.suffix.lower() in IMAGE_SUFFIXES:
        return file.suffix.lower() in TIFF_SUFFIXES and _needs_windows(file, wants_tiles)
    return file.is_file() and read_head(file).startswith(_MAP_SIGNATURES)


def require_geo() -> None:
    if not find_spec("rasterio"):
        raise MissingExtra("reading a map needs the extra [geo], so run: pip install rasterio")


def _needs_windows(file: Path, wants_tiles: bool) -> bool:
    tiff = _as_tiff(file)
    if not (tiff and tiff.is_one_image):
        return False
    with suppress(Error):
        tags = tiff.whole_numbers()
        if tags.get(_ORIENTATION, 1) != 1:  # GDAL would not turn it upright
            return False
        # A large scan that is no map can be compressed, and then be seen whole as it should be.
        is_scene = wants_tiles or not _GEOREFERENCE_TAGS.isdisjoint(tags)
        has_too_many_pixels = tags.get(_WIDTH, 0) * tags.get(_HEIGHT, 0) > MAX_PIXELS
        return has_too_many_pixels or (is_scene and file.stat().st_size > MAX_IMAGE_BYTES)
    return False


def _as_tiff(file: Path) -> Tiff | None:
    with suppress(Error):  # whatever reads the file will meet the fault again
        if file.is_file() and is_tiff(read_head(file)):
            return Tiff(file)
    return None
