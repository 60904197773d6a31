"""Reads one page of a TIFF with tifffile, and says what its samples mean."""

import io
import re
from contextlib import suppress
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from roiserve.core.errors import ImageError
from roiserve.core.images import DecodeOptions, Size
from roiserve.images.limits import check_size, page_index
from roiserve.images.orientation import EXIF_ORIENTATIONS, Orientation, read_orientation
from roiserve.images.rgb_conversion import RGB, RgbConverter, SampleLayout, to_rgb
from roiserve.images.tiff_segments import Segments
from roiserve_common.bands import to_eight_bits
from roiserve_common.tiff_pages import ends_early, tiff_pages

_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_GREYS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_PILLOW_MODES: dict[int, str] = {
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}
_GEOREFERENCE_TAGS = ("GeoKeyDirectoryTag", "ModelTiepointTag", "ModelTransformationTag")
_GDAL_COLOUR = re.compile(r'sample="(\d{1,5})" role="colorinterp">(\w{1,20})<')
_MAX_METADATA = 1 << 20


class TiffReader:
    """A page whose tags have been read, and are within the limits."""

    is_baseline_jpeg = False

    def __init__(self, data: bytes, options: DecodeOptions) -> None:
        self._page = page = _open_page(data, options.page)
        self._options = options
        self.size = check_size(Size(int(page.imagelength), int(page.imagewidth)))
        self.orientation = _orientation(page)
        self._segments = Segments(page, data)
        self.pixels_to_decode = max(self.size.area, self._segments.cost_in_pixels)
        self._is_rgb = page.photometric == PHOTOMETRIC.RGB or self._segments.converts_to_rgb
        if not (self._is_rgb or page.photometric in (*_GREYS, *_PILLOW_MODES)):
            raise ImageError(
                f"the TIFF's colour space ({int(page.photometric)}) is not supported; "
                f"save it as grey or RGB"
            )

    def load(self) -> Image.Image:
        if self._is_rgb or self._page.photometric in _GREYS:
            converter = RgbConverter(self._layout(), self._options)
            return converter.convert(self._segments.read(converter.bands))
        return to_rgb(self._load_other_colour_space(), self._options)

    def _layout(self) -> SampleLayout:
        page, kind = self._page, self._segments.dtype.kind
        return SampleLayout(
            self._colours(),
            page.bitspersample,
            kind,
            self._segments.no_data,
            is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
            is_georeferenced=any(tag in page.tags for tag in _GEOREFERENCE_TAGS),
        )

    def _colours(self) -> list[str]:
        """Each band's name. GDAL keeps an order such as blue, green, red in its own metadata."""
        page = self._page
        names = dict(enumerate(RGB if self._is_rgb else ()))
        extras = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
        names |= {band: "alpha" for band, kind in extras if kind in _ALPHAS}
        metadata = str(page.tags.valueof("GDAL_METADATA", ""))[:_MAX_METADATA]
        names |= {int(band): name.lower() for band, name in _GDAL_COLOUR.findall(metadata)}
        return [names.get(band, "") for band in range(page.samplesperpixel)]

    def _load_other_colour_space(self) -> Image.Image:
        """An image whose colours Pillow converts, such as a palette's or CMYK."""
        page, mode = self._page, _PILLOW_MODES[self._page.photometric]
        count, colours = Image.getmodebands(mode), self._colours()
        if self._segments.dtype.kind != "u" or page.bitspersample > 16 or len(colours) < count:
            raise ImageError(f"this kind of {mode} TIFF is not supported; save it as grey or RGB")
        alphas = [colours.index("alpha")] if "alpha" in colours else []
        samples = self._segments.read([*range(count), *alphas])
        whole_range = 0, (1 << page.bitspersample) - 1
        if mode == "P":
            image = Image.fromarray(_palette(page)[samples[..., 0]])
        else:
            levels = to_eight_bits(samples[..., :count], whole_range)
            image = Image.frombytes(mode, self.size[::-1], levels.tobytes()).convert("RGB")
        if alphas:
            image.putalpha(Image.fromarray(to_eight_bits(samples[..., -1], whole_range)))
        return image


def _open_page(data: bytes, number: int | None) -> tifffile.TiffPage:
    try:
        pages = tiff_pages(io.BytesIO(data))
    except ValueError as error:
        raise ImageError(str(error)) from None
    if number is None and len(pages) > 1 and ends_early(io.BytesIO(data)):
        raise ImageError(
            f"the TIFF is cut off after page {len(pages) - 1}; set `page` to read up to there"
        )
    index = pages[page_index(number, len(pages))]
    # With these microscopes' marks, tifffile would load every directory at once.
    file = tifffile.TiffFile(io.BytesIO(data), is_lsm=False, is_ndpi=False, is_scanimage=False)
    with suppress(IndexError):
        return file.pages[index].aspage()
    raise ValueError("its TIFF directory is missing")


def _orientation(page: tifffile.TiffPage) -> Orientation:
    if orientation := page.tags.valueof("Orientation"):
        return EXIF_ORIENTATIONS.get(orientation)
    xmp = page.tags.valueof("XMP", b"")
    return read_orientation(b"", xmp.encode() if isinstance(xmp, str) else bytes(xmp))


def _palette(page: tifffile.TiffPage) -> NDArray[Any]:
    """[colours, 3] as uint8. The standard has 16 bits for each, but some writers use 8."""
    colours = np.asarray(page.colormap).T
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
