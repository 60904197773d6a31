"""The numbering of a document's pages."""

from __future__ import annotations

from roiserve_common.errors import invalid


def page_index(number: int | None, count: int) -> int:
    """The place, from 0, of the page that was asked for. With no number, there must be only one."""
    if number is None and count > 1:
        raise invalid(f"the file has {count} pages; set `page` to one from 1 to {count}")
    if number is not None and not 1 <= number <= count:
        pages = "1 page" if count == 1 else f"{count} pages"
        raise invalid(f"the file has {pages}, and so no page {number}")
    return (number or 1) - 1
