"""`detect` for images and pages, several at a time."""

import sys
from contextlib import closing
from typing import Any

from PIL import Image

from roiserve_client._folders import RunProgress, outcomes_in_order
from roiserve_client._pages import Page, Stored, as_stored
from roiserve_client._pdf import Pdf, RenderedPage
from roiserve_client.cli.entries import Entry, Pixels, pixel_bounds
from roiserve_client.cli.job import Job
from roiserve_client.cli.sources import STDIN, Sources
from roiserve_client.results import Result
from roiserve_common.errors import invalid
from roiserve_common.geometry import Box

_CONCURRENCY, _DRAWING_CONCURRENCY = 16, 6  # a caller that draws holds a whole image
_CROP_POINTS_PER_PIXEL = 72 / 300  # the resolution that OCR engines ask for


def detect_stills(job: Job, sources: Sources) -> None:
    def detect(still: Page) -> Result:
        result, pixels = (_detect_page if still.number else _detect_image)(job, sources, still)
        job.save_images(Entry(still.file, result, still.number), pixels)
        return result

    run = RunProgress(
        sources.stills, progress=not sys.stdout.isatty()
    )  # or the rows show the progress
    concurrency = _DRAWING_CONCURRENCY if job.saves_images else _CONCURRENCY
    with closing(outcomes_in_order(run, detect, concurrency)) as outcomes:
        for still, outcome in outcomes:
            job.record(Entry(still.file, outcome, still.number))


def _detect_image(job: Job, sources: Sources, still: Page) -> tuple[Result, Pixels]:
    image: Stored = still.file
    if still.file == STDIN:
        image = sources.stdin
    elif (
        as_stored(still.file) is None
    ):  # a pipe can be read only once, and outputs may need it again
        try:
            image = still.file.read_bytes()
        except OSError as error:
            raise invalid(f"cannot read the image: {error}") from None
    return job.client.detect(image, **job.settings), _image_pixels(job, image)


def _detect_page(job: Job, sources: Sources, page: Page) -> tuple[Result, Pixels]:
    document = sources.documents[page.file]
    settings: dict[str, Any] = job.settings | {"page": None}
    if isinstance(document, Pdf):
        rendered = document.render_for(page.number, job.model, settings["tile"])
        result = rendered.annotate(job.client.detect(rendered.image, **settings))
        return result, _PdfPixels(document, rendered)
    image = document.page(page.number)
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
