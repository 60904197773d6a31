"""What the importer needs from each framework, and the pieces that key mappings are made of."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from roiserve.convert.importers.labels import Labels, StoredNames, choose_labels
from roiserve.convert.importers.rcnn.description import Weights
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.spec import Origin
from roiserve.spec.conventions import CONVENTIONS

Replacement = str | Callable[[re.Match[str]], str]
KeyMapping = dict[str, Replacement]
"""Regular expressions and their replacements, which apply in order."""
BOX_HEADS, MASK_HEADS, KEYPOINT_HEAD = "roi_head.stages", "masks.predictors", "keypoints.predictor"
BEFORE_PARAM = r"(?=\.(?:weight|bias|running_mean|running_var)$)"


def renumber_from(first: int, template: str) -> Replacement:
    """Fills `template` with the match's number, where the source's `first` is our zero."""
    return lambda match: template.format(int(match[1]) - first)


def renumber_list(names: dict[str, str], pattern: str, template: str) -> dict[str, str]:
    """Counts from zero, with no gaps, the numbers that `pattern`'s only group finds."""
    matches = filter(None, (re.match(pattern, name) for name in names.values()))
    numbers = sorted({int(match[1]) for match in matches})

    def renumbered(match: re.Match[str]) -> str:
        return template.format(numbers.index(int(match[1])))

    return {key: re.sub(f"^{pattern}", renumbered, name) for key, name in names.items()}


class Source:
    """One framework. `checkpoint` is all that its file holds, and `state_dict` has its own keys."""

    origin: Origin
    title: str
    has_config_files = True
    marker_keys: tuple[str, ...]
    """A key that only this framework's R-CNNs have, and one that only its RetinaNets have."""
    key_mapping: KeyMapping
    training_only_copies: tuple[str, ...] = ()
    """How the names start of those copies of the weights that it does not predict with."""

    def rename_keys(self, keys: Iterable[str]) -> dict[str, str]:
        """Maps each key to our name for it. One that we do not know may stay as it is."""
        names = {key: key for key in keys}
        for pattern, replacement in self.key_mapping.items():
            names = {key: re.sub(pattern, replacement, name) for key, name in names.items()}
        return names

    def find_config(self, checkpoint_path: Path) -> Path | None:
        """The configuration file that its trainer leaves beside a checkpoint."""
        return None

    def read_config(self, checkpoint: Any, file: Path | None, settings: ImportSettings) -> bool:
        """Reads `file`, or else any configuration in the checkpoint. Returns whether it had one."""
        raise NotImplementedError

    def add_defaults(
        self, weights: Weights, state_dict: dict[str, Tensor], settings: ImportSettings
    ) -> Weights:
        """Supplies what the framework would, for the settings and tensors that are missing."""
        raise NotImplementedError

    def choose_labels(
        self, weights: Weights, given: Sequence[str] | None, stored: StoredNames
    ) -> Labels:
        """Names the model's classes, as `labels.choose_labels` does."""
        background_first = CONVENTIONS[self.origin].background_first
        return choose_labels(weights.class_count, given, stored, background_first)

    def model_zoo_class_names(
        self, path: Path, checkpoint: Any, classes: int
    ) -> Sequence[str] | None:
        """COCO's names, if the file shows that it is one of the framework's own COCO models."""
        return None
