"""Parses protobuf messages, and refuses those that would take far more memory than their bytes."""

from typing import TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from roiserve.core.errors import RequestError
from roiserve.core.requests import MAX_FIELDS, MAX_NON_IMAGE_BYTES

_Message = TypeVar("_Message", bound=Message)
_MAX_UNCHECKED_BYTES = 1 << 18
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def parse(message_type: type[_Message], data: bytes) -> _Message:
    try:
        if len(data) > _MAX_UNCHECKED_BYTES:
            _require_within_limits(message_type, data)
        return message_type.FromString(data)
    except (DecodeError, LookupError):
        raise RequestError(f"the message is not a valid {message_type.DESCRIPTOR.name}") from None


def _require_within_limits(message_type: type[Message], data: bytes) -> None:
    """Only fields of type `bytes` may be large. They hold the images, and cost no more parsed."""
    fields, other_bytes, spans = 0, len(data), [(message_type.DESCRIPTOR, 0, len(data))]
    while spans:
        descriptor, offset, end = spans.pop()
        while offset < end:
            if (fields := fields + 1) > MAX_FIELDS:
                raise RequestError(f"the message has more than {MAX_FIELDS:,} fields")
            tag, offset = _read_varint(data, offset)
            if tag & 7 == _VARINT:
                offset = _read_varint(data, offset)[1]
            elif tag & 7 == _DELIMITED:
                length, start = _read_varint(data, offset)
                offset, field = (
                    start + length,
                    descriptor.fields_by_number.get(min(tag >> 3, 0xFFFF)),
                )
                if field and field.message_type:
                    spans.append((field.message_type, start, offset))
                elif field and field.type == FieldDescriptor.TYPE_BYTES:
                    other_bytes -= length
            else:
                offset += _FIXED_BYTES[tag & 7]
        if offset > end:
            raise DecodeError
    if other_bytes > MAX_NON_IMAGE_BYTES:
        raise RequestError(
            f"the message has more than {MAX_NON_IMAGE_BYTES:,} bytes of numbers and text; "
            "an image must be sent as bytes"
        )


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Reads the varint that starts at `offset`. Returns its value, and where it ends."""
    number = 0
    for index in range(10):
        number |= (data[offset + index] & 0x7F) << 7 * index
        if data[offset + index] < 0x80:
            return number, offset + index + 1
    raise DecodeError
