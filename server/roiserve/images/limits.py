"""The limits that hold for an image of any format."""

from roiserve.core.errors import ImageError
from roiserve.core.images import Size
from roiserve_common import pages
from roiserve_common.errors import Error
from roiserve_common.limits import MAX_PIXELS

BYTES_PER_PIXEL = 4
"""What a decoded image takes. Deeper samples count as that many more pixels."""
MAX_SAMPLE_BYTES = 1 << 30
_MAX_SIDE = 1_000_000  # each row costs memory and time of its own


def check_size(size: Size) -> Size:
    if size.area > MAX_PIXELS:
        raise ImageError(f"the image has more than {MAX_PIXELS:,} pixels")
    if max(size) > _MAX_SIDE:
        raise ImageError(f"the image has a side of more than {_MAX_SIDE:,} pixels")
    if min(size) < 1:
        raise ValueError("it has no width or no height")
    return size


def page_index(number: int | None, count: int) -> int:
    """The index, from 0, of the page that was asked for. With no number, there must be only one."""
    try:
        return pages.page_index(number, count)
    except Error as error:
        raise ImageError(str(error)) from None
