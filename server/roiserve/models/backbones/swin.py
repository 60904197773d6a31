"""The Swin Transformer (Liu et al., 2021).

Nothing here branches on a size or is built on the host, as it is in the sources' layers. So one
exported graph takes any canvas, and a GPU can capture a pass.
"""

from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from roiserve.models.backbones.base import Shapes, TrunkEntry
from roiserve.models.backbones.staged import STEM, StagedTrunk, stage_maps
from roiserve.models.layers.tokens import Mlp, TokenLinear, layer_norm
from roiserve.spec import BackboneSpec
from roiserve.spec.backbone import SwinSpec

_MASKED = -100.0  # what every source adds to the logit of a pair that must not attend


class Windows(NamedTuple):
    """How a grid of tokens is cut into square windows. Positions count row by row."""

    members: Tensor
    """[windows, side * side]: each member's position in the grid, or H * W if it is padding."""
    places: Tensor
    """[H, W]: where each token of the grid is among `members`."""
    mask: Tensor | None
    """[N * windows, 1, side * side, side * side], to be added to the attention's logits."""

    def split(self, tokens: Tensor) -> Tensor:
        """Tokens [N, H, W, C] to [N * windows, side * side, C]. The padding is zeros."""
        padded = functional.pad(tokens.flatten(1, 2), (0, 0, 0, 1))
        return _gather(padded, self.members).flatten(0, 1)

    def join(self, windows: Tensor, images: int) -> Tensor:
        """Undoes `split`."""
        by_image = windows.reshape(images, self.members.numel(), windows.shape[2])
        return _gather(by_image, self.places)


def _gather(tokens: Tensor, positions: Tensor) -> Tensor:
    """Tokens [N, M, C] at positions [A, B], as [N, A, B, C]."""
    return torch.unflatten(tokens.index_select(1, positions.flatten()), 1, positions.shape)


class _Axis(NamedTuple):
    """The windows along the height, or along the width."""

    members: Tensor
    """[windows, side]: each member's row, or column. Those of the padding lie beyond the grid."""
    has_wrapped: Tensor
    """[windows, side]: whether the shift has brought it round from the other edge."""
    places: Tensor
    """[size]: where each row, or column, is among `members`."""


def _cut_axis(size: int, spec: SwinSpec, shift: int, device: torch.device) -> _Axis:
    side, arange = spec.window, partial(torch.arange, device=device)
    starts = side * arange((size + side - 1) // side)
    padded_size = starts.amax(0) + side
    offset = shift if spec.shifts_single_window else shift * (padded_size > side)
    shifted = starts[:, None] + arange(side) + offset
    places = (arange(size) + padded_size - offset) % padded_size
    return _Axis(shifted % padded_size, shifted >= padded_size, places)


def cut_into_windows(tokens: Tensor, spec: SwinSpec, shift: int) -> Windows:
    """The windows of tokens [N, H, W, C], after a cyclic shift up and to the left (figure 4)."""
    (images, height, width, _), side = tokens.shape, spec.window
    rows, columns = (_cut_axis(size, spec, shift, tokens.device) for size in (height, width))

    def add(of_rows: Tensor, of_columns: Tensor) -> Tensor:
        """Two values [windows, side] to their sum for each member, [all windows, side * side]."""
        return (of_rows[:, None, :, None] + of_columns[:, None]).flatten(2).flatten(0, 1)

    is_padding = add((rows.members >= height).long(), (columns.members >= width).long()) > 0
    members = add(rows.members * width, columns.members).masked_fill(is_padding, height * width)
    y, x = rows.places[:, None], columns.places
    window_numbers = y // side * columns.members.shape[0] + x // side
    places = (window_numbers * side + y % side) * side + x % side
    if not shift:
        return Windows(members, places, None)
    regions = add(2 * rows.has_wrapped.long(), columns.has_wrapped.long())
    are_apart = regions[:, None, :, None] != regions[:, None, None, :]
    return Windows(members, places, (are_apart.to(tokens.dtype) * _MASKED).repeat(images, 1, 1, 1))


class WindowAttention(nn.Module):
    """Attention within each window, with a bias for each head and pair of places (equation 4)."""

    def __init__(self, heads: int, spec: SwinSpec) -> None:
        super().__init__()
        self.heads, self.scale = heads, spec.attention_scale
        self.position_bias = nn.Parameter(torch.zeros(heads, spec.window**2, spec.window**2))

    def forward(self, qkv: Tensor, mask: Tensor | None) -> Tensor:
        """Queries, keys and values [windows, tokens, 3 * C] to [windows, tokens, C]."""
        queries, keys, values = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        bias = self.position_bias[None] if mask is None else self.position_bias + mask
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, bias, scale=self.scale
        ).transpose(1, 2)
        if torch.compiler.is_exporting():  # its layout changes as the exporter decomposes it
            attended = attended.clone(memory_format=torch.contiguous_format)
        return attended.flatten(2)


