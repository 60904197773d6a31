"""Reads a raster's windows as 8-bit RGB, all by one rule, as the server would render the whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import rasterio
from PIL import Image
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

from roiserve_common.bands import (
    Range,
    Samples,
    check_sample_type,
    is_transparency,
    pick_bands,
    scene_range,
    to_eight_bits,
)
from roiserve_common.errors import invalid

_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 64 << 20, 640 << 20
_SURVEY_SIDE = 1024
_MAX_ALPHA_SAMPLES = 1 << 22


class Window(NamedTuple):
    """A rectangle of whole pixels. It ends just before x2 and y2."""

    x1: int
    y1: int
    x2: int
    y2: int

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return self.x2 - self.x1, self.y2 - self.y1


Track = Callable[[Sequence[Window], str], Iterable[Window]]
"""Passes windows through, and shows the progress under a description."""


class Raster:
    """An open raster, with the bands and the range that it is shown by."""

    def __init__(
        self, dataset: DatasetReader, bands: Sequence[int], range: Range | None, track: Track
    ) -> None:
        """Reads the whole raster once, if its range or its transparency must be found out."""
        self._dataset = dataset
        self.whole = Window(0, 0, dataset.width, dataset.height)
        colours = [colour.name for colour in dataset.colorinterp]
        try:
            self._shown = pick_bands(colours, bands)
            self._bits = self._bit_depth(range)
        except ValueError as error:
            raise invalid(str(error)) from None
        self._no_data = dataset.nodatavals[self._shown[0] - 1]
        self._palette = _palette(dataset) if colours[0] == "palette" else None
        self._is_inverted = "MINISWHITE" in dataset.tags(ns="IMAGE_STRUCTURE")
        alphas = (n for n, name in enumerate(colours, 1) if name == "alpha")
        self._alpha = next((number for number in alphas if number not in self._shown), None)

        if self._alpha and not self._is_transparency(self._alpha, track):
            self._alpha = None
        all_samples = self._survey(self._shown, "Finding the range", track)
        self._range = range or scene_range(all_samples, self._bits, self._no_data)

    @contextmanager
    def cache_for(self, window_height: int) -> Iterator[None]:
        """Sizes GDAL's cache, which by default grows to a twentieth of the machine's memory.

        A file in strips needs those under a row of windows kept, or each window would decode the
        raster's whole width again.
        """
        dataset = self._dataset
        block_height, block_width = dataset.block_shapes[0]
        pixel_bytes = sum(np.dtype(name).itemsize for name in dataset.dtypes)
        needed = min(window_height + 2 * block_height, dataset.height) * block_width * pixel_bytes
        if needed > _MAX_CACHE_BYTES:
            raise invalid(
                f"its blocks of {block_width:,} by {block_height:,} pixels are too large to read "
                f"in windows. Convert it with `gdal_translate -of COG`."
            )
        with rasterio.Env(GDAL_CACHEMAX=_MIN_CACHE_BYTES + needed):
            yield

    def read(self, window: Window) -> tuple[Image.Image, bool]:
        """A window's image, and whether it is empty: one flat colour, that stands for no data.

        Zero and no data may each be a colour too, as in a mask, or in ink on a clear ground.
        """
        shown = self._samples(window, self._shown)
        alpha = self._samples(window, [self._alpha])[..., 0] if self._alpha else None
        image = self._render(shown, alpha)
        has_data = self._has_data(shown) and (alpha is None or alpha.any())
        return image, not has_data and image.getcolors(maxcolors=1) is not None

    def _has_data(self, samples: Samples) -> bool:
        is_data = samples != 0
        if self._no_data:
            is_data &= samples != self._no_data
        if samples.dtype.kind == "f":
            is_data &= ~np.isnan(samples)
        return bool(is_data.any())

    def _render(self, shown: Samples, alpha: Samples | None) -> Image.Image:
        if self._palette is None:
            levels = to_eight_bits(shown, self._range, self._no_data)
            levels = ~levels if self._is_inverted else levels
        else:
            levels = self._palette[shown[..., 0]]
        bands = [Image.fromarray(levels[..., band]) for band in range(levels.shape[2])]
        image = Image.merge("RGB", bands * (3 // len(bands)))
        if alpha is None:
            return image
        opacity = Image.fromarray(to_eight_bits(alpha, (0, (1 << self._bits) - 1)))
        return Image.composite(image, Image.new("RGB", image.size, "white"), opacity)

    def _samples(self, window: Window, bands: Sequence[int]) -> Samples:
        spans = (window.y1, window.y2), (window.x1, window.x2)
        try:
            by_band: Samples = self._dataset.read(list(bands), window=spans)
        except RasterioError as error:
            cause = error.__cause__ or error
            raise invalid(f"it is damaged near ({window.x1}, {window.y1}): {cause}") from None
        return np.moveaxis(by_band, 0, -1)

    def _bit_depth(self, range: Range | None) -> int:
        name = self._dataset.dtypes[self._shown[0] - 1]
        dtype = np.dtype("complex64" if name.startswith("complex") else name)
        structure = self._dataset.tags(self._shown[0], ns="IMAGE_STRUCTURE")
        bits = int(structure.get("NBITS", 8 * dtype.itemsize))
        check_sample_type(dtype.kind, bits, range)
        return bits

    def _is_transparency(self, band: int, track: Track) -> bool:
        step = math.ceil(math.sqrt(math.prod(self.whole.size) / _MAX_ALPHA_SAMPLES))
        parts = self._survey([band], "Checking transparency", track)
        sample = np.concatenate([part[::step, ::step].flatten() for part in parts])
        is_georeferenced = not self._dataset.transform.is_identity
        return is_transparency(sample[:, None], self._bits, is_georeferenced)

    def _survey(self, bands: Sequence[int], purpose: str, track: Track) -> Iterator[Samples]:
        """All of some bands' samples, once each."""
        width, height = self.whole.size
        windows = [
            Window(x, y, min(x + _SURVEY_SIDE, width), min(y + _SURVEY_SIDE, height))
            for y in range(0, height, _SURVEY_SIDE)
            for x in range(0, width, _SURVEY_SIDE)
        ]
        with self.cache_for(_SURVEY_SIDE):
            for window in track(windows, purpose):
                yield self._samples(window, bands)


def _palette(dataset: DatasetReader) -> Samples:
    """uint8 [65536, 3]: each value's colour."""
    palette = np.zeros((1 << 16, 3), np.uint8)
    for value, colour in dataset.colormap(1).items():
        palette[value] = colour[:3]
    return palette
