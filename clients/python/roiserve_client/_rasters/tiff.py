"""A whole TIFF as an image. Pillow misreads deep colour, extra bands and empty tiles."""

import threading
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import ExifTags, Image, ImageOps

from roiserve_client._rasters.gdal import open_dataset
from roiserve_client._rasters.raster import Raster
from roiserve_client._tiff import Tiff

_GDAL = threading.Lock()  # opening a raster changes the whole process's filters of warnings


def tiff_image(tiff: Tiff, bands: Sequence[int], range: Sequence[float]) -> Image.Image:
    """Its only page, as upright RGB."""
    levels = (range[0], range[1]) if range else None
    with TemporaryDirectory() as folder:
        (path := Path(folder, "page.tif")).write_bytes(tiff.page(None))
        with _GDAL, open_dataset(path) as dataset:
            raster = Raster(dataset, bands, levels, track=lambda windows, _: windows)
            image, _ = raster.read(raster.whole)
    orientation = ExifTags.Base.Orientation
    image.getexif()[orientation] = tiff.whole_numbers().get(orientation, 1)
    ImageOps.exif_transpose(image, in_place=True)
    return image
