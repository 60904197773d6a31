"""Reads a voc-release5 `.mat`, in which a mixture of stars is written as a small grammar."""

from pathlib import Path
from typing import Any

import numpy as np

from roiserve.convert.importers.dpm.matlab import load_variable
from roiserve.convert.importers.dpm.star_model import Array, Mixture, Part, Star
from roiserve.core.errors import ModelError

# Where each feature goes in a mirror: directions, orientations, textures and the last.
_FLIP_PERMUTATION = [
    *((9 - index) % 18 for index in range(18)),
    *(18 + -index % 9 for index in range(9)),
    *(29, 30, 27, 28, 31),
]
_RIGID = 100  # at this cost a step, a root never moves
_EVAL_SCORE_THRESHOLD = -1.1
_MAX_FILTERS, _MAX_BLOCK_VALUES = 512, 64 * 64 * 32


def read(path: Path) -> Mixture:
    model = load_variable(path, "model")
    if not all(hasattr(model, name) for name in ("rules", "blocks", "features", "type")):
        raise ModelError("it has no `model` of voc-release5's. Earlier releases are not supported")
    if model.type != "M":
        raise ModelError("it is a grammar model, and only mixtures of stars are supported")
    rules = np.atleast_1d(model.rules[model.start - 1])
    if sum(np.size(rule.rhs) for rule in rules) > _MAX_FILTERS:
        raise ModelError(f"it has more than {_MAX_FILTERS} filters")
    bbox_regressors = (
        np.atleast_1d(model.bboxpred) if hasattr(model, "bboxpred") else [None] * len(rules)
    )
    settings = {
        "origin": "voc-release5",
        "cell_size": model.sbin,
        "levels_an_octave": model.interval,
        "extra_octave": bool(model.features.extra_octave),
    }
    stars = [_star(model, rule, fit) for rule, fit in zip(rules, bbox_regressors, strict=True)]
    return Mixture(
        stars, getattr(model, "class"), min(model.thresh, _EVAL_SCORE_THRESHOLD), settings
    )


def _star(model: Any, rule: Any, fit: Any) -> Star:
    """The rule lists its root and then its parts, each as a rule that lets one filter move."""
    deformation_rules = [model.rules[symbol - 1] for symbol in np.atleast_1d(rule.rhs)]
    anchors = np.array(list(rule.anchor), np.float64).reshape(-1, 3)
    numbers = [model.symbols[deformation.rhs - 1].filter for deformation in deformation_rules]
    root, *parts = (
        Part(_filter(model, model.filters[number - 1]), anchor[:2], _costs(model, deformation))
        for number, anchor, deformation in zip(numbers, anchors, deformation_rules, strict=True)
    )
    is_star = (
        not anchors[0].any()
        and (anchors[1:, 2] == 1).all()
        and root.costs[::2].min() >= _RIGID
        and tuple(rule.detwindow) == root.filter.shape[:2]
        and not rule.shiftwindow.any()
        and numbers == sorted(numbers)  # the order of the regression's inputs
    )
    if not is_star:
        raise ModelError("a component is not one fixed root with parts at twice its resolution")
    biases = sum(_biases(model, source) for source in (rule, deformation_rules[0]))[[1, 2, 2]]  # type: ignore[index]
    biases = biases + sum(_biases(model, source) for source in deformation_rules[1:])
    regression = None if fit is None else np.stack([fit.x1, fit.y1, fit.x2, fit.y2])
    return Star(root.filter, parts, biases, regression)


def _block(model: Any, reference: Any) -> Array:
    values = model.blocks[reference.blocklabel - 1].w
    if np.size(values) > _MAX_BLOCK_VALUES:
        raise ModelError(f"one of its blocks has more than {_MAX_BLOCK_VALUES:,} weights")
    return np.array(values, np.float64)


def _biases(model: Any, rule: Any) -> Array:
    """In the pyramid's first octave, the second, and the rest."""
    biases: Array = _block(model, rule.offset) * model.features.bias + _block(model, rule.loc)
    return biases


def _filter(model: Any, reference: Any) -> Array:
    weights = _block(model, reference).reshape((*reference.size.tolist(), -1), order="F")
    return weights[:, ::-1, _FLIP_PERMUTATION] if reference.flip else weights


def _costs(model: Any, rule: Any) -> Array:
    reference = getattr(rule, "def")
    return _block(model, reference) * (1, -1 if reference.flip else 1, 1, 1)
