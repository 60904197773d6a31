"""Loads a configuration file, with the files that it builds on, as plain dictionaries."""

import ast
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from roiserve.convert.importers.rcnn.configs.node import CodePlaceholder, merge_configs
from roiserve.convert.importers.rcnn.configs.python_config import PythonConfig
from roiserve.convert.importers.rcnn.refusals import default_next_step
from roiserve.convert.importers.rcnn.settings import octave_sizes
from roiserve.core.errors import ModelError, quoted
from roiserve.system.parsers import parse_yaml, read_bounded

SUFFIXES = (".yaml", ".yml", ".py", ".json")
_MAX_FILES = 100
# Older trainers stored each file's path, and then its text, with the bases first.
_PATH_LINE = re.compile(r"^(?:(?:/|[A-Za-z]:\\).*|[\w./\\+-]+)\.py\r?$", re.MULTILINE)
_OCTAVE_SIZES = re.compile(
    re.escape("[[x,x*2**(1.0/3),x*2**(2.0/3)]forxin[") + r"(\d{1,5}(?:,\d{1,5})*)\]\]"
)


class _Loader(yaml.SafeLoader):
    """Reads YAML whose Python tags become placeholders. Only tuples are built."""


def _construct_tuple(loader: _Loader, node: Any) -> list[Any]:
    return loader.construct_sequence(node, deep=True)


def _construct_eval(loader: _Loader, node: Any) -> Any:
    """Knows the one expression in Detectron2's zoo, which gives RetinaNet's anchor sizes."""
    arguments = loader.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else []
    if not (match := _OCTAVE_SIZES.fullmatch("".join(map(str, arguments)).replace(" ", ""))):
        return CodePlaceholder("object/apply:eval")
    return octave_sizes([int(base) for base in match[1].split(",")])


def _construct_placeholder(loader: _Loader, suffix: str, node: Any) -> CodePlaceholder:
    if isinstance(node, yaml.MappingNode):
        return CodePlaceholder(suffix, loader.construct_mapping(node, deep=True))
    is_list = isinstance(node, yaml.SequenceNode)
    return CodePlaceholder(suffix, loader.construct_sequence(node, deep=True) if is_list else None)


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _construct_tuple)
_Loader.add_constructor("tag:yaml.org,2002:python/object/apply:eval", _construct_eval)
_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _construct_placeholder)


def load_config(path: Path) -> dict[str, Any]:
    """Reads Detectron2's YAML, or MMDetection's Python."""
    with default_next_step(
        "Name the whole, plain copy that the trainer writes beside its checkpoints."
    ):
        return _load(path, files_read=itertools.count(1))


def _load(path: Path, files_read: Iterator[int]) -> dict[str, Any]:
    if next(files_read) > _MAX_FILES:
        raise ModelError(f"{path} is its own base, or one of more than {_MAX_FILES} bases")
    try:
        if path.suffix.lower() == ".py":
            python = PythonConfig(read_bounded(path))
            return python.evaluate(_load_bases(path, python.bases, files_read))
        values = _parse_yaml(read_bounded(path))
        base = values.pop("_BASE_", None)
        inherited = _load_bases(path, [base] if base else [], files_read)
        return dict(merge_configs(inherited, values))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def parse_stored_config(text: str) -> dict[str, Any]:
    """Reads the configuration in an MMDetection checkpoint. Raises `ModelError` if it cannot."""
    values: dict[str, Any] = {}
    try:
        for part in _PATH_LINE.split(text):
            python = PythonConfig(part)
            if python.bases and not values:
                raise ValueError(f"it builds on {quoted(python.bases[0])}, which is not in it")
            values = python.evaluate(values)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise ModelError(str(error)) from None
    return values


def _load_bases(path: Path, names: list[str], files_read: Iterator[int]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name in map(str, names):
        base = path.parent / Path(name).expanduser()
        if not base.is_file():
            raise ValueError(f"it builds on {quoted(name)}, which is not there")
        values |= _load(base, files_read)
    return values


def _parse_yaml(data: bytes) -> dict[str, Any]:
    values = parse_yaml(data, _Loader)
    if not isinstance(values, dict):
        raise ValueError("it holds no settings")
    return dict(_with_literals(values))


def _with_literals(value: Any) -> Any:
    """Detectron2 reads text that looks like a Python literal, such as "(1, 2)", as that literal."""
    if isinstance(value, dict):
        return {key: _with_literals(inner) for key, inner in value.items()}
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (SyntaxError, ValueError, TypeError):
        return value
