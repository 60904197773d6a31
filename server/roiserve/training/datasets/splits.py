"""Which splits an image is in, by the folder's lists and by YOLO's `data.yaml`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from roiserve.training.datasets.file_index import FileTree, parse_split
from roiserve.training.datasets.text import fail_if_unreadable, read_lines
from roiserve.training.datasets.yolo import read_yaml

_SPLIT_NAME = re.compile(r"(?i)(autosplit_)?(train|val|test)[a-z]*([-_]?(dev)?\d*)")
_MAX_DEPTH, _MAX_LIST_BYTES = 32, 256 << 20
_OTHER_TASKS = ("Action", "Layout", "Segmentation")  # VOC's lists for these are of a few images


def listed_splits(tree: FileTree, warnings: list[str]) -> dict[Path, set[str]]:
    """Each listed image's splits. A root that is itself named as a test split has no others."""
    root_name = tree.root.resolve().name
    if _SPLIT_NAME.fullmatch(root_name) and parse_split(root_name) == "test":
        return {image: {"test"} for image in tree.images}
    splits, lists = defaultdict(set), set()
    for path in tree.with_suffix(".txt"):
        split = parse_split(path.stem) if _SPLIT_NAME.fullmatch(path.stem) else None
        # `test1.txt` may be the boxes of `test1.jpg`.
        if split and path.parent.name not in _OTHER_TASKS and not tree.find_images(path.stem, path):
            lists.add((path, split))
    for split, path in _yaml_splits(tree):
        if path.suffix == ".txt":
            lists.add((path, split))
        else:
            splits[path].add(split)
    for path, split in sorted(lists):
        for image in _read_list(tree, path, split, warnings):
            splits[image].add(split)
    return dict(splits)


def _yaml_splits(tree: FileTree) -> Iterator[tuple[str, Path]]:
    """Images and lists. The paths are from another machine, so the longest ending here counts."""
    for path in tree.with_suffix(".yaml", ".yml"):
        settings = read_yaml(path)
        for split in ("train", "val", "test"):
            entries = settings.get(split) or []
            entries = [entries] if isinstance(entries, str) else entries
            for entry in dict.fromkeys(map(str, entries)):
                parts = [part for part in re.split(r"[/\\]", entry) if part.strip(".")]
                parts = parts[-_MAX_DEPTH:]
                endings = (path.parent.joinpath(*parts[start:]) for start in range(len(parts)))
                target = next(filter(os.path.exists, endings), None)
                # A bare `images` is too short an ending to tell one split's from another's.
                if target and (len(parts) == 1 or target != path.parent / "images"):
                    files = [target] if target.is_file() else tree.images_below(target)
                    yield from ((split, file) for file in files)


def _read_list(tree: FileTree, path: Path, split: str, warnings: list[str]) -> Iterator[Path]:
    with fail_if_unreadable(path):
        lines = read_lines(path, _MAX_LIST_BYTES)
    missing, named = [], {}
    for line in lines:
        images = tree.find_images(line, path, split)
        if images := images or tree.find_images(line.split()[0], path, split):
            named[id(images)] = images  # many lines may tie on the same many images
        else:
            missing.append(line)
    yield from chain.from_iterable(named.values())
    if missing:
        warnings.append(f"{path}: {len(missing)} lines name no photo, such as {missing[0][:60]!r}")
