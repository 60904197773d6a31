"""The objects that were found in one image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import NDArray

KEYPOINTS = "keypoints"
"""The one extra that holds image coordinates: [points, 3] as x, y and score."""
MASKS = "masks"
"""The extra that holds a small square map of probabilities, which covers the object's box."""


class ExtraOutput(NamedTuple):
    """Something that a detector gives for each object beyond its box, such as a mask."""

    name: str
    shape: tuple[int, ...]
    """The shape of one object's float32 values."""


class Detection(NamedTuple):
    """One row of `Instances`, without its extras."""

    label: str
    score: float
    box: Sequence[float]
    """x1, y1, x2, y2, where the upright image spans 0 to its width and 0 to its height."""


@dataclass(frozen=True, slots=True, eq=False)
class Instances(Sequence[Detection]):
    """One image's N objects as NumPy columns, best score first.

    Indexing with a slice, a mask or an array of rows gives `Instances` again. Indexing with a
    number, or iterating, gives each `Detection`.
    """

    boxes: NDArray[np.float32]
    """[N, 4] as x1, y1, x2, y2, in pixels of the upright image."""
    scores: NDArray[np.float32]
    """[N]"""
    class_ids: NDArray[np.int64]
    """[N]: positions in `class_names`."""
    class_names: Sequence[str]
    extras: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    """Each `ExtraOutput`'s values [N, ...], by its name."""

    @property
    def labels(self) -> list[str]:
        return [self.class_names[class_id] for class_id in self.class_ids.tolist()]

    @property
    def nbytes(self) -> int:
        extras = sum(values.nbytes for values in self.extras.values())
        return self.boxes.nbytes + self.scores.nbytes + self.class_ids.nbytes + extras

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        return map(Detection, self.labels, self.scores.tolist(), self.boxes.tolist())

    @overload
    def __getitem__(self, rows: int) -> Detection: ...
    @overload
    def __getitem__(self, rows: slice | NDArray[Any]) -> "Instances": ...
    def __getitem__(self, rows: int | slice | NDArray[Any]) -> "Detection | Instances":
        if isinstance(rows, int | np.integer):
            label = self.class_names[self.class_ids[rows]]
            return Detection(label, float(self.scores[rows]), self.boxes[rows].tolist())
        extras = {name: values[rows] for name, values in self.extras.items()}
        return Instances(
            self.boxes[rows], self.scores[rows], self.class_ids[rows], self.class_names, extras
        )

    def shifted(self, x: float, y: float) -> Self:
        """The same objects, in a frame in which this one's origin lies at x, y."""
        if not (x or y):
            return self
        extras = dict(self.extras)
        if KEYPOINTS in extras:
            extras[KEYPOINTS] = extras[KEYPOINTS].copy()
            extras[KEYPOINTS][..., :2] += (x, y)
        return replace(self, boxes=self.boxes + np.array([x, y, x, y], np.float32), extras=extras)

    @staticmethod
    def concatenate(parts: Sequence["Instances"]) -> "Instances":
        """All the objects of one or more results of one model, in the order of the parts."""
        first = parts[0]
        return Instances(
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.class_ids for part in parts]),
            first.class_names,
            {name: np.concatenate([part.extras[name] for part in parts]) for name in first.extras},
        )
