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
_Trait = Callable[..., object]
_SPLITS = {
    "test": r"test(ing|set|dev|s)?",
    "trainval": r"trainval",
    "val": r"val(id|idation|idate|set)?|eval",
    "train": r"train(ing|set)?",
}


def split_named(name: str) -> str | None:
    """The split that a name such as `instances_val2017` or `obj_Test_data` stands for."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = ["trainval"] if {"train", "val"} <= set(words) and "test" not in words else words
    return next((s for s, p in _SPLITS.items() if any(re.fullmatch(p, w) for w in words)), None)


class _Group:
    """Images that a name could mean.

    It sorts them by a trait only once, so narrowing it down is quick however many there are.
    """

    def __init__(self) -> None:
        self.images: list[Path] = []
        self._by_trait: dict[Hashable, dict[object, _Group]] = {}

    def having(self, trait: _Trait, value: object, *arguments: int) -> "_Group | None":
        """Those for which `trait(image, *arguments)` is `value`, if there are any."""
        key = (trait, *arguments)
        if key not in self._by_trait:
            self._by_trait[key] = defaultdict(_Group)
            for image in self.images:
                self._by_trait[key][trait(image, *arguments)].images.append(image)
        return self._by_trait[key].get(value)

    def sharing_most(self, trait: _Trait, values: Sequence[str]) -> "_Group":
        """Those that have the longest run of these values, from the first on."""
        group = self
        for index, value in enumerate(values):
            if len(group.images) < 2 or not (narrower := group.having(trait, value, index)):
                break
            group = narrower
        return group


class Tree:
    """Every file below a root, with the images indexed by their names."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise DataError(f"{root} is not a folder")
        self.root = root
        self._files = sorted(_walk(root))
        images = self.with_suffix(*IMAGE_SUFFIXES)
        self.masks = _masks_among(images)
        """Each image that numbers an image's objects, with the stem of that image's name."""
        self.images = [one for one in images if one not in self.masks]
        self._splits: dict[Path, str | None] = {}
        self._by_stem: dict[str, _Group] = defaultdict(_Group)
        for image in self.images:
            self._by_stem[_folded(image.stem)].images.append(image)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self._files if path.suffix.lower() in suffixes]

    def images_below(self, folder: Path) -> list[Path]:
        def start_of(image: Path) -> tuple[str, ...]:
            return image.parts[: len(folder.parts)]

        first = bisect_left(self.images, folder.parts, key=start_of)
        return self.images[first : bisect_right(self.images, folder.parts, key=start_of)]

    def split_of(self, path: Path) -> str | None:
        """By the folders below the root. A test folder outranks any other."""
        folder = path.parent
        if folder not in self._splits:
            found = {split_named(name) for name in folder.relative_to(self.root).parts}
            self._splits[folder] = next((split for split in _SPLITS if split in found), None)
        return self._splits[folder]

    def find_images(self, name: str, near: Path, split: str | None = None) -> list[Path]:
        """The images that best fit a name from the file `near`. More than one is a tie.

        A path that fits whole decides first. Then come the split, as many of the name's folders as
        fit, nearness, the suffix, and a usual folder.
        """
        *folders, file = re.split(r"[/\\]", _folded(name))
        stem, suffix = os.path.splitext(file)  # noqa: PTH122 - `Path` refuses some names
        group = self._by_stem.get(stem if suffix in IMAGE_SUFFIXES else file, _Group())
        if len(group.images) > 1:
            by_path = group.sharing_most(_folder_from_end, folders[::-1])
            own = [_folder_from_end(by_path.images[0], index) for index in range(len(folders))]
            group = by_path if own == folders[::-1] else group
            group = group.having(self.split_of, split or self.split_of(near)) or group
            group = group.sharing_most(_folder_from_end, folders[::-1])
            group = group.sharing_most(_part, near.parts)
            group = group.having(_suffix, suffix) or group
            group = group.having(_is_in_image_folder, True) or group
        return group.images


def _masks_among(images: Sequence[Path]) -> dict[Path, str]:
    """VOC's have a folder of their own. Penn-Fudan's are PNGs that add to an image's name."""
    stems, masks = {one.stem for one in images}, {}
    for one in images:
        stem = one.stem.removesuffix(_MASK_ENDING)
        has_images_name = stem != one.stem and stem in stems and one.suffix.lower() == ".png"
        if OBJECT_MASKS in one.parts:
            masks[one] = one.stem
        elif has_images_name:
            masks[one] = stem
    return masks


def _folder_from_end(image: Path, index: int) -> str | None:
    folders = image.parts[-2::-1]
    return _folded(folders[index]) if index < len(folders) else None


def _part(image: Path, index: int) -> str | None:
    return image.parts[index] if index < len(image.parts) else None


def _suffix(image: Path) -> str:
    return image.suffix.lower()


def _is_in_image_folder(image: Path) -> bool:
    return image.parent.name in IMAGE_FOLDERS


def _folded(name: str) -> str:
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
