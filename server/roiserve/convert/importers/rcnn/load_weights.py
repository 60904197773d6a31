"""Converts another framework's weights into our layers' own."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from roiserve.convert.importers.rcnn.infer_spec import class_count, is_grey, stem_weight
from roiserve.convert.importers.rcnn.layouts import Layout
from roiserve.convert.importers.rcnn.settings import Settings
from roiserve.core.errors import ModelError
from roiserve.models.layers.batch_norm import DEFAULT_EPSILON, fold_batch_norm
from roiserve.models.layers.conv import GroupNormConv

LUMA = (0.299, 0.587, 0.114)  # how Pillow and OpenCV turn RGB to grey
_BATCH_NORM = ("weight", "bias", "running_mean", "running_var")


@torch.no_grad()
def fill(detector: nn.Module, layout: Layout, settings: Settings, rows: Sequence[int]) -> None:
    """Loads every layer. `rows` has each label's place among the source's classes.

    Raises `KeyError` if a tensor is missing, and `ModelError` if one does not fit or is left over.
    """
    source = _Source(layout, settings, rows)
    for name, layer in _layers(detector):
        # The source's names treat every box head as a cascade.
        name = re.sub(r"^roi_head\.(?!stages)", "roi_head.stages.0.", name)
        if name.startswith("backbone.") and settings.peek("backbone.exported_strides"):
            continue
        if isinstance(layer, GroupNormConv):
            source.load_group_norm(f"{name}.norm", layer.norm)
            layer = layer.conv
        source.load(name, layer)
    if spare := sorted(layout.weights.keys() - source.used):
        example = layout.key(spare[0])
        raise ModelError(f"it has {len(spare)} weights for layers that we lack, such as {example}")


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, GroupNormConv | nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


class _Source:
    """Hands out a checkpoint's tensors, each checked, and remembers which it has handed out."""

    def __init__(self, layout: Layout, settings: Settings, rows: Sequence[int]) -> None:
        self._layout, self._settings = layout, settings
        self._classes, self._rows = class_count(layout), torch.tensor(rows)
        self._background_rows = int(layout.origin == "torchvision")  # of masks and of deltas
        self.used: set[str] = set()

    def load_group_norm(self, name: str, norm: nn.GroupNorm) -> None:
        for part, parameter in norm.named_parameters():
            parameter.copy_(self._take(f"{name}.{part}", parameter.shape))

    def load(self, name: str, layer: nn.Module) -> None:
        weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
        if f"{name}.weight" == stem_weight(self._layout):
            parts = self._stem(name, weight.shape)
        elif name == "proposals.deltas":
            parts = self._proposal_deltas(name, weight.shape)
        elif re.fullmatch(r"roi_head.*\.logits", name):
            parts = self._class_logits(name, weight.shape)
        elif name.endswith(".deltas"):
            parts = self._by_class(name, rows_per_class=4, inputs=weight.shape[1:])
        elif name.endswith(".logits"):
            parts = self._by_class(name, rows_per_class=1, inputs=(weight.shape[1], 1, 1))
        elif re.fullmatch(r"masks.*\.upsample", name):
            parts = self._mask_upsampling(name, weight.shape)
        else:
            parts = self._folded(name, weight.shape, len(bias))
        weight.copy_(parts[0].reshape(weight.shape))
        bias.copy_(parts[1])

    def _take(self, name: str, shape: Sequence[int]) -> Tensor:
        value, key = self._layout.weights[name], self._layout.key(name)
        if list(value.shape) != list(shape):
            raise ModelError(
                f"{key} has the shape {list(value.shape)}, but should have {list(shape)}"
            )
        if not value.isfinite().all():
            raise ModelError(f"{key} holds NaN or infinity, so the model could detect nothing")
        self.used.add(name)
        return value.float()

    def _folded(self, name: str, shape: Sequence[int], outputs: int) -> tuple[Tensor, Tensor]:
        """A layer's weight and bias, with any batch normalisation folded in."""
        weights, norm = self._layout.weights, f"{name}.norm"
        tensors = {f"{name}.weight": self._take(f"{name}.weight", shape)}
        has_norm = f"{norm}.weight" in weights
        if f"{name}.bias" in weights or not has_norm:
            tensors[f"{name}.bias"] = self._take(f"{name}.bias", [outputs])
        if not has_norm or f"{norm}.weight" in self.used:  # a GroupNorm has taken it
            return tensors[f"{name}.weight"], tensors.get(f"{name}.bias", torch.zeros(outputs))

        tensors |= {f"{norm}.{x}": self._take(f"{norm}.{x}", [outputs]) for x in _BATCH_NORM}
        own_epsilon = self._settings.peek(f"{norm}.epsilon")  # a live model has one for each layer
        epsilon = (
            self._settings.get("epsilon", DEFAULT_EPSILON) if own_epsilon is None else own_epsilon
        )
        parts = fold_batch_norm(tensors, name, norm, epsilon)
        if not parts["weight"].isfinite().all():
            raise ModelError(f"{self._layout.key(f'{norm}.running_var')} is not above zero")
        return parts["weight"], parts["bias"]

    def _stem(self, name: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The first convolution, made to take RGB."""
        outputs, _, *kernel = shape
        if is_grey(self._layout):
            weight, bias = self._folded(name, (outputs, 1, *kernel), outputs)
            return weight * torch.tensor(LUMA)[:, None, None], bias
        weight, bias = self._folded(name, shape, outputs)
        return weight.flip(1) if self._settings.peek("bgr") else weight, bias

    def _proposal_deltas(self, name: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        weight, bias = self._folded(name, shape, shape[0])
        four = self._settings.get("proposal_delta_weights", (1, 1, 1, 1))
        divisors = torch.tensor(four).repeat(len(bias) // 4)
        return weight / divisors[:, None, None, None], bias / divisors

    def _class_logits(self, name: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """In our order: the background, the classes with labels, and then the unused ones."""
        weight, bias = self._folded(name, shape, shape[0])
        if self._layout.origin != "torchvision":
            weight, bias = weight.roll(1, 0), bias.roll(1, 0)
        labelled = (self._rows + 1).tolist()
        order = [0, *labelled, *sorted(set(range(1, len(bias))) - set(labelled))]
        return weight[order], bias[order]

    def _by_class(
        self, name: str, rows_per_class: int, inputs: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """A layer with a set of rows for each label. The source may have one set for all."""
        is_shared = self._layout.weights[f"{name}.weight"].shape[:1] == (rows_per_class,)
        sets = 1 if is_shared else self._background_rows + self._classes
        chosen = torch.zeros_like(self._rows) if is_shared else self._background_rows + self._rows
        parts = self._folded(name, (sets * rows_per_class, *inputs), sets * rows_per_class)
        weight, bias = (part.unflatten(0, (sets, -1))[chosen].flatten(0, 1) for part in parts)
        return weight, bias

    def _mask_upsampling(self, name: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A transposed 2x2 convolution, as a 1x1 whose outputs go by row, column and channel."""
        outputs, inputs = shape[0] // 4, shape[1]
        weight, bias = self._folded(name, (inputs, outputs, 2, 2), outputs)
        return weight.permute(2, 3, 1, 0), bias.repeat(4)
