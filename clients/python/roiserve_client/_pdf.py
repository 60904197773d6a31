"""Renders a PDF's pages, through pypdfium2."""

from __future__ import annotations

import io
import logging
import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from PIL import Image

from roiserve_client._pages import Stored, open_stored, read_head
from roiserve_client.results import Model, Result
from roiserve_common.errors import MissingExtra, invalid
from roiserve_common.pages import page_index
from roiserve_common.terminal import printable

_SIGNATURE, _END_MARK, _END_BYTES = b"%PDF-", b"%%EOF", 1024
_POINTS_PER_INCH = 72
_MIN_LONG_SIDE = 1024  # so that drawings and data sets are legible, however little a model sees
_TILED_DPI = 200
_MAX_PIXELS, _MAX_SIDE = 20_000_000, 30_000  # A3 at 300 dpi fits, and so does one request
_PDFIUM = threading.Lock()  # it allows one thread at a time, even for different documents
_log = logging.getLogger("roiserve_client")


class RenderedPage(NamedTuple):
    image: Image.Image
    number: int
    points_per_pixel: float

    def annotate(self, result: Result) -> Result:
        """The image's result, with what ties it to the PDF."""
        return replace(result, page=self.number, points_per_pixel=self.points_per_pixel)


def is_pdf(file: Stored) -> bool:
    """Other bytes may come before the signature, but an image's metadata may hold it too."""
    is_named = isinstance(file, Path) and file.suffix.lower() == ".pdf"
    start = read_head(file)
    return _SIGNATURE in start if is_named else start.lstrip().startswith(_SIGNATURE)


class Pdf:
    """A PDF, whose pages are rendered as a viewer shows them: turned, cropped and filled in.

    Threads may share it. It keeps no file open, and its faults raise `Error`.
    """

    def __init__(self, file: Stored) -> None:
        self._file = file
        with self._open() as document:
            self.page_count = len(document)
            is_sound = _pdfium().raw.FPDF_DocumentHasValidCrossReferenceTable(document)
            # PDFium would render the pages that are lost as blank ones.
            if not (is_sound or _has_end_mark(file)):
                raise invalid("the PDF is cut short; get the whole file")
        if not is_sound:
            name = printable(file) if isinstance(file, Path) else "the PDF"
            _log.warning("warning: %s has a damaged index, so its pages may lack parts", name)

    def render_for(self, number: int | None, model: Model, tile: int | None) -> RenderedPage:
        """A page with at least as many pixels, each way, as the model sees."""
        with self._page(number) as page:
            short, long = sorted(page.get_size())
            seen_short, seen_long = sorted((model.input_width, model.input_height))
            scale = max(seen_short / short, max(seen_long, _MIN_LONG_SIDE) / long)
            if model.tile if tile is None else tile:
                scale = max(scale, _TILED_DPI / _POINTS_PER_INCH)
            return _render(page, number, 1 / scale)

    def render(self, number: int | None, points_per_pixel: float) -> RenderedPage:
        with self._page(number) as page:
            return _render(page, number, points_per_pixel)

    @contextmanager
    def _page(self, number: int | None) -> Iterator[Any]:
        index = page_index(number, self.page_count)
        with self._open() as document, closing(document[index]) as page:
            if not all(0 < side < math.inf for side in page.get_size()):
                raise invalid("the page has no area")
            yield page

    @contextmanager
    def _open(self) -> Iterator[Any]:
        pdfium = _pdfium()
        try:
            with _PDFIUM, closing(pdfium.PdfDocument(self._file)) as document:
                document.init_forms()
                yield document
        except OSError as error:
            raise invalid(f"cannot read the PDF: {error}") from None
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise invalid(
                    "the PDF is encrypted; save a copy with no password, as `qpdf --decrypt` does"
                ) from None
            raise invalid(f"the PDF is damaged: {error}") from None


def _pdfium() -> ModuleType:
    try:
        import pypdfium2
    except ImportError:
        raise MissingExtra("a PDF needs the extra [pdf], so run: pip install pypdfium2") from None
    module: ModuleType = pypdfium2
    return module


def _has_end_mark(file: Stored) -> bool:
    with open_stored(file) as opened:
        opened.seek(max(0, opened.seek(0, io.SEEK_END) - _END_BYTES))
        return _END_MARK in opened.read()


def _render(page: Any, number: int | None, points_per_pixel: float) -> RenderedPage:
    """A page that would have too many pixels gets a lower resolution."""
    width, height = page.get_size()
    finest = max(math.sqrt(width * height / _MAX_PIXELS), max(width, height) / _MAX_SIDE)
    points_per_pixel = max(points_per_pixel, finest)
    # The sides are rounded up, which must not add a pixel for a float's last digit.
    with closing(page.render((1 - 1e-9) / points_per_pixel)) as bitmap:
        return RenderedPage(bitmap.to_pil().convert("RGB"), number or 1, points_per_pixel)
