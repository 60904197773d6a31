"""Reads a request's options, by their names, from a message or from text and JSON."""

from collections.abc import Callable, Mapping
from typing import Any

from google.protobuf.message import Message
from pydantic import ConfigDict, TypeAdapter, ValidationError

from roiserve.core.errors import RequestError
from roiserve.core.requests import Options
from roiserve.spec import describe_validation_error
from roiserve_common.proto import messages
from roiserve_common.thresholds import parse_min_scores, split_min_scores

_INTERNAL_OPTIONS = ("class_min_scores", "queue_timeout", "polygons")
OPTION_NAMES = tuple(name for name in Options._fields if name not in _INTERNAL_OPTIONS)
"""The options that a caller may name, where the protocol has no message for them."""
_OPTIONS_ADAPTER = TypeAdapter(Options, config=ConfigDict(allow_inf_nan=False))
_DEFAULTS = Options()
_NUMBER_LISTS = ("bands", "range")
_MAX_NUMBERS = 4  # one more than is ever valid, so that the model's check refuses the list
# A message's own containers would keep all of it alive, with its image.
_PLAIN_TYPES: Mapping[str, Callable[[Any], Any]] = {
    "labels": frozenset,
    "class_min_scores": dict,
    **dict.fromkeys(_NUMBER_LISTS, lambda numbers: tuple(numbers[:_MAX_NUMBERS])),
}
_MESSAGE_FIELDS = [
    (field.name, field.has_presence)
    for field in messages.DetectRequest.DESCRIPTOR.fields
    if field.name in Options._fields
]


def read_message_options(message: Message) -> Options:
    """The options that a `DetectRequest` sets."""
    fields = {}
    for name, has_presence in _MESSAGE_FIELDS:  # `ListFields` would copy the image
        value = getattr(message, name)
        if message.HasField(name) if has_presence else value:
            fields[name] = _PLAIN_TYPES[name](value) if name in _PLAIN_TYPES else value
    return Options(**fields)


def parse_options(values: Mapping[str, Any]) -> Options:
    """Converts values that may be text. The model checks their ranges later.

    `min_score` is a number, a mapping from labels to numbers, or a list of texts such as "cat:0.3".
    """
    fields = {name: value for name, value in values.items() if value is not None}
    if not fields:
        return _DEFAULTS
    for name in _NUMBER_LISTS:
        if isinstance(text := fields.get(name), str):
            fields[name] = text.split(",", _MAX_NUMBERS)
    thresholds = fields.get("min_score")
    if isinstance(thresholds, list):
        try:
            thresholds = parse_min_scores(map(str, thresholds))
        except ValueError as error:
            raise RequestError(f"min_score: {error}") from None
    if isinstance(thresholds, dict):
        default, by_class = split_min_scores(thresholds)
        fields |= {"min_score": default, "class_min_scores": by_class}
    try:
        return _OPTIONS_ADAPTER.validate_python({"class_min_scores": {}, **fields})
    except ValidationError as error:
        raise RequestError(describe_validation_error(error)) from None
