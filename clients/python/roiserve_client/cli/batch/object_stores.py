"""Lists, reads and writes in object stores, through fsspec."""

from __future__ import annotations

import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from grpc import StatusCode

from roiserve_common.errors import Error, invalid, require_extra
from roiserve_common.terminal import printable, redact_passwords

_Reply = TypeVar("_Reply")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")
_HAS_PASSWORD = re.compile(r"[^/]*//(?!arn:)[^/:@]*:.*@", re.S)
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
_NO_METADATA_LOOKUPS = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
_PATIENCE_SECONDS, _PAUSE_SECONDS = 300, 1
_KEYS_PER_PAGE = 1000
_log = logging.getLogger("roiserve_client")


def is_url(text: str) -> bool:
    """Raises `Error` for one that is not an object store's, or that has a password."""
    match = _URL.match(text)
    if match and match[1] not in _PACKAGES:
        raise invalid(
            f"{redact_passwords(text)} is in no object store that roiserve reads. Give a path, or "
            f"a URL that starts with {', '.join(f'{scheme}://' for scheme in _PACKAGES)}"
        )
    if match and _HAS_PASSWORD.match(text):  # it would reach the rows and the log
        raise invalid(
            f"{redact_passwords(text)} has a key in it. Leave that out, and set the store's own "
            f"variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    return bool(match)


def is_file(url: str) -> bool:
    try:
        return bool(_call(url, lambda store: store.info(url))["type"] == "file")
    except FileNotFoundError:
        return False


def list_below(url: str) -> Iterator[str]:
    """The path from `url` of each object below it, at any depth."""
    scheme, _, root = url.rstrip("/").partition("://")
    if scheme == "s3":
        return _list_s3(url, *f"{root}/".split("/", 1))
    return (path[len(root) + 1 :] for path in _call(url, lambda store: store.find(url)))


def _list_s3(url: str, bucket: str, prefix: str) -> Iterator[str]:
    """A page at a time. fsspec would gather the whole listing first, at a kilobyte for each key."""
    query = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": _KEYS_PER_PAGE}
    while True:
        page = _call(url, lambda store: store.call_s3("list_objects_v2", **query))
        keys = (item["Key"] for item in page.get("Contents", ()))
        yield from (key[len(prefix) :] for key in keys if not key.endswith("/"))
        if not page.get("IsTruncated"):
            return
        query["ContinuationToken"] = page["NextContinuationToken"]


def download(url: str, path: Path) -> None:
    _call(url, lambda store: store.get_file(url, str(path)))


def create(url: str, path: Path) -> bool:
    """Uploads a file, unless the object exists. Returns whether it did."""
    try:
        _call(url, lambda store: store.put_file(str(path), url, mode="create"))
    except OSError:  # stores word this refusal in several ways
        if is_file(url):
            return False
        raise
    return True


def _call(url: str, call: Callable[[Any], _Reply]) -> _Reply:
    """Waits for a store that is away. Its answers about the object itself raise `OSError`."""
    store = _store(url.partition("://")[0])
    give_up_at, has_warned = time.monotonic() + _PATIENCE_SECONDS, False
    while True:
        try:
            return call(store)
        except (FileNotFoundError, FileExistsError, PermissionError) as error:
            raise type(error)(f"{url}: {error}") from None
        except Exception as error:  # each store's library has types of its own
            cause = f"cannot reach {url}: {error}"
            if type(error).__name__ == "NoCredentialsError":
                raise Error(
                    StatusCode.UNAUTHENTICATED,
                    f"{cause}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                    f"AWS_EC2_METADATA_DISABLED=false to use this machine's role",
                ) from None
            if _is_refusal(error):
                raise OSError(f"{url}: {error}") from None
            if time.monotonic() >= give_up_at:
                raise Error(StatusCode.UNAVAILABLE, cause) from None
        if not has_warned:
            _log.warning("warning: waiting, since we %s", printable(cause))
            has_warned = True
        time.sleep(_PAUSE_SECONDS)


def _is_refusal(error: Exception) -> bool:
    """Whether another try would fare no better, as with a bad name or a full disk."""
    if isinstance(error, (ValueError, TypeError)) or type(error).__name__ == "ParamValidationError":
        return True
    return getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSPC, errno.EDQUOT)


@cache
def _store(scheme: str) -> Any:
    require_extra(f"{scheme}://", _PACKAGES[scheme], extra="batch" if scheme == "s3" else "")
    import fsspec

    for name, value in _NO_METADATA_LOOKUPS.items():
        os.environ.setdefault(name, value)
    return fsspec.filesystem(scheme, use_listings_cache=False)
