"""A TIFF's pixels for drawings and crops, as the model saw them."""

import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import ExifTags, Image, ImageOps

from roiserve_client._cli.entries import Pixels
from roiserve_client._errors import invalid
from roiserve_client._pages import Stored
from roiserve_client._tiff import Tiff

_GDAL = threading.Lock()  # opening a raster changes the whole process's filters of warnings


class TiffPixels(Pixels):
    """Pillow misreads deep colour, extra bands and empty tiles, so GDAL reads those."""

    def __init__(self, file: Stored, bands: Sequence[int], range: Sequence[float]) -> None:
        super().__init__(file)
        self._file, self._bands, self._range = file, bands, range

    def _decode(self) -> Image.Image:
        tiff = Tiff(self._file)
        if tiff.is_ordinary() and not (self._bands or self._range):
            return super()._decode()
        if not find_spec("rasterio"):
            raise invalid("this kind of TIFF needs the extra [geo], so run: pip install rasterio")
        picture = self._read_with_gdal(tiff.page(None))
        orientation = ExifTags.Base.Orientation
        picture.getexif()[orientation] = tiff.whole_numbers().get(orientation, 1)
        ImageOps.exif_transpose(picture, in_place=True)
        return picture

    def _read_with_gdal(self, data: bytes) -> Image.Image:
        from roiserve_client._maps.gdal import open_dataset
        from roiserve_client._maps.raster import Raster

        tones = (self._range[0], self._range[1]) if self._range else None
        with TemporaryDirectory() as folder:
            (path := Path(folder, "page.tif")).write_bytes(data)
            with _GDAL, open_dataset(path) as dataset:
                raster = Raster(dataset, self._bands, tones, track=lambda windows, _: windows)
                return raster.read(raster.whole)[0]
