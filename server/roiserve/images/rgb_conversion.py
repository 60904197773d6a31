"""Turns decoded samples, of any depth and any bands, into the 8-bit RGB that a model takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from roiserve.core.errors import ImageError
from roiserve.core.images import DecodeOptions
from roiserve_common.bands import (
    automatic_range,
    check_sample_type,
    is_transparency,
    pick_bands,
    strips,
    to_eight_bits,
)

RGB = ("red", "green", "blue")
COLOURS_BY_COUNT = {1: ("gray",), 2: ("gray", "alpha"), 3: RGB, 4: (*RGB, "alpha")}


class SampleLayout(NamedTuple):
    """What a file says of its samples."""

    colours: Sequence[str]
    """For each band: "red", "green", "blue", "alpha" or anything else."""
    bits: int
    kind: str = "u"
    """NumPy's letter for their type."""
    no_data: float | None = None
    is_inverted: bool = False
    is_premultiplied: bool = False
    is_georeferenced: bool = False


class RgbConverter:
    """Makes an image of samples. A layout that the options do not suit is refused at the start."""

    def __init__(self, layout: SampleLayout, options: DecodeOptions) -> None:
        self._layout, self._range = layout, options.range
        try:
            shown = [number - 1 for number in pick_bands(layout.colours, options.bands)]
            check_sample_type(layout.kind, layout.bits, options.range)
        except ValueError as error:
            raise ImageError(str(error)) from None
        alphas = [i for i, name in enumerate(layout.colours) if name == "alpha" and i not in shown]
        self._colour_band_count = len(shown)
        self.bands = [*shown, *alphas[:1]]
        """The bands that `convert` takes, from 0: those to show, and then any alpha."""

    def convert(self, samples: NDArray[Any]) -> Image.Image:
        """The RGB image of samples [height, width, `bands`]."""
        layout, shown, alpha = (
            self._layout,
            samples[..., : self._colour_band_count],
            samples[..., -1],
        )
        has_alpha = len(self.bands) > self._colour_band_count and is_transparency(
            alpha, layout.bits, layout.is_georeferenced
        )
        value_range = self._range or automatic_range(shown, layout.bits, layout.no_data)
        image = Image.new("RGB", samples.shape[1::-1], "white")
        for rows in strips(samples):
            levels = to_eight_bits(shown[rows], value_range, layout.no_data)
            levels = ~levels if layout.is_inverted else levels
            strip, mask = (
                Image.fromarray(levels if self._colour_band_count > 1 else levels[..., 0]),
                None,
            )
            if has_alpha:
                mask = Image.fromarray(to_eight_bits(alpha[rows], (0, (1 << layout.bits) - 1)))
            if mask and layout.is_premultiplied:
                strip = Image.merge("RGBa", (*strip.convert("RGB").split(), mask)).convert("RGBA")
            image.paste(strip, (0, rows.start), mask)
        return image


def to_rgb(image: Image.Image, options: DecodeOptions) -> Image.Image:
    """An 8-bit image of any mode as RGB, laid on white, since alpha may hide any colours."""
    has_alpha = image.has_transparency_data
    if options.bands or options.range:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        samples = np.atleast_3d(np.asarray(image.convert(f"{mode}A" if has_alpha else mode)))
        converter = RgbConverter(SampleLayout(COLOURS_BY_COUNT[samples.shape[2]], bits=8), options)
        return converter.convert(samples[..., converter.bands])
    if not has_alpha:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background