class _Block(nn.Module):
    def __init__(self, spec: SwinSpec, stage: int) -> None:
        super().__init__()
        width = spec.widths[stage]
        self.norm1 = layer_norm(width, spec.epsilon)
        self.qkv = TokenLinear(width, 3 * width)
        self.attention = WindowAttention(spec.heads[stage], spec)
        self.projection = TokenLinear(width, width)
        self.norm2 = layer_norm(width, spec.epsilon)
        self.mlp = Mlp(width, spec.hidden_widths[stage])

    def forward(self, tokens: Tensor, windows: Windows) -> Tensor:
        attended = self.attention(self.qkv(windows.split(self.norm1(tokens))), windows.mask)
        tokens = self.projection(windows.join(attended, tokens.shape[0]), tokens)
        output: Tensor = self.mlp(self.norm2(tokens), tokens)
        return output


class _PatchMerging(nn.Module):
    """Makes one token of each 2 by 2. Their values go by row, then column, then channel."""

    def __init__(self, spec: SwinSpec, stage: int) -> None:
        super().__init__()
        self.norm = layer_norm(4 * spec.widths[stage - 1], spec.epsilon, spec.patch_norm)
        self.reduction = TokenLinear(4 * spec.widths[stage - 1], spec.widths[stage])

    def forward(self, tokens: Tensor) -> Tensor:
        images, height, width, channels = tokens.shape
        pairs = tokens.reshape(images, height // 2, 2, width // 2, 2 * channels)
        merged: Tensor = self.reduction(self.norm(pairs.transpose(2, 3).flatten(3)))
        return merged


class _Blocks(nn.ModuleList):
    """One stage's blocks, of which every second has shifted windows."""

    def __init__(self, spec: SwinSpec, stage: int) -> None:
        super().__init__(_Block(spec, stage) for _ in range(spec.depths[stage]))
        self._spec = spec

    def forward(self, tokens: Tensor) -> Tensor:
        shifts = (0, self._spec.window // 2)[: len(self)]
        windows = [cut_into_windows(tokens, self._spec, shift) for shift in shifts]
        for index, block in enumerate(self):
            tokens = block(tokens, windows[index % 2])
        return tokens


def _build(backbone: BackboneSpec) -> StagedTrunk:
    spec = cast(SwinSpec, backbone.swin)
    return StagedTrunk(spec, partial(_PatchMerging, spec), partial(_Blocks, spec), spec.patch_norm)


def _is_swin(shapes: Shapes) -> bool:
    """By a key of torchvision's, or of MMDetection's. Version 2 has no such table."""
    attentions = ("1.0.attn", "stages.0.blocks.0.attn.w_msa")
    return any(f"{attention}.relative_position_bias_table" in shapes for attention in attentions)


SWIN = TrunkEntry(
    build=_build,
    maps=lambda backbone: stage_maps(cast(SwinSpec, backbone.swin)),
    stem=STEM,
    recognise=_is_swin,
    activations_per_pixel=260,  # twice what one image takes in Swin-L; in Swin-T it takes 98
    prefers_winograd=True,
)
