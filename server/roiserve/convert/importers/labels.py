"""Class names for an imported model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from roiserve.core.errors import ModelError
from roiserve.spec.coco import COCO_IDS, COCO_NAMES, are_coco_names
from roiserve.system.parsers import MAX_TEXT_BYTES, read_bounded

_UNUSED = "N/A"  # torchvision keeps a class for each gap in COCO's category ids
StoredNames = Mapping[str, Sequence[str] | None]
"""The lists of names that came with a model, each under the words for where it came from."""


def read_labels(path: Path) -> list[str]:
    """Reads a file with one name on each line. Where no file has that name, `coco` is COCO's."""
    if str(path) == "coco" and not path.is_file():
        return list(COCO_NAMES)
    try:
        lines = read_bounded(path, MAX_TEXT_BYTES).decode("utf-8-sig").splitlines()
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
    classes: int,
    given: Sequence[str] | None,
    stored: StoredNames,
    background_first: bool,
) -> Labels:
    """The given names, or else the first stored list that fits, or else the classes' numbers."""
    if classes < 1:
        raise ModelError("its box head has no class but the background")
    if given is None:
        names, source = _stored_names(classes, stored, background_first)
    else:
        names, source = _given_names(classes, given), "as given"
    if are_coco_names(names) and classes == COCO_IDS[-1]:
        names = _with_gaps(names)

    ids = list(COCO_IDS if are_coco_names(names) else range(1, len(names) + 1))
    if spare := range(len(names), classes):
        source += f", and then {len(spare)} numbers for classes with no name" if names else ""
        names = [*names, *(str(row + background_first) for row in spare)]
        next_id = max(ids, default=0) + 1
        ids += range(next_id, next_id + len(spare))
    rows = tuple(row for row, name in enumerate(names) if name != _UNUSED)
    category_ids = tuple(ids[row] for row in rows)
    are_counted = category_ids == tuple(range(1, len(rows) + 1))
    return Labels(
        tuple(names[row] for row in rows), source, rows, () if are_counted else category_ids
    )


def choose_labels_by_number(rows: int, given: Sequence[str] | None, stored: StoredNames) -> Labels:
    """The same for a head whose first row is a class, unless the names show that it is not.

    That is torchvision's RetinaNet. Its COCO models leave row 0 unused, and DeepForest's do not.
    Each class's category id is its row.
    """
    names = given or next(filter(None, stored.values()), ())
    skips_first = len(names) > 0 and (
        len(names) == rows - 1
        or (len(names) == rows and _is_background(names[0]))
        or (are_coco_names(names) and rows == 1 + COCO_IDS[-1])
    )
    labels = choose_labels(rows - skips_first, given, stored, background_first=skips_first)
    own_rows = tuple(row + skips_first for row in labels.rows)
    return labels._replace(rows=own_rows, category_ids=own_rows)


def _given_names(classes: int, names: Sequence[str]) -> Sequence[str]:
    if len(names) == classes or (are_coco_names(names) and classes == COCO_IDS[-1]):
        return names
    if len(names) != classes + 1:
        raise ModelError(
            f"{len(names)} labels were given, but the model has {classes} classes and a background"
        )
    # Guessing wrongly which name is spare would shift every class by one.
    if len(rest := _without_background(names)) > classes:
        raise ModelError(
            f"there are {len(names)} labels for {classes} classes, but neither the first "
            f"({names[0]}) nor the last is named background. Leave the background's name out."
        )
    return rest


def _stored_names(
    classes: int, stored: StoredNames, background_first: bool
) -> tuple[Sequence[str], str]:
    """A list may be short, since a head that was tuned often keeps its 80 classes."""
    cause = "nothing names them"
    for source, names in stored.items():
        if not names:
            continue
        if len(names) == classes + 1 or (background_first and _is_background(names[0])):
            names = _without_background(names)
        if 0 < len(names) <= classes:
            return names, source
        cause = f"the {len(names)} names {source} do not fit"
    advice = "--labels takes a file of names"
    if classes in (len(COCO_NAMES), COCO_IDS[-1]):
        advice += ", or the word coco if it was trained on COCO"
    return (), f"numbers, since {cause} ({advice})"


def _with_gaps(coco_names: Sequence[str]) -> Sequence[str]:
    by_id = dict(zip(COCO_IDS, coco_names, strict=True))
    return [by_id.get(number, _UNUSED) for number in range(1, COCO_IDS[-1] + 1)]


def _without_background(names: Sequence[str]) -> Sequence[str]:
    if _is_background(names[0]):
        return names[1:]
    return names[:-1] if _is_background(names[-1]) else names


def _is_background(name: str) -> bool:
    return name.strip("_ ").lower() in ("background", "bg", "none")
