"""Class names for an imported model."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from roiserve.core.errors import ModelError
from roiserve.system.documents import MAX_TEXT_BYTES, read_small

_UNUSED = "N/A"  # torchvision keeps a class for each gap in COCO's category ids


def read_labels(path: Path) -> list[str]:
    """Reads a file with one name on each line."""
    try:
        lines = read_small(path, MAX_TEXT_BYTES).decode("utf-8-sig").splitlines()
    except UnicodeError:
        raise ModelError(f"{path} is not UTF-8 text") from None
    except ValueError as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    return [line.strip() for line in lines if line.strip()]


class Labels(NamedTuple):
    """A model's class names, without the background."""

    names: tuple[str, ...]
    source: str
    """Where they came from, in words."""
    rows: tuple[int, ...]
    """Each one's place among the source's classes, some of which may be unused."""
    category_ids: tuple[int, ...]
    """Each one's id in COCO results. Empty means that they count from 1."""


def choose_labels(
    classes: int, given: Sequence[str] | None, stored: Sequence[str] | None, background_first: bool
) -> Labels:
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    coco = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
    coco_in_use = [name for name in coco if name != _UNUSED]
    if classes < 1:
        raise ModelError("its box head has no class but the background")
    if given is not None and not classes <= len(given) <= classes + 1:
        raise ModelError(
            f"{len(given)} labels were given, but the model has {classes} classes and a background"
        )
    numbers = [str(index + background_first) for index in range(classes)]
    choices = (
        (given, "as given"),
        (stored, "from the checkpoint"),
        (coco if classes == len(coco) else None, "COCO's, since the count fits"),
        (coco_in_use if classes == len(coco_in_use) else None, "COCO's, since the count fits"),
        (numbers, "numbers, since the checkpoint has no names"),
    )
    names, source = next((n, s) for n, s in choices if n and classes <= len(n) <= classes + 1)
    if len(names) > classes:
        names = _without_background(names)
    rows = tuple(row for row, name in enumerate(names) if name != _UNUSED)
    category_ids = tuple(row + 1 for row in rows) if len(rows) < classes else ()
    return Labels(tuple(names[row] for row in rows), source, rows, category_ids)


def _without_background(names: Sequence[str]) -> Sequence[str]:
    """Guessing wrongly which name is spare would shift every class by one."""
    for index, rest in ((0, names[1:]), (-1, names[:-1])):
        if names[index].strip("_ ").lower() in ("background", "bg", "none"):
            return rest
    raise ModelError(
        f"there are {len(names)} labels for {len(names) - 1} classes, but neither the first "
        f"({names[0]}) nor the last is named background. Leave the background's name out."
    )
