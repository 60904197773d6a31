"""A deformable part model as either file format describes it, and ours made from that."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from roiserve.core.errors import ModelError
from roiserve.models.dpm.detector import DpmDetector
from roiserve.models.dpm.features import HOG_CHANNELS
from roiserve.spec import BASE_FORMAT_VERSION, DpmSpec

Array = NDArray[np.float64]


class Part(NamedTuple):
    filter: Array
    """[rows, columns, HOG_CHANNELS]"""
    anchor: Array
    """x and y"""
    costs: Array
    """Of dx², dx, dy² and dy."""


class Star(NamedTuple):
    """A component of the mixture: a root filter, and the parts that move around it."""

    root: Array
    """[rows, columns, HOG_CHANNELS]"""
    parts: list[Part]
    biases: Array
    """In the roots' first octave, the second, and the rest."""
    regression: Array | None = None


class Mixture(NamedTuple):
    stars: list[Star]
    label: str
    score_threshold: float
    settings: dict[str, Any]
    """Fields of `model.json`."""


def assemble(mixture: Mixture, labels: Sequence[str] | None) -> tuple[DpmSpec, DpmDetector]:
    """The spec and the detector of a mixture. Without `labels`, its own label counts."""
    stars = mixture.stars
    parts = [part for star in stars for part in star.parts]
    if len({part.filter.shape for part in parts}) != 1:
        raise ModelError("it must have parts, all of one size")
    if any(
        filter.shape[2:] != (HOG_CHANNELS,)
        for filter in (parts[0].filter, *(s.root for s in stars))
    ):
        raise ModelError(f"its filters must have {HOG_CHANNELS} features a cell")
    min_score = 1 / (1 + math.exp(-mixture.score_threshold))
    components = [
        {"window": star.root.shape[:2], "anchors": [p.anchor[::-1].tolist() for p in star.parts]}
        for star in stars
    ]
    spec = DpmSpec.model_validate(
        {
            "format_version": BASE_FORMAT_VERSION,
            "family": "dpm",
            "labels": [mixture.label] if labels is None else labels,
            "thresholds": {
                "min_score": min(0.5, max(1, math.floor(1000 * min_score)) / 1000),
                "iou_threshold": 0.5,
                "max_boxes": 100,
            },
            "preprocessing": {"short_side": 1080, "long_side": 1920},
            "part_size": parts[0].filter.shape[:2],
            "components": components,
            "box_regression": stars[0].regression is not None,
            **mixture.settings,
        }
    )
    roots = np.zeros((len(stars), *spec.largest_window, HOG_CHANNELS))
    for padded, star in zip(roots, stars, strict=True):
        padded[: star.root.shape[0], : star.root.shape[1]] = star.root
    weights = {
        "filters.roots": roots.transpose(0, 3, 1, 2),
        "filters.parts": np.stack([part.filter for part in parts]).transpose(0, 3, 1, 2),
        "placement.costs": np.stack([part.costs for part in parts]),
        "placement.biases": np.stack([star.biases for star in stars]),
    }
    if spec.box_regression:
        weights["suppression.regression"] = np.array([star.regression for star in stars])
    detector = DpmDetector(spec)
    for name, values in weights.items():
        if values.shape != detector.get_parameter(name).shape or not np.isfinite(values).all():
            raise ModelError(f"its {name.partition('.')[2]} are damaged")
    detector.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    return spec, detector
