"""Puts windows' masks together in a raster's frame, as run lengths, with no array of pixels."""

from collections.abc import Iterable

import numpy as np

from roiserve_client._rasters.raster import Window
from roiserve_common.boxes import Array, ragged_range
from roiserve_common.masks import Mask, encode_mask, run_lengths


def union(parts: Iterable[tuple[Mask, Window]], size: tuple[int, int]) -> Mask:
    """One mask for an image of a height and a width. Each part is stretched over its window."""
    height, width = size
    spans = [_spans_in_raster(mask, window, height) for mask, window in parts]
    starts, ends = np.sort(np.concatenate(spans, axis=1))
    is_gap = starts[1:] > ends[:-1]
    starts, ends = (
        np.append(starts[:1], starts[1:][is_gap]),
        np.append(ends[:-1][is_gap], ends[-1:]),
    )
    changes = np.stack([starts, ends], axis=1).ravel()
    runs = np.diff(changes[changes < height * width], prepend=0, append=height * width)
    return encode_mask(size, runs.tolist())


def _spans_in_raster(mask: Mask, window: Window, height: int) -> Array:
    """[2, spans]: where the object starts and ends, counting down each of the image's columns."""
    columns, tops, bottoms = _column_spans(mask)
    down, across = np.divide(window.size[::-1], mask.size)

    def nearest(edges: Array, scale: float) -> Array:
        return np.ceil(edges * scale - 0.5).astype(np.int64)

    span, column = ragged_range(nearest(columns, across), nearest(columns + 1, across))
    rows = nearest(np.stack([tops[span], bottoms[span]]), down)
    spans = (window.x1 + column) * height + window.y1 + rows
    return np.asarray(spans[:, rows[0] < rows[1]])


def _column_spans(mask: Mask) -> tuple[Array, Array, Array]:
    """The column, the top and the bottom of each unbroken stretch of object."""
    height, changes = mask.size[0], np.cumsum(run_lengths(mask), dtype=np.int64)
    starts, ends = changes[:-1:2], changes[1::2]
    run, columns = ragged_range(starts // height, -(-ends // height))
    tops, bottoms = (np.clip(edges[run] - columns * height, 0, height) for edges in (starts, ends))
    return columns, tops, bottoms
