"""Which splits a photo is in, by the folder's lists and by YOLO's `data.yaml`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from roiserve.training.datasets.tree import Tree, read_lines, split_named
from roiserve.training.datasets.yolo import read_yaml

_SPLIT_NAME = re.compile(r"(?i)(autosplit_)?(train|val|test)[a-z]*([-_]?(dev)?\d*)")
_OTHER_TASKS = ("Action", "Layout", "Segmentation")  # VOC's lists for these are of a few photos


def listed_splits(tree: Tree, faults: list[str]) -> dict[Path, set[str]]:
    if (
        _SPLIT_NAME.fullmatch(own_name := tree.root.resolve().name)
        and split_named(own_name) == "test"
    ):
        return {photo: {"test"} for photo in tree.photos}
    splits, lists = defaultdict(set), set()
    for path in tree.with_suffix(".txt"):
        split = split_named(path.stem) if _SPLIT_NAME.fullmatch(path.stem) else None
        # `test1.txt` may be the boxes of `test1.jpg`.
        if split and path.parent.name not in _OTHER_TASKS and not tree.find_photos(path.stem, path):
            lists.add((path, split))
    for split, path in _named_in_yaml(tree):
        if path.suffix == ".txt":
            lists.add((path, split))
        else:
            splits[path].add(split)
    for path, split in sorted(lists):
        for photo in _listed(tree, path, split, faults):
            splits[photo].add(split)
    return dict(splits)


def _named_in_yaml(tree: Tree) -> Iterator[tuple[str, Path]]:
    """Photos and lists. The paths are from another machine, so the longest ending here counts."""
    for path in tree.with_suffix(".yaml", ".yml"):
        settings = read_yaml(path)
        for split in ("train", "val", "test"):
            entries = settings.get(split) or []
            for entry in [entries] if isinstance(entries, str) else entries:
                parts = [part for part in re.split(r"[/\\]", str(entry)) if part.strip(".")]
                endings = (path.parent.joinpath(*parts[start:]) for start in range(len(parts)))
                place = next(filter(Path.exists, endings), None)
                # A bare `images` is too short an ending to tell one split's from another's.
                if place and (len(parts) == 1 or place != path.parent / "images"):
                    found = (one for one in tree.photos if one.is_relative_to(place))
                    yield from ((split, one) for one in ([place] if place.is_file() else found))


def _listed(tree: Tree, path: Path, split: str, faults: list[str]) -> Iterator[Path]:
    missing = []
    for line in read_lines(path):
        found = tree.find_photos(line, path, split) or tree.find_photos(
            line.split()[0], path, split
        )
        yield from found
        missing += [] if found else [line]
    if missing:
        faults.append(f"{path}: {len(missing)} lines name no photo, such as {missing[0][:60]!r}")
