"""Measures whether a guess at batch normalisation's epsilon changes a model's answers."""

import copy

import torch
from torch import Tensor

from roiserve.convert.importers.rcnn.assembly.assemble import ImportedModel, assemble
from roiserve.convert.importers.rcnn.description import Description
from roiserve.convert.importers.rcnn.settings import Setting
from roiserve.models.layers.batch_norm import DEFAULT_EPSILON

_PROBE_SIDE = 128
_HARMLESS_CHANGE = 1e-4  # of the features; scores then stay well within 0.001


def warn_if_epsilon_matters(imported: ImportedModel, description: Description) -> None:
    """After an import that guessed an epsilon of 0, runs the backbone with the usual one too."""
    settings = description.settings
    if settings.used.get("epsilon") != Setting(0, "guessed"):
        return
    usual = copy.deepcopy(settings)
    usual.override("epsilon", DEFAULT_EPSILON)
    ours, theirs = _features(imported), _features(assemble(description._replace(settings=usual)))
    change = float((ours - theirs).norm() / ours.norm())
    if change > _HARMLESS_CHANGE:
        settings.warnings.append(
            f"the epsilon changes this model's answers, and its file cannot show which is right. "
            f"0 is right if your code builds the model with torchvision's COCO weights, as with "
            f'weights="DEFAULT" or pretrained=True. If not, pass --epsilon {DEFAULT_EPSILON:g}, '
            f"which moves its features by {change:.2%}."
        )


@torch.no_grad()
def _features(imported: ImportedModel) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randn(1, 3, _PROBE_SIDE, _PROBE_SIDE, generator=generator)
    return torch.cat(
        [level.flatten() for level in imported.detector.get_submodule("backbone")(pixels)]
    )
