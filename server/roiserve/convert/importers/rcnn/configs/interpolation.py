"""Resolves OmegaConf's `${...}` references, which Detectron2's trainer saves as they are."""

import itertools
import re
from typing import Any

from roiserve.convert.importers.rcnn.configs.node import CodePlaceholder
from roiserve.core.errors import ModelError

# One dot starts in the collection that holds the reference, and each further dot goes up a level.
_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_MAX_STEPS = 100_000
_Path = tuple[Any, ...]


def resolve_interpolations(root: dict[str, Any]) -> dict[str, Any]:
    """A copy with each reference replaced by its value.

    One that leads nowhere, calls a resolver or is part of a longer text becomes a placeholder.
    """
    steps = itertools.count()

    def follow(path: _Path, value: Any) -> tuple[_Path, Any]:
        """Where the value at `path` really is, and what is there."""
        if next(steps) > _MAX_STEPS:
            raise ModelError(f"its references stand for more than {_MAX_STEPS:,} values")
        if not isinstance(value, str) or "${" not in value:
            return path, value
        if not (match := _REFERENCE.fullmatch(value)) or len(match[1]) > len(path):
            return path, CodePlaceholder(value)
        start = path[: -len(match[1])] if match[1] else ()
        place: _Path = ()
        found: Any = root
        try:
            for step in (*start, *re.findall(r"[\w-]+", match[2])):
                key = int(step) if isinstance(found, list) else step
                place, found = follow((*place, key), found[key])
        except (LookupError, TypeError, ValueError):
            return path, CodePlaceholder(value)
        return place, found

    def resolved(path: _Path, value: Any) -> Any:
        path, value = follow(path, value)
        if isinstance(value, dict):
            return {key: resolved((*path, key), inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [resolved((*path, index), inner) for index, inner in enumerate(value)]
        return value

    try:
        return dict(resolved((), root))
    except RecursionError:
        raise ModelError("one of its ${...} references leads back to itself") from None
