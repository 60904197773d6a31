"""Infers a Swin's or a ConvNeXt's spec, and gives its weights our layers' names and form."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from roiserve.convert.importers.rcnn.description import TRUNK, Weights
from roiserve.convert.importers.rcnn.refusals import UnsupportedBackboneError
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.core.errors import ModelError
from roiserve.models.backbones.staged import STEM
from roiserve.spec import Origin
from roiserve.spec.backbone import ConvNeXtSpec, StagesSpec, SwinSpec

_KeyMapping = dict[str, str | Callable[[re.Match[str]], str]]
_DOWNSAMPLE, _STAGES = f"{TRUNK}.downsample", f"{TRUNK}.stages"
# In torchvision's `features`, the even entries downsample and the odd ones are stages.
_FEATURES: _KeyMapping = {
    r"^([0246])\.": lambda match: f"downsample.{int(match[1]) // 2}.",
    r"^([1357])\.": lambda match: f"stages.{int(match[1]) // 2}.",
}
_OUTPUT_NORMS: _KeyMapping = {r"^norm(\d)": r"output_norms.\1"}
_SWIN_KEYS: _KeyMapping = {
    **_FEATURES,
    **_OUTPUT_NORMS,
    r"^(downsample\.0\.0|patch_embed\.projection)": STEM,
    r"^(downsample\.0\.2|patch_embed\.norm)": "downsample.0.norm",
    r"^stages\.(\d)\.downsample": lambda match: f"downsample.{int(match[1]) + 1}",
    r"\.(blocks|w_msa)\.": ".",
    r"\.attn\.qkv": ".qkv",
    r"\.attn\.proj": ".projection",
    r"\.attn\.relative_position_bias_table": ".attention.position_bias",
    r"\.attn\.relative_position_index": ".attention.index",
    r"\.(mlp\.0|ffn\.layers\.0\.0)": ".mlp.expand",
    r"\.(mlp\.3|ffn\.layers\.1)": ".mlp.contract",
}
_CONVNEXT_KEYS: _KeyMapping = {
    **_FEATURES,
    **_OUTPUT_NORMS,
    r"^downsample_layers": "downsample",
    r"^(downsample\.0)\.0|^(downsample\.[1-3])\.1": r"\1\2.conv",
    r"^(downsample\.\d)\.[01]": r"\1.norm",
    r"\.(block\.0|depthwise_conv)": ".depthwise",
    r"\.block\.2": ".norm",
    r"\.(block\.3|pointwise_conv1)": ".mlp.expand",
    r"\.(block\.5|pointwise_conv2)": ".mlp.contract",
    r"\.gamma$": ".layer_scale",
}
_OTHER_VARIANTS = {
    "absolute_pos_embed": "an absolute position embedding",
    ".grn.": "ConvNeXt V2's response normalisation",
}


def _convert_swin(
    weights: Weights, settings: ImportSettings, origin: Origin
) -> tuple[SwinSpec, Weights]:
    weights = _renamed(weights, _SWIN_KEYS)
    stages = _infer_stages(weights)
    tables = [
        weights.shape(f"{_STAGES}.{stage}.0.attention.position_bias", rank=2)
        for stage in range(len(stages["widths"]))
    ]
    epsilon = _live_epsilon(weights, settings, f"{_STAGES}.0.0.norm1") or 1e-5
    spec = SwinSpec(
        **stages,
        epsilon=settings.use("backbone.swin.epsilon", epsilon),
        heads=tuple(heads for _, heads in tables),
        window=(math.isqrt(tables[0][0]) + 1) // 2,
        shifts_single_window=origin != "torchvision",
        patch_norm=weights.has_norm(f"{_DOWNSAMPLE}.0"),
        attention_scale=settings.get_if_set("backbone.swin.attention_scale", None),
    )
    has_qkv_bias = f"{_STAGES}.0.0.qkv.bias" in weights
    for block in _blocks(spec):
        weights = _expand_position_bias(weights, f"{block}.attention", spec.window)
        weights = weights if has_qkv_bias else _with_bias(weights, f"{block}.qkv")
    for stage, width in enumerate(spec.widths[:-1], 1):
        weights = _reorder_merging(weights, f"{_DOWNSAMPLE}.{stage}", width, origin)
        weights = _with_bias(weights, f"{_DOWNSAMPLE}.{stage}.reduction")
    return spec, weights


def _convert_convnext(
    weights: Weights, settings: ImportSettings, _: Origin
) -> tuple[ConvNeXtSpec, Weights]:
    weights = _renamed(weights, _CONVNEXT_KEYS)
    pointwise = {  # MMPreTrain may have 1x1 convolutions in place of linear layers
        name: tensor[:, :, 0, 0]
        for name, tensor in weights.tensors.items()
        if name.startswith(_STAGES) and ".mlp." in name and tensor.shape[2:] == (1, 1)
    }
    weights = weights.replaced(pointwise)
    epsilons = settings.get_section(
        "backbone.convnext",
        epsilon=_live_epsilon(weights, settings, f"{_STAGES}.0.0.norm") or 1e-6,
        downsample_epsilon=_live_epsilon(weights, settings, f"{_DOWNSAMPLE}.1.norm") or 1e-6,
    )
    spec = ConvNeXtSpec(**_infer_stages(weights), **epsilons)
    if f"{_STAGES}.0.0.layer_scale" in weights:
        for block in _blocks(spec):
            weights = _fold_layer_scale(weights, block)
    return spec, weights


STAGED_CONVERTERS = {"swin": _convert_swin, "convnext": _convert_convnext}
"""By the trunk's name. Each returns its section of `BackboneSpec`, and the converted weights."""


