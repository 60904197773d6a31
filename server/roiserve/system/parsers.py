"""Reads the JSON, YAML and XML that users write, within limits that no real file comes near.

Each parser gets the file's bytes, and so knows its own format's encodings.
"""

import json
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml
from lxml import etree

MAX_SETTINGS_BYTES = 2 << 20
MAX_TEXT_BYTES = 16 << 20
"""For one image's XML, and for a list of names."""
_MAX_YAML_VALUES, _MAX_YAML_DEPTH = 100_000, 64
_CHARACTERS_PER_VALUE = 64  # a longer text counts as several values


def read_bounded(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> bytes:
    """A file's bytes. Raises `ValueError` if there are more than its kind of file ever has."""
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than the limit of {max_bytes >> 20} MiB")
    return data


def parse_json(data: bytes) -> Any:
    """Raises `ValueError` with the cause."""
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse_yaml(data: bytes, loader: type[yaml.BaseLoader | yaml.SafeLoader]) -> Any:
    """Raises `ValueError` with the cause."""
    try:
        _check_expanded_size(data)
        return yaml.load(data, loader)
    except yaml.YAMLError as error:
        raise ValueError(error) from None


def _check_expanded_size(data: bytes) -> None:
    """Counts each alias as all that it stands for, since ten nested ones can stand for billions."""
    total = 0
    sizes: dict[str | None, int] = {}  # by anchor
    # Each one's anchor, and the total before it.
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, yaml.BaseLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise ValueError("an alias in it stands for a value that contains it")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = total - before
        if len(open_collections) > _MAX_YAML_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_YAML_DEPTH} deep")
        if total > _MAX_YAML_VALUES:
            raise ValueError(f"with its aliases, it holds more than {_MAX_YAML_VALUES:,} values")


def parse_xml(data: bytes) -> ElementTree.Element:
    """The root element. Raises `ValueError` for entities, with which a small file can be huge."""
    if b"<!ENTITY" in data.replace(b"\0", b""):  # UTF-16 spreads it out
        raise ValueError("it declares XML entities")
    # The standard library's parser knows no multi-byte encoding, such as GB2312 or Shift JIS.
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root: ElementTree.Element = etree.fromstring(data, parser)
    except etree.XMLSyntaxError as error:
        raise ElementTree.ParseError(error.msg) from None
    return root
