"""A small copy of a raster, made from its overlapping windows as they are read."""

import numpy as np
from PIL import Image

from roiserve_client._rasters.raster import Window

_MIN_EXACT_SIDE = 16  # overview pixels: the overlap of smaller windows may not span a whole one


class Overview:
    def __init__(self, whole: Window, max_side: int) -> None:
        self.image = Image.new("RGB", fit_size(whole.size, max_side))
        self._full, self._small = np.array(whole.size), np.array(self.image.size)

    def add(self, window: Window, image: Image.Image) -> None:
        """Fills the overview's pixels that lie wholly in the window, so that nothing is shifted."""
        corners = np.reshape(window, (2, 2))
        start, end = corners * self._small / self._full
        end = np.where(end - start < _MIN_EXACT_SIDE, np.ceil(end), np.floor(end))
        target = np.array([np.ceil(start), end], np.int64)
        source = (target * self._full / self._small - corners[0]).clip(0, window.size)
        if min(size := (target[1] - target[0]).tolist()) > 0:
            part = image.resize(size, Image.Resampling.BOX, tuple(source.ravel().tolist()))
            self.image.paste(part, tuple(target[0].tolist()))


def fit_size(size: tuple[int, int], max_side: int) -> tuple[int, int]:
    """A size that is shrunk, if need be, so that neither side is over `max_side`."""
    scale = min(1, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
