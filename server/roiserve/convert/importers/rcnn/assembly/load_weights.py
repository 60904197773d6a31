"""Converts another framework's weights into our layers' own."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from roiserve.convert.importers.backbone_exporter import LUMA
from roiserve.convert.importers.rcnn.assembly.backbone import stem_name, takes_grey
from roiserve.convert.importers.rcnn.description import DENSE_HEAD, Description, is_of_backbone
from roiserve.convert.importers.rcnn.refusals import UnsupportedBackboneError
from roiserve.core.errors import ModelError
from roiserve.models.layers.batch_norm import DEFAULT_EPSILON, fold_batch_norm
from roiserve.models.layers.conv import GroupNormConv
from roiserve.spec import ImportedSpec

_BATCH_NORM = ("weight", "bias", "running_mean", "running_var")


@torch.no_grad()
def load_weights(detector: nn.Module, spec: ImportedSpec, description: Description) -> None:
    """Loads every layer. Raises `ModelError` if a tensor is missing, misshapen or left over."""
    loader = _WeightLoader(spec, description)
    for name, layer in _named_layers(detector):
        name = re.sub(r"^roi_head\.(?!stages)", "roi_head.stages.0.", name)
        if isinstance(layer, GroupNormConv):
            loader.copy(f"{name}.norm", layer.norm)
            loader.convert(name, layer.conv)
        elif isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            loader.convert(name, layer)
        else:
            loader.copy(name, layer)
    if spare := sorted(description.weights.tensors.keys() - loader.used):
        example = description.weights.quoted_key(spare[0])
        refusal = UnsupportedBackboneError if is_of_backbone(spare[0]) else ModelError
        raise refusal(f"it has {len(spare)} weights for layers that we lack, such as {example}")


def _named_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but a `GroupNormConv` counts as one layer."""
    for name, child in module.named_children():
        yield prefix + name, child
        parent = child.conv if isinstance(child, GroupNormConv) else child
        yield from _named_layers(parent, f"{prefix}{name}.")


