"""What a checkpoint leaves unsaid about its frozen batch normalisation."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from roiserve.convert.importers.labels import Labels
from roiserve.convert.importers.rcnn.assembling import Imported, assemble
from roiserve.convert.importers.rcnn.infer_spec import STEM
from roiserve.convert.importers.rcnn.layouts import Layout
from roiserve.convert.importers.rcnn.settings import Settings
from roiserve.models.backbones.resnet import BLOCKS
from roiserve.models.layers.batch_norm import DEFAULT_EPSILON

_PROBE_SIDE = 128
_HARMLESS_CHANGE = 1e-4  # of the features; scores then stay well within 0.001


def with_statistics(layout: Layout, settings: Settings) -> Layout:
    """Adds the mean of 0 and the variance of 1 that Detectron2 gives a frozen norm with none.

    Such a layer has GroupNorm's keys. A model with GroupNorm has it in the pyramid too, as a rule.
    """
    layers = [
        name.removesuffix(".norm.weight")
        for name in layout.weights
        if name.startswith("backbone.trunk.") and name.endswith(".norm.weight")
    ]
    bare = list(filter(layout.has_group_norm, layers))
    if layout.origin != "detectron2" or not bare:
        return layout
    if not settings.get("frozen_norms", not layout.has_group_norm("backbone.neck.lateral.0")):
        return layout
    weights, keys = dict(layout.weights), dict(layout.keys)
    for layer in bare:
        scale = f"{layer}.norm.weight"
        for part, value in (("running_mean", 0), ("running_var", 1)):
            weights[f"{layer}.norm.{part}"] = torch.full_like(weights[scale], value)
            keys[f"{layer}.norm.{part}"] = keys[scale]
    return replace(layout, weights=weights, keys=keys)


def may_have_zero_epsilon(layout: Layout) -> bool:
    """Whether it is like torchvision's first COCO models, which run with an epsilon of 0.

    So does whatever is tuned from them. They have a ResNet-50 whose norms count no batches.
    """
    variances = [value for name, value in layout.weights.items() if name.endswith("running_var")]
    return (
        layout.origin == "torchvision"
        and f"{STEM}.norm.running_var" in layout.weights
        and not any(key.endswith("num_batches_tracked") for key in layout.state_dict)
        and "backbone.neck.lateral.0.norm.weight" not in layout.weights  # as v2 has
        and _is_resnet_50(layout)
        and all((variance > 0).all() for variance in variances)  # or 0 would give infinity
    )


def _is_resnet_50(layout: Layout) -> bool:
    blocks = tuple(layout.count(f"backbone.trunk.layer{stage}") for stage in range(1, 5))
    first = "backbone.trunk.layer1.0"
    if blocks != BLOCKS["resnet50"] or f"{first}.conv3.weight" not in layout.weights:
        return False
    middle = layout.weights.get(f"{first}.conv2.weight")
    return middle is not None and middle.shape[:2] == (64, 64)  # a ResNeXt's is wider


def warn_if_epsilon_matters(
    imported: Imported, layout: Layout, settings: Settings, labels: Labels
) -> None:
    """Runs the backbone with the usual epsilon too, after an import that guessed 0."""
    other = copy.deepcopy(settings)
    other.give("epsilon", DEFAULT_EPSILON)
    ours, theirs = _features(imported), _features(assemble(layout, other, labels))
    change = float((ours - theirs).norm() / ours.norm())
    if change > _HARMLESS_CHANGE:
        settings.warnings.append(
            f"the epsilon changes this model's answers, and its file cannot show which is right. "
            f"0 is right if your code builds the model with torchvision's COCO weights, as with "
            f'weights="DEFAULT" or pretrained=True. If not, pass --epsilon {DEFAULT_EPSILON:g}, '
            f"which moves its features by {change:.2%}."
        )


@torch.no_grad()
def _features(imported: Imported) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randn(1, 3, _PROBE_SIDE, _PROBE_SIDE, generator=generator)
    return torch.cat([level.flatten() for level in imported.detector.backbone(pixels)])
