"""What any framework's checkpoint may record beside its weights."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.core.errors import quoted

_HYPERPARAMETERS = re.compile(r"hyper_?param|hparams|args|config|cfg|opts?\b", re.IGNORECASE)
_INFERENCE_KEYS = re.compile(
    r"anchor|aspect|(min|max|img|image|input)_?size|mean|std|thresh|nms|top_n|detections",
    re.IGNORECASE,
)
_MAX_TO_SHOW = 12


def nested_dicts(value: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Each dictionary in a checkpoint, outermost first, with the keys that lead to it."""
    if isinstance(value, Mapping) and depth:
        yield path, value
        for key, inner in value.items():
            yield from nested_dicts(inner, f"{path}{key}.", depth - 1)


def find_value(checkpoint: Any, fits: Callable[[Any], bool], *keys: str) -> Any:
    """The first fitting value that a checkpoint has under one of these keys, or None."""
    values = (mapping.get(key) for _, mapping in nested_dicts(checkpoint) for key in keys)
    return next(filter(fits, values), None)


def find_text(checkpoint: Any, *keys: str) -> str | None:
    text: str | None = find_value(checkpoint, lambda value: isinstance(value, str), *keys)
    return text


def find_class_names(checkpoint: Any) -> list[str] | None:
    def is_names(value: Any) -> bool:
        is_list = isinstance(value, list | tuple) and len(value) > 0
        return is_list and all(isinstance(name, str) for name in value)

    keys = ("CLASSES", "classes", "class_names", "labels", "categories")
    names = find_value(checkpoint, is_names, *keys)
    return list(names) if names else None


def warn_of_hyperparameters(checkpoint: Any, settings: ImportSettings) -> None:
    """Warns of a training script's own settings, whose meaning only its author knows."""

    def shown(value: Any) -> str:
        return "an object" if isinstance(value, Mapping) else f"{value!a:.100}"

    found = [
        f"{quoted(path + key)} is {shown(value)}"
        for path, mapping in nested_dicts(checkpoint)
        if _HYPERPARAMETERS.search(path)
        for key, value in mapping.items()
        if isinstance(key, str) and _INFERENCE_KEYS.search(key) and not isinstance(value, Tensor)
    ]
    if found:
        settings.warnings.append(
            "the checkpoint has hyperparameters of its own, which are not used. Pass any that "
            "differ from the settings above as flags: " + "; ".join(found[:_MAX_TO_SHOW])
        )
