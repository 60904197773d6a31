"""A configuration that remembers which of its keys have been dealt with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from roiserve.convert.importers.rcnn.refusals import (
    KEEP_OR_RETRAIN,
    RefusalError,
    UnsupportedBackboneError,
)
from roiserve.convert.importers.rcnn.settings import ImportSettings, flag_for
from roiserve.core.errors import quoted

_Value = TypeVar("_Value")
NonEmptyFloats = Annotated[list[float], Field(min_length=1)]
NonEmptyNames = Annotated[list[str], Field(min_length=1)]
MISSING = object()
"""Stands for the value of a part whose absence is the fault."""


@dataclass(frozen=True)
class CodePlaceholder:
    """Stands for a value that only running the configuration could give."""

    text: str
    contents: Any = field(default=None, compare=False, repr=False)
    """The plain values under a Python tag in YAML, such as an object's attributes."""


class UnsupportedSettingError(RefusalError):
    """A setting that would change the answers, and that we cannot honour."""

    next_step = (
        "If the model can do without it, change it in a copy of the configuration, name that after "
        f"the checkpoint, and measure the loss with `roiserve eval`. Otherwise {KEEP_OR_RETRAIN}."
    )

    def __init__(self, key: str, value: Any, cause: str = "") -> None:
        self.key, self.value, self.cause = key, value, cause
        if value is MISSING:
            super().__init__(f"{cause} is not supported ({key} is missing)")
        elif isinstance(value, CodePlaceholder):
            super().__init__(
                f"{key} is {quoted(value.text)}, which is code", "Write its value there."
            )
        elif cause:
            super().__init__(f"{cause} is not supported ({key} is {value!a:.100})")
        else:
            super().__init__(f"{key} is {value!a:.100}, which is not supported")


class ConfigNode:
    """One dictionary of a configuration. Each of its keys is to be read, required or ignored."""

    def __init__(
        self, values: Any, path: str = "", spellings: Mapping[str, str] | None = None
    ) -> None:
        """If `values` were translated, `spellings` has the user's own name for each full key."""
        if not isinstance(values, Mapping):
            raise UnsupportedSettingError(path or "the configuration", values)
        self._values, self.path, self._spellings = values, path, spellings or {}
        self._seen: set[str] = set()
        self._children: list[ConfigNode] = []

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def name(self, key: object) -> str:
        """A key's full name, for a message."""
        plain = key if isinstance(key, str) and key.isprintable() else ascii(key)
        full = f"{self.path}.{plain}" if self.path else plain
        return self._spellings.get(full, full)

    def raw(self, key: str, default: Any = None) -> Any:
        self._seen.add(key)
        return self._values.get(key, default)

    def get(self, key: str, default: _Value, kind: Any = None) -> _Value:
        """A value of type `kind`, which is by default that of `default`."""
        value = self.raw(key, default)
        try:
            checked: _Value = TypeAdapter(kind or type(default)).validate_python(value)
        except ValidationError:
            raise UnsupportedSettingError(self.name(key), value) from None
        return checked

    def first_alias(self, *keys: str) -> str:
        """The first of a setting's names that is here. The others then count for nothing."""
        self._seen.update(keys)
        return next((key for key in keys if key in self), keys[0])

    def require(self, key: str, *allowed: Any, cause: str = "") -> Any:
        """A value that must be one of `allowed`, the first of which is the source's default."""
        value = self.raw(key, allowed[0])
        if (list(value) if isinstance(value, tuple) else value) not in allowed:
            raise UnsupportedSettingError(self.name(key), value, cause)
        return value

    def ignore(self, *patterns: str) -> None:
        """Passes over keys that cannot change the answers, or that the weights' shapes repeat."""
        for key in self._values:
            if any(fnmatchcase(str(key), pattern) for pattern in patterns):
                self._seen.add(key)

    def child(self, key: str) -> "ConfigNode":
        """The dictionary under a key. A missing one is empty."""
        self._children.append(ConfigNode(self.raw(key) or {}, self.name(key), self._spellings))
        return self._children[-1]

    def children(self, key: str) -> list["ConfigNode"]:
        """The dictionaries in a list, or the one that stands in its place."""
        if not isinstance(values := self.raw(key), list | tuple):
            return [self.child(key)]
        nodes = [ConfigNode(one, f"{self.name(key)}[{index}]") for index, one in enumerate(values)]
        self._children += nodes
        return nodes

    def unread(self) -> Iterator[tuple[str, Any]]:
        """The full name and value of each key, here or below, that nothing has dealt with."""
        for key, value in self._values.items():
            if key not in self._seen and value is not None:
                yield self.name(key), value
        for child in self._children:
            yield from child.unread()

    def require_all_read(self) -> None:
        for name, value in self.unread():
            raise UnsupportedSettingError(name, value)


@contextmanager
def optional_head(settings: ImportSettings, head: str) -> Iterator[None]:
    """Reads an instance head's settings. An unsupported one is noted, for `--boxes-only`."""
    try:
        yield
    except UnsupportedSettingError as error:
        settings.unsupported.setdefault(head, error.reason)


@contextmanager
def exportable_backbone() -> Iterator[None]:
    """Reads a backbone's settings. An unsupported one means that its source must export it."""
    try:
        yield
    except UnsupportedSettingError as error:
        refusal = UnsupportedBackboneError(error.reason)
        if error.next_step != UnsupportedSettingError.next_step:  # a flag would do too
            refusal.next_step = f"{error.next_step} {refusal.next_step}"
        raise refusal from error


@contextmanager
def overridable_by_flags(settings: ImportSettings, *names: str) -> Iterator[None]:
    """Reads settings that flags can give. With those flags, an unsupported value does no harm."""
    try:
        yield
    except UnsupportedSettingError as error:
        flags = " and ".join(dict.fromkeys(map(flag_for, names)))
        if not all(map(settings.is_given, names)):
            error.next_step = f"To use another value in its place, pass {flags}."
            raise
        settings.warnings.append(f"{error.key} is set aside for {flags}")


def merge_configs(base: Any, changes: Any) -> Any:
    """`base` with `changes` laid over it, key by key. MMDetection's `_delete_` starts afresh."""
    if not isinstance(changes, Mapping):
        return changes
    if isinstance(base, list) and changes and all(str(key).isdecimal() for key in changes):
        by_index = {int(key): value for key, value in changes.items()}
        return [merge_configs(x, by_index[i]) if i in by_index else x for i, x in enumerate(base)]
    start = base if isinstance(base, Mapping) and not changes.get("_delete_") else {}
    own = {key: merge_configs(start.get(key), x) for key, x in changes.items() if key != "_delete_"}
    return {**start, **own}
