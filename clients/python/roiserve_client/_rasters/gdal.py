"""Opens a raster with GDAL, in such a way that GDAL never reaches the network.

GDAL would follow an address in a path, in a file such as a VRT, or in a file's note of where its
overviews or its mask are. So it gets only a local file, and only drivers for formats that hold
their own pixels. Nothing here or in a caller may ask it for overviews or masks.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rasterio
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from roiserve_common.errors import invalid

_DRIVERS = ["GTiff", "JP2OpenJPEG", "HFA", "PNG", "JPEG"]
_NO_REMOTE_FILES = {"CPL_VSIL_CURL_ALLOWED_FILENAME": "none"}


@contextmanager
def offline() -> Iterator[None]:
    """The settings for all work with GDAL. With a network, PROJ would fetch datum grids."""
    os.environ["PROJ_NETWORK"] = "OFF"  # PROJ has no other switch that rasterio can reach
    with rasterio.Env(**_NO_REMOTE_FILES):
        yield


@contextmanager
def open_dataset(path: Path) -> Iterator[DatasetReader]:
    local = path.absolute()  # or a name such as "s3:x" would be taken for an address
    if str(local).startswith("/vsi") or not local.is_file():
        raise invalid("a map must be a file on this machine")
    with offline():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", NotGeoreferencedWarning)
                dataset = DatasetReader(str(local), driver=_DRIVERS)
        except RasterioError as error:
            raise invalid(
                f"a map must be a GeoTIFF, JPEG 2000, Erdas Imagine, PNG or JPEG file. Convert "
                f"any other, such as a VRT, with `gdal_translate -of COG`. (GDAL says: {error})"
            ) from None
        with dataset:
            yield dataset