def _renamed(weights: Weights, key_mapping: _KeyMapping) -> Weights:
    new_names = {name: name for name in weights.tensors}
    for key in weights.shapes_in(TRUNK):
        name = f"{TRUNK}.{key}"
        if cause := next((cause for mark, cause in _OTHER_VARIANTS.items() if mark in key), None):
            raise UnsupportedBackboneError(
                f"it has {cause} (see its key {weights.quoted_key(name)})"
            )
        for pattern, replacement in key_mapping.items():
            key = re.sub(pattern, replacement, key)
        new_names[name] = f"{TRUNK}.{key}"
    return weights.renamed(new_names)


def _infer_stages(weights: Weights) -> dict[str, Any]:
    """Each stage's first block stands for the rest. Weights that do not fit are refused later."""
    stages = range(max(1, weights.count(_STAGES)))
    shapes = [weights.shape(f"{_STAGES}.{stage}.0.mlp.expand.weight", rank=2) for stage in stages]
    return {
        "widths": [inputs for _, inputs in shapes],
        "hidden_widths": [outputs for outputs, _ in shapes],
        "depths": [weights.count(f"{_STAGES}.{stage}") for stage in stages],
        "output_norms": [i for i in stages if f"{TRUNK}.output_norms.{i}.weight" in weights],
    }


def _blocks(spec: StagesSpec) -> Iterator[str]:
    for stage, depth in enumerate(spec.depths):
        yield from (f"{_STAGES}.{stage}.{index}" for index in range(depth))


def _live_epsilon(weights: Weights, settings: ImportSettings, norm: str) -> float | None:
    return settings.layer_epsilons.get(weights.file_keys.get(f"{norm}.weight", ""))


def _with_bias(weights: Weights, linear: str) -> Weights:
    """Gives a linear layer a bias of zeros, unless it has one."""
    weight, bias = f"{linear}.weight", f"{linear}.bias"
    zeros = torch.zeros(weights.shape(weight, rank=2)[0])
    file_keys = {bias: weights.file_keys[weight]} | weights.file_keys
    return Weights({bias: zeros} | weights.tensors, file_keys)


def _expand_position_bias(weights: Weights, attention: str, window: int) -> Weights:
    """Turns a table [offsets, heads] into the bias [heads, places, places] that it stands for.

    The sources load the index into that table from the checkpoint, and so does this.
    """
    table, stored_index = f"{attention}.position_bias", f"{attention}.index"
    places, offsets = window**2, (2 * window - 1) ** 2
    if weights.shape(table, rank=2)[0] != offsets:
        raise UnsupportedBackboneError(
            f"its windows are not all squares of one size (see its key {weights.quoted_key(table)})"
        )
    if stored_index in weights:
        index = weights[stored_index].long()
        if index.numel() != places**2 or index.min() < 0 or index.max() >= offsets:
            key = weights.quoted_key(stored_index)
            raise ModelError(f"{key} is not an index for windows of {window} by {window}")
    else:
        codes = torch.arange(places) // window * (2 * window - 1) + torch.arange(places) % window
        index = codes[:, None] - codes + offsets // 2
    bias = weights[table].T[:, index.reshape(places, places)]
    return weights.replaced({table: bias}).without(stored_index.__eq__)


def _reorder_merging(weights: Weights, merging: str, width: int, origin: Origin) -> Weights:
    """Puts the inputs of a patch merging in our order: by row, then column, then channel."""
    theirs = torch.arange(4 * width)
    if origin == "torchvision":
        order = theirs.view(2, 2, width).transpose(0, 1)  # by column, row and channel
    else:
        order = theirs.view(width, 2, 2).permute(1, 2, 0)  # by channel, row and column
    reordered = {
        name: tensor[..., order.flatten()]
        for name in (f"{merging}.{key}" for key in ("norm.weight", "norm.bias", "reduction.weight"))
        if name in weights and (tensor := weights[name]).shape[-1:] == theirs.shape
    }
    return weights.replaced(reordered)


def _fold_layer_scale(weights: Weights, block: str) -> Weights:
    name, weight, bias = (
        f"{block}.{key}" for key in ("layer_scale", "mlp.contract.weight", "mlp.contract.bias")
    )
    scale = weights[name].flatten().float()
    fits = len(scale) == weights.shape(weight, rank=2)[0] == weights.shape(bias, rank=1)[0]
    if not (fits and scale.isfinite().all()):
        raise ModelError(f"{weights.quoted_key(name)} is not one finite number for each channel")
    folded = {weight: weights[weight] * scale[:, None], bias: weights[bias] * scale}
    return weights.replaced(folded).without(name.__eq__)
