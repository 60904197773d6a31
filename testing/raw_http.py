"""HTTP on bare sockets, for what no client library would send."""

import json
import socket
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit

from testing.server_process import PATIENCE

LIVE = b"GET /v2/health/live HTTP/1.1\r\nhost: localhost\r\n\r\n"


def connect(address):
    url = urlsplit(address if "//" in address else f"//{address}")
    return socket.create_connection((url.hostname, url.port), PATIENCE)


def post_request(data, *headers):
    lines = ["POST /v1/detect HTTP/1.1", f"content-length: {len(data)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + data


def read_replies(connection, count):
    """The JSON of each of the next replies. `HTTPResponse` would read ahead, and lose some."""
    with connection.makefile("rb") as file:
        for _ in range(count):
            head = b"".join(iter(file.readline, b"\r\n"))
            yield json.loads(file.read(int(head.partition(b"content-length:")[2].split()[0])))


def wait_until_closed(connection):
    with suppress(ConnectionResetError):
        while connection.recv(1 << 20):
            pass


@contextmanager
def started_post(s, *headers, target="/v1/detect"):
    """A bare connection on which a request's headers have been sent."""
    with connect(s.server.http_url) as connection:
        lines = [f"POST {target} HTTP/1.1", "host: localhost", *headers, "", ""]
        connection.sendall("\r\n".join(lines).encode())
        yield connection


def reply_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.load(response)
