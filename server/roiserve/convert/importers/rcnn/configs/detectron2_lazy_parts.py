"""The calls that a LazyConfig is made of, and their translation to the keys of a yacs file."""

import re
from typing import Any, Self

from roiserve.convert.importers.rcnn.configs.detectron2 import BATCH_NORMS
from roiserve.convert.importers.rcnn.configs.node import (
    MISSING,
    CodePlaceholder,
    ConfigNode,
    UnsupportedSettingError,
)
from roiserve.convert.importers.rcnn.refusals import RefusalError
from roiserve.convert.importers.rcnn.settings import ImportSettings

# A class goes by any of the modules that export it, which differ from version to version.
_FRAMEWORK_NAME = re.compile(r"(?:detectron2\.(?:modeling|layers|data)|torch\.nn)\.(?:\w+\.)*(\w+)")
_BATCH_NORM_CLASSES = ("BatchNorm2d", "SyncBatchNorm", "NaiveSyncBatchNorm", "FrozenBatchNorm2d")


def short_name(value: Any) -> Any:
    """The name alone of one of Detectron2's classes or functions. Any other keeps its module."""
    if isinstance(value, CodePlaceholder) and value.text.startswith("name:"):
        value = value.text.removeprefix("name:")
    match = _FRAMEWORK_NAME.fullmatch(value) if isinstance(value, str) else None
    return match[1] if match else value


class Call(ConfigNode):
    """A call of one of `targets`. Leaving its `with` block refuses any argument that is unread."""

    def __init__(self, values: Any, path: str, *targets: str, cause: str = "") -> None:
        if isinstance(values, CodePlaceholder) and values.text.startswith("object:"):
            # The file made the object at once, so its attributes stand for the arguments.
            attributes = values.contents if isinstance(values.contents, dict) else {}
            values = attributes | {"_target_": values.text.removeprefix("object:")}
        if not isinstance(values, dict):
            raise UnsupportedSettingError(path, values, cause)
        super().__init__(values, path)
        self.target = short_name(self.required("_target_"))
        if targets and self.target not in targets:
            raise UnsupportedSettingError(self.name("_target_"), self.raw("_target_"), cause)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.require_all_read()

    def required(self, key: str) -> Any:
        """An argument that has no default."""
        if (value := self.raw(key, MISSING)) is MISSING:
            raise RefusalError(
                f"{self.name(key)} is missing", "Pass the config.yaml of its trainer."
            )
        return value

    def call(self, key: str, *targets: str, cause: str = "") -> "Call":
        return Call(self.raw(key), self.name(key), *targets, cause=cause)

    def calls(self, key: str, *targets: str) -> list["Call"]:
        if not isinstance(values := self.required(key), list) or not values:
            raise UnsupportedSettingError(self.name(key), values)
        return [Call(one, f"{self.name(key)}[{i}]", *targets) for i, one in enumerate(values)]


class Translation:
    """The yacs file that says what a LazyConfig says.

    A key in capitals is yacs's. Any other is one of our own settings, for which yacs has no key.
    """

    def __init__(self, settings: ImportSettings) -> None:
        self.settings = settings
        self.spellings: dict[str, str] = {}
        """Each key as the user's file spells it."""
        self._values: dict[str, Any] = {}

    def put(self, key: str, value: Any, spelling: str) -> None:
        """Several arguments may come to one key, if they agree."""
        if self._values.setdefault(key, value) != value:
            cause = f"a value that differs from {self.spellings[key]}"
            raise UnsupportedSettingError(spelling, value, cause)
        self.spellings.setdefault(key, spelling)
        if not key.isupper():
            self.settings.read({key: value})

    def copy(
        self, key: str, call: Call, argument: str, default: Any = MISSING, kind: Any = Any
    ) -> Any:
        """Puts an argument as it is, and returns it. `default` is that of the constructor."""
        value = call.get(argument, call.required(argument) if default is MISSING else default, kind)
        self.put(key, value, call.name(argument))
        return value

    def copy_norm(self, key: str, groups_key: str, call: Call, argument: str, default: str) -> None:
        """Puts a normalisation, which may be a name, a class, a partial or a lambda."""
        norm, spelling = call.raw(argument, default) or "", call.name(argument)
        name, groups = _identify_norm(norm, spelling)
        if name is None:  # only the weights can tell, and only a batch normalisation
            name = "BN"
            self.settings.unreadable[groups_key] = RefusalError(
                f"{spelling} is code, and the weights show that it is no batch normalisation",
                "If it is GroupNorm with 32 groups, write GN there.",
            )
            self.settings.hints.append(
                f"{spelling} is code, and is taken for batch normalisation with the usual epsilon."
            )
        self.put(key, name, spelling)
        if groups:
            self.put(groups_key, groups, spelling)

    def yacs_values(self) -> dict[str, Any]:
        root: dict[str, Any] = {}
        for key in filter(str.isupper, self._values):
            *sections, name = key.split(".")
            holder = root
            for section in sections:
                holder = holder.setdefault(section, {})
            holder[name] = self._values[key]
        return root


def _identify_norm(norm: Any, spelling: str) -> tuple[Any, int]:
    """Its name in yacs, or None if its code is not in the file; and any number of groups."""
    if not isinstance(norm, CodePlaceholder):
        return "BN" if norm in BATCH_NORMS else norm, 32 if norm == "GN" else 0
    if norm.text.endswith("<lambda>"):
        return None, 0
    layer, arguments, options = norm, [], {}
    match norm.text, norm.contents:
        case "object/apply:functools.partial", {"state": [function, list(given), dict(named), _]}:
            layer, arguments, options = function, given, named
    keywords = ConfigNode(options, spelling)
    keywords.require("eps", 1e-5)
    keywords.ignore("momentum", "stats_mode")
    keywords.require_all_read()
    match short_name(layer), arguments:
        case "GroupNorm", [int(groups)] if groups > 0:
            return "GN", groups
        case name, [] if name in _BATCH_NORM_CLASSES:
            return "BN", 0
    raise UnsupportedSettingError(spelling, short_name(layer), "this normalisation")
