"""What every source gives, and all that `assembly` takes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from roiserve.convert.importers.labels import Labels
from roiserve.convert.importers.rcnn.refusals import UnsupportedBackboneError
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.core.errors import ModelError, quoted
from roiserve.spec import Origin

TRUNK, NECK, FIRST_STAGE = "backbone.trunk", "backbone.neck", "roi_head.stages.0"
FIRST_LATERAL = f"{NECK}.lateral.0"
DENSE_HEAD = "head"
"""A RetinaNet's."""
_PART_TITLES = {
    NECK: "feature pyramid",
    "backbone": "backbone",
    "proposals": "region proposal network",
    "roi_head": "box head",
    DENSE_HEAD: "head",
    "masks": "mask head",
    "mask_scoring": "mask scoring head",
    "keypoints": "keypoint head",
}


def is_of_backbone(name: str) -> bool:
    """Whether a tensor is of the backbone or the neck, by our name for it or by its source's."""
    return name.startswith(("backbone.", "neck."))


@dataclass(frozen=True)
class Weights:
    """A detector's tensors under the names of our layers, with the source's values and shapes.

    A layer's normalisation is `<layer>.norm`. Every box head is named as a stage of a cascade.
    """

    tensors: dict[str, Tensor]
    file_keys: dict[str, str]
    """Each one's key in the checkpoint."""

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __getitem__(self, name: str) -> Tensor:
        """Raises `ModelError` if it is missing."""
        if name not in self.tensors:
            part = next(title for part, title in _PART_TITLES.items() if name.startswith(part))
            raise ModelError(
                f"it is incomplete, or its {part} is unusual: it has nothing for our {name}"
            )
        return self.tensors[name]

    def quoted_key(self, name: str) -> str:
        """The checkpoint's key for one of our names, ready for a message."""
        return quoted(self.file_keys[name])

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        shape = tuple(self[name].shape)
        if len(shape) != rank or not all(shape):
            raise ModelError(
                f"{self.quoted_key(name)} has the shape {list(shape)}, but should have {rank} "
                f"dimensions, none of them empty"
            )
        return shape

    def shapes_in(self, part: str) -> dict[str, tuple[int, ...]]:
        """The shapes of one part's tensors, by their names within it."""
        return {
            name.removeprefix(f"{part}."): tuple(tensor.shape)
            for name, tensor in self.tensors.items()
            if name.startswith(f"{part}.")
        }

    def count(self, prefix: str) -> int:
        """The length of a numbered list of layers."""
        pattern = re.compile(rf"{re.escape(prefix)}\.(\d{{1,2}})\.")
        numbers = (int(match[1]) for name in self.tensors if (match := pattern.match(name)))
        return max(numbers, default=-1) + 1

    def widths(self, prefix: str, rank: int) -> list[int]:
        """The output channels of a numbered list of layers."""
        return [self.shape(f"{prefix}.{i}.weight", rank)[0] for i in range(self.count(prefix))]

    def has_norm(self, layer: str) -> bool:
        return f"{layer}.norm.weight" in self

    def has_group_norm(self, layer: str) -> bool:
        """Whether a layer has GroupNorm, which unlike batch normalisation stores no statistics."""
        statistics = (f"{layer}.norm.running_mean", f"{layer}.norm.running_var")
        return self.has_norm(layer) and not any(name in self for name in statistics)

    @property
    def is_retinanet(self) -> bool:
        return f"{DENSE_HEAD}.class_tower.0.weight" in self

    @property
    def anchors_per_cell(self) -> int:
        if self.is_retinanet:
            return max(1, self.shape(f"{DENSE_HEAD}.deltas.weight", rank=4)[0] // 4)
        return self.shape("proposals.objectness.weight", rank=4)[0]

    @property
    def class_count(self) -> int:
        """The classes without an R-CNN's background. A RetinaNet has no such row."""
        if self.is_retinanet:
            return self.shape(f"{DENSE_HEAD}.logits.weight", rank=4)[0] // self.anchors_per_cell
        return self.shape(f"{FIRST_STAGE}.logits.weight", rank=2)[0] - 1

    def replaced(self, tensors: Mapping[str, Tensor]) -> "Weights":
        """The same, with new values for some of the tensors."""
        return Weights(self.tensors | dict(tensors), self.file_keys)

    def without(self, is_dropped: Callable[[str], object]) -> "Weights":
        return self.renamed({name: name for name in self.tensors if not is_dropped(name)})

    def renamed(self, new_names: Mapping[str, str]) -> "Weights":
        """The tensors that `new_names` lists, under those names."""
        tensors: dict[str, Tensor] = {}
        file_keys: dict[str, str] = {}
        for old, new in new_names.items():
            if new in tensors:
                both = f"{quoted(file_keys[new])} and {self.quoted_key(old)}"
                if is_of_backbone(new):
                    raise UnsupportedBackboneError(f"its backbone is not one of ours (see {both})")
                raise ModelError(f"{both} name the same layer")
            tensors[new], file_keys[new] = self.tensors[old], self.file_keys[old]
        return Weights(tensors, file_keys)


class Description(NamedTuple):
    """A source's model, in no source's terms."""

    origin: Origin
    """Its row in the table of conventions."""
    weights: Weights
    settings: ImportSettings
    labels: Labels
