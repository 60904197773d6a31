"""Finds the objects in a raster, a window at a time, so that memory does not grow with its size."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from PIL import Image

from roiserve_client._blocking_client import BlockingClient
from roiserve_client._concurrency import map_in_order, thread_pool
from roiserve_client._maps.merge import WindowResult, merge_windows
from roiserve_client._maps.overview import Overview, fit_size
from roiserve_client._rasters.raster import Raster, Track, Window
from roiserve_client.results import Model, Result
from roiserve_common.errors import invalid
from roiserve_common.thresholds import DEFAULT_MIN_SCORE, OTHER_CLASSES
from roiserve_common.tiles import MIN_TILE, tile_shape, tile_starts

_MAX_TILE = 4096
_MIN_SENT_SIDE = 2048  # a larger image is shrunk to this, or to the model's input if that is more
_CONCURRENCY = 8
_WEAKEST_PART = 0.1  # of the threshold: a weak box may be a part of a strong object
_AS_RENDERED = {"tile": 0, "page": None, "bands": (1, 2, 3), "range": (0, 255), "max_boxes": None}


class RasterDetector:
    """A model, and the keywords of `detect` that hold for each whole raster."""

    def __init__(self, client: BlockingClient, model: Model, settings: Mapping[str, Any]) -> None:
        self._client, self._model, self._max_boxes = client, model, settings["max_boxes"]
        self._input = model.input_height, model.input_width
        self._max_side = max(_MIN_SENT_SIDE, *self._input)
        self._is_tiled = settings["tile"] != 0
        self._tile = settings["tile"] or model.tile or max(self._input)
        if not MIN_TILE <= self._tile <= max(_MAX_TILE, *self._input):
            limits = f"0, or from {MIN_TILE} to {_MAX_TILE:,}"
            raise invalid(f"for a map, --tile must be {limits}, not {self._tile}")

        thresholds = {
            OTHER_CLASSES: max(DEFAULT_MIN_SCORE, model.min_score),
            **settings["min_score"],
        }
        default = thresholds[OTHER_CLASSES]
        self._min_scores = {name: thresholds.get(name, default) for name in model.labels}
        lowered = {
            name: self._window_threshold(threshold) for name, threshold in thresholds.items()
        }
        self._settings: dict[str, Any] = {**settings, **_AS_RENDERED, "min_score": lowered}

    def detect(self, raster: Raster, track: Track) -> Result:
        """Raises the `Error` of any window, since a map with a gap would look complete."""
        windows, overview = self._windows(raster.whole), Overview(raster.whole, self._max_side)
        is_tiled = self._is_tiled and len(windows) > 1
        has_data = False

        def tiles() -> Iterator[tuple[Window, Image.Image]]:
            nonlocal has_data
            for window in track(windows, "Detecting"):
                image, is_empty = raster.read(window)
                overview.add(window, image)
                has_data |= not is_empty
                if is_tiled and not is_empty:
                    yield window, image

        with raster.cache_for(windows[0].size[1]), thread_pool(_CONCURRENCY) as pool:
            answers = map_in_order(
                pool, lambda tile: self._detect_window(*tile), tiles(), _CONCURRENCY
            )
            results = {result.window: result for result in answers}
        if has_data:
            results[raster.whole] = self._detect_window(raster.whole, overview.image)
        crops = [raster.whole, *windows] if is_tiled else [raster.whole]
        in_order = [results.get(window) or WindowResult(window) for window in crops]
        objects = merge_windows(in_order, self._model.labels, self._min_scores)
        model, found = self._model, list(islice(objects, self._max_boxes))
        return Result(*raster.whole.size, found, model.name, 1, model.digest, model.version)

    def _window_threshold(self, threshold: float) -> float:
        """A threshold for the windows. One that is out of range stays, for the server to refuse."""
        lowest = self._model.min_score
        return max(lowest, _WEAKEST_PART * threshold) if lowest <= threshold <= 1 else threshold

    def _windows(self, whole: Window) -> list[Window]:
        height, width = tile_shape(self._tile, self._input, (whole.y2, whole.x2))
        return [
            Window(x, y, x + width, y + height)
            for y in tile_starts(whole.y2, height)
            for x in tile_starts(whole.x2, width)
        ]

    def _detect_window(self, window: Window, image: Image.Image) -> WindowResult:
        sent = image.resize(fit_size(image.size, self._max_side), Image.Resampling.BOX)
        result = self._client.detect(sent, **self._settings)
        if result.model_version != self._model.version:
            raise invalid("the model was replaced while the map was being read; run it again")
        return WindowResult(window, result.detections, sent.size)
