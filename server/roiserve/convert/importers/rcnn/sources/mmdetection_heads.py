"""Rewrites the weights of MMDetection's less usual heads in the form that the usual ones have."""

import re

import torch
from torch import Tensor

from roiserve.convert.importers.rcnn.description import Weights
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.convert.importers.rcnn.sources.base import BOX_HEADS, MASK_HEADS

_NORM_EPSILON, _STANDARDISATION_EPSILON = 1e-6, 1e-5
# The weights that each head's `conv_cfg` applies to.
_CONVOLUTIONS = {
    "roi_head": rf"{BOX_HEADS}\.\d\.convolutions\.\d+\.weight",
    "mask_head": rf"{MASK_HEADS}\.\d\.convolutions\.\d+\.weight",
    "head": r"head\.(class|box)_tower\.\d+\.weight",
}
_LAST_OFFSET_LAYER = re.compile(r"\.pool\.offsets\.\d\.4\.")


def fold_head_settings(weights: Weights, settings: ImportSettings) -> Weights:
    """Folds in weight standardisation, temperatures and the pooling's gamma.

    Each classifier then ends with the background.
    """
    for section, layers in _CONVOLUTIONS.items():
        if settings.peek(f"{section}.standardised"):
            names = [name for name in weights.tensors if re.fullmatch(layers, name)]
            weights = weights.replaced({name: _standardised(weights, name) for name in names})

    for section, heads, rank in (("roi_head", BOX_HEADS, 2), ("mask_head", MASK_HEADS, 4)):
        if temperature := settings.peek(f"{section}.temperature"):
            for layer in _classifiers(weights, heads):
                weights.shape(f"{layer}.weight", rank)
                weights = _with_unit_rows(weights, f"{layer}.weight", temperature)

    scoring = settings.peek("roi_head.scoring")
    if scoring in ("seesaw", "sigmoid"):
        weights = weights.without(lambda name: name.endswith("loss_cls.cum_samples"))
        for layer in _classifiers(weights, BOX_HEADS):
            for name, rank in ((f"{layer}.weight", 2), (f"{layer}.bias", 1)):
                weights.shape(name, rank)
                weights = weights.replaced({name: _with_background_row(weights[name], scoring)})

    if offset_layers := list(filter(_LAST_OFFSET_LAYER.search, weights.tensors)):
        gamma = settings.use("deformable_pooling_gamma", 0.1)
        weights = weights.replaced({name: gamma * weights[name].float() for name in offset_layers})
    return weights


def _standardised(weights: Weights, name: str) -> Tensor:
    """Each filter with a mean of 0 and a deviation of 1 (Qiao et al., 2019)."""
    weights.shape(name, rank=4)
    filters = weights[name].float()
    deviations, means = torch.std_mean(filters, dim=(1, 2, 3), keepdim=True)
    return (filters - means) / (deviations + _STANDARDISATION_EPSILON)


def _classifiers(weights: Weights, heads: str) -> list[str]:
    return [f"{heads}.{index}.logits" for index in range(weights.count(heads))]


def _with_unit_rows(weights: Weights, name: str, temperature: float) -> Weights:
    rows = weights[name].float()
    lengths = rows.norm(dim=1, keepdim=True)
    return weights.replaced({name: temperature * rows / (lengths + _NORM_EPSILON)})


def _with_background_row(rows: Tensor, scoring: str) -> Tensor:
    rows = rows.float()
    if scoring == "sigmoid":  # which has no such row, and never reads it
        return torch.cat([rows, torch.zeros_like(rows[:1])])
    # Seesaw ends with a softmax of two rows, object and background, which their difference decides.
    classes, is_object, is_background = rows[:-2], rows[-2:-1], rows[-1:]
    return torch.cat([classes, is_background - is_object])