class _WeightLoader:
    """Checks each tensor as it loads it, and remembers which it has used."""

    def __init__(self, spec: ImportedSpec, description: Description) -> None:
        _, self._weights, self._settings, labels = description
        self._backbone, self._rows = spec.backbone, torch.tensor(labels.rows)
        self._background_first = spec.conventions.background_first
        self.used: set[str] = set()

    def copy(self, name: str, layer: nn.Module) -> None:
        """Loads a layer's own parameters as they are."""
        for part, parameter in layer.named_parameters(recurse=False):
            parameter.copy_(self._take(f"{name}.{part}", parameter.shape))

    def convert(self, name: str, layer: nn.Module) -> None:
        """Loads a convolution or a linear layer, in the form that our network gives it."""
        weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
        if name == stem_name(self._backbone):
            parts = self._stem(name, weight.shape)
        elif name in ("proposals.deltas", f"{DENSE_HEAD}.deltas"):
            parts = self._proposal_deltas(name, weight.shape)
        elif name == f"{DENSE_HEAD}.logits":
            parts = self._anchor_logits(name, inputs=weight.shape[1:])
        elif re.fullmatch(r"roi_head.*\.logits", name):
            parts = self._class_logits(name, weight.shape)
        elif name.endswith(".deltas"):
            parts = self._by_class(name, 4, len(bias), inputs=weight.shape[1:])
        elif name.endswith(".logits"):
            parts = self._by_class(name, 1, len(bias), inputs=(weight.shape[1], 1, 1))
        elif re.fullmatch(r"masks.*\.upsample", name):
            parts = self._mask_upsampling(name, weight.shape)
        else:
            parts = self._folded(name, weight.shape, len(bias))
        weight.copy_(parts[0].reshape(weight.shape))
        bias.copy_(parts[1])

    def _take(self, name: str, shape: Sequence[int]) -> Tensor:
        value, key = self._weights[name], self._weights.quoted_key(name)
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
        weights, norm = self._weights, f"{name}.norm"
        tensors = {f"{name}.weight": self._take(f"{name}.weight", shape)}
        has_norm = weights.has_norm(name)
        if f"{name}.bias" in weights or not has_norm:
            tensors[f"{name}.bias"] = self._take(f"{name}.bias", [outputs])
        if not has_norm or f"{norm}.weight" in self.used:  # a GroupNorm has taken it
            return tensors[f"{name}.weight"], tensors.get(f"{name}.bias", torch.zeros(outputs))

        tensors |= {
            f"{norm}.{part}": self._take(f"{norm}.{part}", [outputs]) for part in _BATCH_NORM
        }
        epsilon = self._settings.layer_epsilons.get(weights.file_keys[f"{norm}.weight"])
        if epsilon is None:
            epsilon = self._settings.use("epsilon", DEFAULT_EPSILON)
        parts = fold_batch_norm(tensors, name, norm, epsilon)
        if not parts["weight"].isfinite().all():
            raise ModelError(f"{weights.quoted_key(f'{norm}.running_var')} is not above zero")
        return parts["weight"], parts["bias"]

    def _stem(self, name: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The first convolution, made to take RGB."""
        outputs, _, *kernel = shape
        if takes_grey(self._backbone, self._weights):
            weight, bias = self._folded(name, (outputs, 1, *kernel), outputs)
            return weight * torch.tensor(LUMA)[:, None, None], bias
        weight, bias = self._folded(name, shape, outputs)
        is_bgr = self._settings.get_if_set("bgr", False)
        return weight.flip(1) if is_bgr else weight, bias

    def _proposal_deltas(self, name: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        weight, bias = self._folded(name, shape, shape[0])
        delta_weights = self._settings.use("proposal_delta_weights", (1, 1, 1, 1))
        divisors = torch.tensor(delta_weights).repeat(len(bias) // 4)
        return weight / divisors[:, None, None, None], bias / divisors

    def _class_logits(self, name: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """In our order: the background, the classes with labels, and then the unused ones."""
        weight, bias = self._folded(name, shape, shape[0])
        if not self._background_first:
            weight, bias = weight.roll(1, 0), bias.roll(1, 0)
        labelled = (self._rows + 1).tolist()
        order = [0, *labelled, *sorted(set(range(1, len(bias))) - set(labelled))]
        return weight[order], bias[order]

    def _anchor_logits(self, name: str, inputs: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A RetinaNet's classifier, with each anchor's rows for the classes that have labels."""
        anchors = self._weights.anchors_per_cell
        outputs = anchors * self._weights.class_count
        parts = self._folded(name, (outputs, *inputs), outputs)
        weight, bias = (part.unflatten(0, (anchors, -1))[:, self._rows] for part in parts)
        return weight.flatten(0, 1), bias.flatten()

    def _by_class(
        self, name: str, rows_per_class: int, outputs: int, inputs: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """A layer with a set of rows for each label. The source may have one set for all."""
        is_shared = self._weights[f"{name}.weight"].shape[:1] == (rows_per_class,)
        background_sets = int(self._background_first)
        sets = 1 if is_shared else background_sets + self._weights.class_count
        chosen = [0] * (outputs // rows_per_class) if is_shared else background_sets + self._rows
        parts = self._folded(name, (sets * rows_per_class, *inputs), sets * rows_per_class)
        weight, bias = (part.unflatten(0, (sets, -1))[chosen].flatten(0, 1) for part in parts)
        return weight, bias

    def _mask_upsampling(self, name: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A transposed 2x2 convolution, as a 1x1 whose outputs go by row, column and channel."""
        outputs, inputs = shape[0] // 4, shape[1]
        weight, bias = self._folded(name, (inputs, outputs, 2, 2), outputs)
        return weight.permute(2, 3, 1, 0), bias.repeat(4)
