"""Which splits an image is in, by the folder's lists and by YOLO's `data.yaml`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from roiserve.training.datasets.file_index import Tree, split_named
from roiserve.training.datasets.text import essential, read_lines
from roiserve.training.datasets.yolo import read_yaml

_SPLIT_NAME = re.compile(r"(?i)(autosplit_)?(train|val|test)[a-z]*([-_]?(dev)?\d*)")
_MAX_DEPTH, _MAX_LIST_BYTES = 32, 256 << 20
_OTHER_TASKS = ("Action", "Layout", "Segmentation")  # VOC's lists for these are of a few images


def listed_splits(tree: Tree, faults: list[str]) -> dict[Path, set[str]]:
    if (
        _SPLIT_NAME.fullmatch(own_name := tree.root.resolve().name)
        and split_named(own_name) == "test"
    ):
        return {image: {"test"} for image in tree.images}
    splits, lists = defaultdict(set), set()
    for path in tree.with_suffix(".txt"):
        split = split_named(path.stem) if _SPLIT_NAME.fullmatch(path.stem) else None
        # `test1.txt` may be the boxes of `test1.jpg`.
        if split and path.parent.name not in _OTHER_TASKS and not tree.find_images(path.stem, path):
            lists.add((path, split))
    for split, path in _named_in_yaml(tree):
        if path.suffix == ".txt":
            lists.add((path, split))
        else:
            splits[path].add(split)
    for path, split in sorted(lists):
        for image in _listed(tree, path, split, faults):
            splits[image].add(split)
    return dict(splits)


def _named_in_yaml(tree: Tree) -> Iterator[tuple[str, Path]]:
    """Images and lists. The paths are from another machine, so the longest ending here counts."""
    for path in tree.with_suffix(".yaml", ".yml"):
        settings = read_yaml(path)
        for split in ("train", "val", "test"):
            entries = settings.get(split) or []
            for entry in dict.fromkeys(
                map(str, [entries] if isinstance(entries, str) else entries)
            ):
                parts = [part for part in re.split(r"[/\\]", entry) if part.strip(".")][
                    -_MAX_DEPTH:
                ]
                endings = (path.parent.joinpath(*parts[start:]) for start in range(len(parts)))
                place = next(filter(os.path.exists, endings), None)
                # A bare `images` is too short an ending to tell one split's from another's.
                if place and (len(parts) == 1 or place != path.parent / "images"):
                    found = [place] if place.is_file() else tree.images_below(place)
                    yield from ((split, one) for one in found)


def _listed(tree: Tree, path: Path, split: str, faults: list[str]) -> Iterator[Path]:
    with essential(path):
        lines = read_lines(path, _MAX_LIST_BYTES)
    missing, named = [], {}
    for line in lines:
        found = tree.find_images(line, path, split)
        if found := found or tree.find_images(line.split()[0], path, split):
            named[id(found)] = found  # many lines may tie on the same many images
        else:
            missing.append(line)
    yield from chain.from_iterable(named.values())
    if missing:
        faults.append(f"{path}: {len(missing)} lines name no photo, such as {missing[0][:60]!r}")
