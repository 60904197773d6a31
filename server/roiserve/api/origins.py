"""Which web pages may call the server.

A browser lets any page post to any address, and names that page's site in `Origin`. A page can also
point its own host name at this machine, which is DNS rebinding. Only `Host` shows that.
"""

import ipaddress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from roiserve.core.errors import Code, RoiserveError, quoted
from roiserve.core.results import Failure

_DEFAULT_PORTS = {"http": 80, "https": 443}


class OriginPolicy(NamedTuple):
    """The sites whose pages may call, beside the server's own."""

    allowed: tuple[str, ...] = ()
    listen_host: str = "localhost"
    """The host that the server was told to listen on."""
    checks_host: bool = True
    """For a server whose only guard is that it is on loopback."""

    def check(self, host: str, origin: str, fetch_site: str) -> Failure | None:
        """Why to refuse a request with these headers, if at all. A missing one is empty."""
        if self.checks_host and not _is_known_host(self, host[:300]):
            cause = f"this server does not answer to the name {quoted(host)}"
            return _forbidden(f"{cause}. Call it as localhost, or name that site in --allow-origin")
        # The browser's own word holds even behind a proxy that changes `Host`.
        is_own_page = fetch_site == "same-origin" or origin.partition("://")[2] == host != ""
        if origin and not is_own_page and origin not in self.allowed:
            return _forbidden(
                f"pages of {quoted(origin)} may not call this server; see --allow-origin"
            )
        return None


def parse_origin(url: str) -> str:
    """A site's address, spelt as a browser sends it."""
    try:
        parts = urlsplit(url)
        port, name = parts.port, (parts.hostname or "").encode("idna").decode()
        is_site = parts.path in ("", "/") and not (parts.query or parts.fragment or parts.username)
        if is_site and parts.scheme and name and "*" not in name:
            host = f"[{name}]" if ":" in name else name
            is_default = port in (None, _DEFAULT_PORTS.get(parts.scheme))
            return f"{parts.scheme}://{host}" + ("" if is_default else f":{port}")
    except ValueError:
        pass
    raise RoiserveError(
        f"--allow-origin takes one site with no path, such as https://example.com:8443, "
        f"not {quoted(url)}"
    )


@lru_cache(maxsize=64)
def _is_known_host(origins: OriginPolicy, host: str) -> bool:
    """Whether a `Host` is one that no stranger's DNS can point here."""
    try:
        name = (urlsplit(f"//{host}").hostname or "localhost").removesuffix(".")
        names = {
            "localhost",
            origins.listen_host,
            *(urlsplit(url).hostname for url in origins.allowed),
        }
        if name not in names and not name.endswith(".localhost"):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _forbidden(cause: str) -> Failure:
    return Failure(Code.PERMISSION_DENIED, cause, "foreign_origin")
