"""Reads a request's body within the byte limit, and the fields of a multipart form."""

from python_multipart import create_form_parser
from python_multipart.multipart import Field, File
from starlette.requests import Request as HttpRequest

from roiserve.core.errors import RequestError, TooLargeError
from roiserve.service.uploads import Upload
from roiserve_common.limits import MAX_IMAGE_BYTES

MAX_BODY_BYTES = MAX_IMAGE_BYTES + (1 << 16)  # an image, and what its form or protocol adds
_MAX_FORM_FIELDS = 2000


async def read_body(http: HttpRequest, upload: Upload) -> bytes:
    """The whole body. One that is too large is refused from its header, or as it arrives."""
    if http.headers.get("content-encoding", "identity") != "identity":
        raise RequestError("a compressed body is not supported; send it without Content-Encoding")
    too_large = f"the body is over the limit of {MAX_IMAGE_BYTES:,} bytes"
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise TooLargeError(too_large)
    chunks, upload.is_waiting_for_client = [], True
    async for chunk in http.stream():
        upload.bytes += len(chunk)
        if upload.bytes > MAX_BODY_BYTES:
            raise TooLargeError(too_large)
        upload.report_received(upload.bytes)
        chunks.append(chunk)
    upload.is_waiting_for_client = False
    return b"".join(chunks)


def read_form(content_type: str, body: bytes) -> list[tuple[str, bytes]]:
    """The name and value of each part of a multipart form, whether or not it was sent as a file."""
    parts: list[tuple[str, bytes]] = []
    ended = []

    def add(name: bytes | None, value: bytes | None) -> None:
        if len(parts) == _MAX_FORM_FIELDS:
            raise RequestError(f"the form has more than {_MAX_FORM_FIELDS:,} fields")
        parts.append(((name or b"").decode(errors="replace"), value or b""))

    def add_field(field: Field) -> None:
        add(field.field_name, field.value)

    def add_file(file: File) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())
        file.close()

    try:
        parser = create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            add_field,
            add_file,
            config={"MAX_MEMORY_FILE_SIZE": MAX_BODY_BYTES},  # so that nothing goes to disk
        )
        parser.on_end = lambda: ended.append(True)
        parser.write(body)
    except ValueError as error:
        raise RequestError(f"the multipart form cannot be read: {error!s:.200}") from None
    if not ended:
        raise RequestError("the multipart form cannot be read: it ends before its last boundary")
    return parts
