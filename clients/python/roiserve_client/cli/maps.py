"""`detect` for a map, which is read in windows. This module needs the `geo` extra."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from roiserve_client._maps.detection import RasterDetector
from roiserve_client._rasters.gdal import open_dataset
from roiserve_client._rasters.raster import Raster, Window
from roiserve_client.cli.entries import Entry, Pixels, pixel_bounds
from roiserve_client.cli.job import Job
from roiserve_common.errors import Error, invalid
from roiserve_common.geometry import Box
from roiserve_common.limits import MAX_PIXELS
from roiserve_common.pages import page_index
from roiserve_common.progress import progress_bar


def detect_map(job: Job, file: Path) -> None:
    model, settings = job.model, job.settings
    try:
        page_index(settings["page"], count=1)
        detector = RasterDetector(job.client, model, settings)
        with open_dataset(file) as dataset, progress_bar(job.shows_progress) as bar:

            def track(windows: Sequence[Window], purpose: str) -> Iterable[Window]:
                return bar.track(windows, description=purpose)

            bands, levels = settings["bands"] or model.bands, settings["range"] or model.range
            raster = Raster(dataset, bands, (levels[0], levels[1]) if levels else None, track)
            entry = Entry(file, detector.detect(raster, track), is_map=True)
            job.save_images(entry, _RasterPixels(file, raster))
    except Error as error:
        entry = Entry(file, error, is_map=True)
    job.record(entry)


class _RasterPixels(Pixels):
    """Reads only the part that an output asks for."""

    def __init__(self, file: Path, raster: Raster) -> None:
        super().__init__(file)
        self._raster = raster

    @property
    def image(self) -> Image.Image:
        return self.crop(Box(*self._raster.whole))

    def crop(self, box: Box) -> Image.Image:
        window = Window(*pixel_bounds(box, *self._raster.whole.size))
        if math.prod(window.size) > MAX_PIXELS:
            raise invalid(
                f"that needs an image of more than {MAX_PIXELS:,} pixels. To look at a large map's "
                f"objects, open --geojson's file over it in a GIS."
            )
        return self._raster.read(window)[0]
