"""Makes a file's name or a label safe to show."""

import re

# Controls, line separators, marks that reverse text, and bytes that were not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """The text on one line, with an escape for each character that a terminal would obey."""
    return _UNSAFE.sub(lambda unsafe: ascii(unsafe[0])[1:-1], str(text))
