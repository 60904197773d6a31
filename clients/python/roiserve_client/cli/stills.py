"""`detect` for images and pages, several at a time."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from PIL import Image

from roiserve_client._concurrency import map_in_order, thread_pool
from roiserve_client._images import read_image_file
from roiserve_client._pages import Page, Stored, as_stored
from roiserve_client._pdf import Pdf, RenderedPage
from roiserve_client._tiff import Tiff
from roiserve_client.cli.entries import Entry, Pixels, pixel_bounds
from roiserve_client.cli.job import Job
from roiserve_client.cli.sources import Content, Sources, is_plain_image
from roiserve_client.results import Result
from roiserve_common.errors import Error, invalid
from roiserve_common.geometry import Box
from roiserve_common.progress import progress_bar

_CONCURRENCY, _DRAWING_CONCURRENCY = 16, 6  # a caller that draws holds a whole image
_MAX_AHEAD = 256  # of a slow image, whose entry must be printed first
_CROP_POINTS_PER_PIXEL = 72 / 300  # the resolution that OCR engines ask for


def detect_stills(job: Job, sources: Sources) -> None:
    bar = progress_bar(not sys.stdout.isatty())  # or the rows show the progress
    task = bar.add_task("Detecting")
    with bar, thread_pool(_DRAWING_CONCURRENCY if job.saves_images else _CONCURRENCY) as pool:
        for entry in still_entries(job, sources, pool, _MAX_AHEAD):
            job.record(entry)
            bar.update(task, total=sources.expected_stills, advance=1)


def still_entries(job: Job, sources: Sources, pool: Executor, ahead: int) -> Iterator[Entry]:
    return map_in_order(pool, lambda pair: still_entry(job, *pair), sources.every_still(), ahead)


def still_entry(job: Job, still: Page, content: Content | None = None) -> Entry:
    try:
        if isinstance(content, (Pdf, Tiff)):
            result, pixels = _detect_page(job, content, still.number)
        else:
            result, pixels = _detect_image(job, still.file if content is None else content)
    except Error as error:
        return Entry(still.file, error, still.number)
    job.save_images(entry := Entry(still.file, result, still.number), pixels)
    return entry


def _detect_image(job: Job, image: Stored) -> tuple[Result, Pixels]:
    # Given a path, the client opens it thrice. A pipe can be read only once.
    if isinstance(image, Path) and (is_plain_image(image) or as_stored(image) is None):
        try:
            image = read_image_file(image)
        except OSError as error:
            raise invalid(f"cannot read the image: {error}") from None
    return job.client.detect(image, **job.settings), _image_pixels(job, image)


def _detect_page(job: Job, document: Pdf | Tiff, number: int | None) -> tuple[Result, Pixels]:
    settings: dict[str, Any] = job.settings | {"page": None}
    if isinstance(document, Pdf):
        rendered = document.render_for(number, job.model, settings["tile"])
        result = rendered.annotate(job.client.detect(rendered.image, **settings))
        return result, _PdfPixels(document, rendered)
    image = document.page(number)
    return job.client.detect(image, **settings), _image_pixels(job, image)


def _image_pixels(job: Job, image: Stored) -> Pixels:
    model, settings = job.model, job.settings
    return Pixels(image, settings["bands"] or model.bands, settings["range"] or model.range)


class _PdfPixels(Pixels):
    """Crops come from a finer rendering than the model needed."""

    def __init__(self, pdf: Pdf, page: RenderedPage) -> None:
        super().__init__(page.image)
        self._pdf, self._page = pdf, page
        self._finer: Image.Image | None = None

    def crop(self, box: Box) -> Image.Image:
        if self._finer is None:
            self._finer = self._pdf.render(self._page.number, _CROP_POINTS_PER_PIXEL).image
        across = self._finer.width / self._page.image.width
        down = self._finer.height / self._page.image.height
        scaled = Box(box.x1 * across, box.y1 * down, box.x2 * across, box.y2 * down)
        return self._finer.crop(pixel_bounds(scaled, *self._finer.size))
