"""Reads a JSON body with an image in base64, at a bounded cost in memory and in the loop's time.

Only the image may be long. It is cut out before the JSON is parsed, and decoded in short steps.
"""

import asyncio
import binascii
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from roiserve.core.errors import RequestError
from roiserve.core.requests import MAX_FIELDS, MAX_NON_IMAGE_BYTES
from roiserve.spec import describe_validation_error

_Message = TypeVar("_Message")
_STEP_BYTES = 1 << 18
_LONGEST_ESCAPE = len(r"\u002B")
_PLACEHOLDER = secrets.token_hex()  # stands for the string that was cut out
_TOO_LARGE = (
    f"the JSON has more than {MAX_FIELDS:,} values or {MAX_NON_IMAGE_BYTES:,} bytes beside its "
    "image, which must be one file in base64"
)


async def read_json(
    text: bytes,
    validate: Callable[[bytes], _Message],
    find_image: Callable[[_Message], str | None] = lambda _: None,
) -> tuple[_Message, bytes | None]:
    """The message that `validate` makes, and the file in the string that `find_image` gives."""
    if len(text) <= 2 * MAX_NON_IMAGE_BYTES:
        message = _parse(text, validate)
        encoded = find_image(message)
        return message, None if encoded is None else await _decode_base64([encoded])

    # The image is over half of the text, so it covers the middle. Base64 has no quotes.
    start, end = text.rfind(b'"', 0, len(text) // 2) + 1, text.find(b'"', len(text) // 2)
    is_rest_short = len(text) - (end - start) <= MAX_NON_IMAGE_BYTES
    if not (is_rest_short and text[:start].removesuffix(b'"').rstrip().endswith((b":", b"["))):
        raise RequestError(_TOO_LARGE)
    message = _parse(text[:start] + _PLACEHOLDER.encode() + text[end:], validate)
    if find_image(message) != _PLACEHOLDER:
        raise RequestError(_TOO_LARGE)
    return message, await _decode_base64(_unescape(text, start, end))


def _parse(text: bytes, validate: Callable[[bytes], _Message]) -> _Message:
    if sum(text.count(mark) for mark in b",[{") > MAX_FIELDS:
        raise RequestError(_TOO_LARGE)
    try:
        return validate(text)
    except ValidationError as error:
        raise RequestError(
            f"the request is not valid. {describe_validation_error(error):.500}"
        ) from None


def _unescape(text: bytes, start: int, end: int) -> Iterator[str]:
    """The chunks of a JSON string. Some encoders escape base64's slashes, pluses or padding."""
    while start < end:
        stop = min(start + _STEP_BYTES, end)
        if stop < end and (escape := text.rfind(b"\\", stop - _LONGEST_ESCAPE, stop)) >= 0:
            stop = escape
        yield from_json(b'"' + text[start:stop] + b'"')
        start = stop


async def _decode_base64(chunks: Iterable[str]) -> bytes:
    """Skips line breaks. A space is refused, since it is often a plus that a form has mangled."""
    decoded: list[bytes] = []
    remainder = b""
    try:
        for chunk in chunks:
            if decoded:
                await asyncio.sleep(0)
            letters = remainder + chunk.encode("ascii").translate(None, b"\r\n")
            whole = len(letters) - len(letters) % 4
            decoded.append(binascii.a2b_base64(letters[:whole], strict_mode=True))
            remainder = letters[whole:]
        if not remainder:
            return b"".join(decoded)
    except ValueError:
        pass
    raise RequestError("expected an image file in base64, padded, with no spaces or data: prefix")
