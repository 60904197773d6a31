"""Checks a request's options against its model, and picks the objects that it asked for."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from ctypes import c_float
from dataclasses import replace
from operator import neg

import numpy as np
from numpy.typing import NDArray

from roiserve.core.errors import RequestError, quoted
from roiserve.core.images import DecodeOptions, RowLimit
from roiserve.core.instances import Instances
from roiserve.core.requests import Options
from roiserve.images.tiles import MAX_TILE, MIN_TILE
from roiserve.spec import ModelSpec
from roiserve_common.bands import parse_bands, parse_range
from roiserve_common.thresholds import DEFAULT_MIN_SCORE

MAX_TILED_BOXES = 10_000


class ResultFilter:
    """A request's options, with the model's defaults filled in."""

    class_mask: NDArray[np.bool_] | None
    """[classes]: which to look for. None means all."""
    class_min_scores: NDArray[np.float64] | None
    """[classes]: each one's threshold. None means that one holds for all."""

    def __init__(self, options: Options, spec: ModelSpec) -> None:
        """Raises `RequestError` if the model cannot give what is asked."""
        self._min_score = _resolve_min_score(options.min_score, spec.thresholds.min_score)
        self.class_min_scores = _class_min_scores(options.class_min_scores, self._min_score, spec)
        if self.class_min_scores is not None:
            self._min_score = float(self.class_min_scores.min())
        self._model_cap = spec.thresholds.max_boxes
        self.tile = _resolve_tile(options.tile, spec.tile)
        box_limit = max(spec.thresholds.max_boxes, MAX_TILED_BOXES if self.tile else 0)
        self._max_boxes = _resolve_max_boxes(options.max_boxes, box_limit)
        self.class_mask = _class_mask(options.labels, spec.labels)
        self._boxes_only = options.boxes_only
        self.decode_options = _decode_options(options, spec)

    @property
    def row_limit(self) -> RowLimit:
        """The objects whose masks and keypoints will be sent."""
        # With thresholds by class, a row's rank does not tell whether it will be sent.
        rows = self._max_boxes if self.class_min_scores is None else self._model_cap
        return RowLimit(self._min_score, 0 if self._boxes_only else rows)

    @property
    def tile_row_limit(self) -> RowLimit:
        """The same for a tile, where a weak box may turn out to be a part of a strong object."""
        return RowLimit(max_rows=0) if self._boxes_only else RowLimit()

    def apply(self, instances: Instances) -> Instances:
        if self._boxes_only:
            instances = replace(instances, extras={})
        if self.class_mask is not None:  # an older exported graph takes no class filter
            instances = instances[self.class_mask[instances.class_ids]]
        if self.class_min_scores is not None:
            instances = instances[instances.scores >= self.class_min_scores[instances.class_ids]]
        # The best come first, so a slice will do, and that copies nothing.
        passing = bisect_right(instances.scores.tolist(), -self._min_score, key=neg)
        count = min(passing, self._max_boxes)
        return instances if count == len(instances) else instances[:count]

    def classes_to_rerun(
        self, found: Instances, searched: NDArray[np.bool_] | None
    ) -> NDArray[np.bool_] | None:
        """The classes to look for again, if the model's cap may have cut off some of their objects.

        That happens if it was filled with objects that are below their own class's threshold.
        `found` is the model's result for the classes in `searched`, where None means all.
        """
        if self.class_min_scores is None or len(found) < self._model_cap:
            return None
        if len(self.apply(found)) >= min(self._max_boxes, self._model_cap):
            return None
        searched = np.ones(len(self.class_min_scores), np.bool_) if searched is None else searched
        unfinished = searched & (self.class_min_scores < found.scores[-1])
        return unfinished if 0 < unfinished.sum() < searched.sum() else None


def _resolve_min_score(requested: float | None, lowest: float) -> float:
    floor = min(lowest, c_float(lowest).value)  # gRPC sends a float32, where 0.01 is a little less
    if requested is None:
        return max(DEFAULT_MIN_SCORE, floor)
    if not floor <= requested <= 1:
        raise RequestError(f"min_score must be from {lowest:g} to 1, not {requested:g}")
    return requested


def _resolve_max_boxes(requested: int | None, highest: int) -> int:
    if requested is None:
        return highest
    if not 1 <= requested <= highest:
        raise RequestError(f"max_boxes must be from 1 to {highest}, not {requested}")
    return requested


def _resolve_tile(requested: int | None, default: int) -> int:
    if requested is None:
        return default
    if requested and not MIN_TILE <= requested <= MAX_TILE:
        raise RequestError(f"tile must be 0, or from {MIN_TILE} to {MAX_TILE:,}, not {requested}")
    return requested


def _decode_options(options: Options, spec: ModelSpec) -> DecodeOptions:
    if options.page is not None and options.page < 1:
        raise RequestError(f"page must be 1 or more, not {options.page}")
    try:
        return DecodeOptions(
            options.page,
            parse_bands(options.bands) if options.bands else spec.bands,
            parse_range(options.range) if options.range else spec.range,
        )
    except ValueError as error:
        raise RequestError(str(error)) from None


def _class_min_scores(
    requested: Mapping[str, float], default: float, spec: ModelSpec
) -> NDArray[np.float64] | None:
    if not requested:
        return None
    _require_known(requested, spec.labels)
    by_label = {
        name: _resolve_min_score(requested[name], spec.thresholds.min_score) for name in requested
    }
    return np.array([by_label.get(name, default) for name in spec.labels])


def _class_mask(requested: frozenset[str], known: tuple[str, ...]) -> NDArray[np.bool_] | None:
    if not requested:
        return None
    _require_known(requested, known)
    return np.array([name in requested for name in known])


def _require_known(requested: Iterable[str], known: tuple[str, ...]) -> None:
    if unknown := set(requested).difference(known):
        listed = ", ".join(known)
        raise RequestError(f"the model has no label {quoted(min(unknown))}, only {listed:.600}")
