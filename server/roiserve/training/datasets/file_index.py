"""The files of a labelled folder. Annotations name their images by paths from other machines."""

import os
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

from roiserve.core.errors import DataError
from roiserve_common.image_files import IMAGE_SUFFIXES

IMAGE_FOLDERS = {"images": "labels", "Images": "Labels", "JPEGImages": "labels"}
"""The usual names, each with that of the folder where YOLO's labels then lie."""
OBJECT_MASKS, CLASS_MASKS = "SegmentationObject", "SegmentationClass"
_MASK_ENDING = "_mask"
_KeyFunction = Callable[..., object]
_SPLITS = {
    "test": r"test(ing|set|dev|s)?",
    "trainval": r"trainval",
    "val": r"val(id|idation|idate|set)?|eval",
    "train": r"train(ing|set)?",
}


def parse_split(name: str) -> str | None:
    """The split that a name such as `instances_val2017` or `obj_Test_data` stands for."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = ["trainval"] if {"train", "val"} <= set(words) and "test" not in words else words
    return next((s for s, p in _SPLITS.items() if any(re.fullmatch(p, w) for w in words)), None)


class _Candidates:
    """Images that a name could mean.

    It sorts them by a key only once, so narrowing it down is quick however many there are.
    """

    def __init__(self) -> None:
        self.images: list[Path] = []
        self._by_key: dict[Hashable, dict[object, _Candidates]] = {}

    def where(self, key_fn: _KeyFunction, value: object, *arguments: int) -> "_Candidates | None":
        """Those for which `key_fn(image, *arguments)` is `value`, if there are any."""
        key = (key_fn, *arguments)
        if key not in self._by_key:
            self._by_key[key] = defaultdict(_Candidates)
            for image in self.images:
                self._by_key[key][key_fn(image, *arguments)].images.append(image)
        return self._by_key[key].get(value)

    def longest_match(self, key_fn: _KeyFunction, values: Sequence[str]) -> "_Candidates":
        """Those that have the longest run of these values, from the first on."""
        group = self
        for index, value in enumerate(values):
            if len(group.images) < 2 or not (narrower := group.where(key_fn, value, index)):
                break
            group = narrower
        return group


class FileTree:
    """Every file below a root, with the images indexed by their names."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise DataError(f"{root} is not a folder")
        self.root = root
        self._files = sorted(_walk(root))
        images = self.with_suffix(*IMAGE_SUFFIXES)
        self.masks = _find_masks(images)
        """Each image that numbers an image's objects, with the stem of that image's name."""
        self.images = [image for image in images if image not in self.masks]
        self._splits: dict[Path, str | None] = {}
        self._by_stem: dict[str, _Candidates] = defaultdict(_Candidates)
        for image in self.images:
            self._by_stem[_normalise(image.stem)].images.append(image)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self._files if path.suffix.lower() in suffixes]

    def images_below(self, folder: Path) -> list[Path]:
        def start_of(image: Path) -> tuple[str, ...]:
            return image.parts[: len(folder.parts)]

        first = bisect_left(self.images, folder.parts, key=start_of)
        return self.images[first : bisect_right(self.images, folder.parts, key=start_of)]

    def folder_split(self, path: Path) -> str | None:
        """By the folders below the root. A test folder outranks any other."""
        folder = path.parent
        if folder not in self._splits:
            splits = {parse_split(name) for name in folder.relative_to(self.root).parts}
            self._splits[folder] = next((split for split in _SPLITS if split in splits), None)
        return self._splits[folder]

    def find_images(self, name: str, near: Path, split: str | None = None) -> list[Path]:
        """The images that best fit a name from the file `near`. More than one is a tie.

        A path that fits whole decides first. Then come the split, as many of the name's folders as
        fit, nearness, the suffix, and a usual folder.
        """
        *folders, file = re.split(r"[/\\]", _normalise(name))
        stem, suffix = os.path.splitext(file)  # noqa: PTH122 - `Path` refuses some names
        group = self._by_stem.get(stem if suffix in IMAGE_SUFFIXES else file, _Candidates())
        if len(group.images) > 1:
            by_path = group.longest_match(_folder_from_end, folders[::-1])
            matched = [_folder_from_end(by_path.images[0], index) for index in range(len(folders))]
            group = by_path if matched == folders[::-1] else group
            group = group.where(self.folder_split, split or self.folder_split(near)) or group
            group = group.longest_match(_folder_from_end, folders[::-1])
            group = group.longest_match(_part, near.parts)
            group = group.where(_suffix, suffix) or group
            group = group.where(_is_in_image_folder, True) or group
        return group.images


def _find_masks(images: Sequence[Path]) -> dict[Path, str]:
    """VOC's have a folder of their own. Penn-Fudan's are PNGs that add to an image's name."""
    stems, masks = {image.stem for image in images}, {}
    for image in images:
        stem = image.stem.removesuffix(_MASK_ENDING)
        has_images_name = stem != image.stem and stem in stems and image.suffix.lower() == ".png"
        if OBJECT_MASKS in image.parts:
            masks[image] = image.stem
        elif has_images_name:
            masks[image] = stem
    return masks


def _folder_from_end(image: Path, index: int) -> str | None:
    folders = image.parts[-2::-1]
    return _normalise(folders[index]) if index < len(folders) else None


def _part(image: Path, index: int) -> str | None:
    return image.parts[index] if index < len(image.parts) else None


def _suffix(image: Path) -> str:
    return image.suffix.lower()


def _is_in_image_folder(image: Path) -> bool:
    return image.parent.name in IMAGE_FOLDERS


def _normalise(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def _walk(root: Path) -> Iterator[Path]:
    """Leaves out hidden files, and the class masks and drawings that have their images' names."""
    for folder, folders, files in os.walk(root, followlinks=True):
        here = Path(folder).resolve()
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX", CLASS_MASKS))
            and (name == OBJECT_MASKS or not name.startswith(OBJECT_MASKS))
            and name not in ("Visualization", "AnnotationsVisualization")  # labelme's
            and not here.is_relative_to(Path(folder, name).resolve())  # a link that loops
        ]
        paths = (Path(folder, name) for name in files if not name.startswith("."))
        yield from (path for path in paths if not path.is_fifo())  # reading one would never end
