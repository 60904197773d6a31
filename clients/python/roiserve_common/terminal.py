"""Text that is safe to show, and standard output whose reader may leave."""

import os
import re
import sys
from itertools import groupby

# Controls, line separators, marks that reverse text, and bytes that were not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_USER_INFO = re.compile(r":/+(.*)@", re.S)  # to the last @, since a password may hold anything
_SECRET_FIELD = re.compile(r"(?:pass|pwd|psw|token|secret|key|auth|sig)[a-z]*=([^&]*)", re.I)


def printable(text: object) -> str:
    """The text on one line, with an escape for each character that a terminal would obey."""
    return _UNSAFE.sub(lambda unsafe: ascii(unsafe[0])[1:-1], str(text))


def redact_passwords(url: str) -> str:
    """The URL with *** for its user and password, and for fields such as `password=`."""
    matches = (*_USER_INFO.finditer(url), *_SECRET_FIELD.finditer(url))
    hidden = {index for match in matches for index in range(*match.span(1))}
    runs = groupby(range(len(url)), hidden.__contains__)
    return "".join("***" if is_hidden else "".join(url[i] for i in run) for is_hidden, run in runs)


def discard_output() -> None:
    """Sends what is printed from now on nowhere. Otherwise even exiting would fail to flush it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def flush_output() -> None:
    """Writes what is still buffered, since a failure at exit could not be explained."""
    try:
        print(end="", flush=True)
    except OSError:
        discard_output()
        raise
