"""Two real servers share a load, and one of them stops under it."""

import socket
import struct
import threading
from contextlib import ExitStack, contextmanager
from socketserver import BaseRequestHandler, UDPServer
from urllib.parse import urlsplit

import pytest

from roiserve_client import Client
from testing.seeded import encode, photo
from testing.server_process import (
    PATIENCE,
    ROOT,
    find_program,
    free_port,
    http_client,
    running,
    running_server,
    wait_until,
)
from testing.server_thread import under_load

MAIN_CONFIGURATION = """
daemon off; master_process off; user daemon; pid {0}/pid; error_log stderr;
events {{}}
http {{
    access_log off; client_body_temp_path {0}; proxy_temp_path {0};
    fastcgi_temp_path {0}; uwsgi_temp_path {0}; scgi_temp_path {0};
    include {0}/shipped.conf;
}}
"""


@contextmanager
def dns(answers):
    """A name server on loopback that gives the addresses in `answers`, as they are just then."""

    class Handler(BaseRequestHandler):
        def handle(self):
            query, connection = self.request
            wants_ipv4 = query[-4:-2] == b"\0\1"
            found = list(map(socket.inet_aton, answers)) if wants_ipv4 else []
            header = query[:2] + struct.pack(">5H", 0x8180, 1, len(found), 0, 0)
            records = (struct.pack(">3HIH4s", 0xC00C, 1, 1, 1, 4, one) for one in found)
            connection.sendto(b"".join([header, query[12:], *records]), self.client_address)

    with UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@contextmanager
def nginx(servers, folder, answers=None):
    """The shipped configuration, with only its addresses changed. Yields gRPC's and HTTP's.

    With `answers`, it has to look the servers' host up.
    """
    shipped, ports = (ROOT / "deploy" / "nginx.conf").read_text(), []
    for shipped_port, addresses in [
        (50051, [one.address for one in servers]),
        (8051, [urlsplit(one.http_url).netloc for one in servers]),
    ]:
        if answers:
            addresses = [address.replace("127.0.0.1", "roiserve") for address in addresses]
        upstream = f"roiserve:{shipped_port}"
        (line,) = (line for line in shipped.splitlines() if upstream in line)
        shipped = shipped.replace(line, "".join(line.replace(upstream, at) for at in addresses))
        ports.append(free_port())
        shipped = shipped.replace(f"listen {shipped_port}", f"listen 127.0.0.1:{ports[-1]}")
    (folder / "nginx.conf").write_text(MAIN_CONFIGURATION.format(folder))
    command = [find_program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"]
    with dns(answers or ()) as resolver:
        shipped = shipped.replace("127.0.0.11 valid=5s", f"{resolver} valid=1s")
        (folder / "shipped.conf").write_text(shipped)
        with running(*command, port=ports[-1]):
            yield f"127.0.0.1:{ports[0]}", f"http://127.0.0.1:{ports[1]}/"


@pytest.mark.slow
def test_nginx_finds_a_replica_that_has_moved(server, tmp_path):
    answers = ["127.0.0.2"]  # our server holds its ports on 127.0.0.1 alone
    with nginx([server], tmp_path, answers) as (target, url), http_client(url) as http:
        assert http.get("v1/models").status_code == 502
        answers[0] = "127.0.0.1"
        wait_until(lambda: http.get("v1/models").is_success)
        with Client(target, retry_for=PATIENCE) as client:
            assert client.list_models()[0].name == "seeded"


@contextmanager
def the_client_itself(servers, _):
    yield f"ipv4:{','.join(one.address for one in servers)}", servers[0].http_url


@pytest.mark.slow
@pytest.mark.parametrize("balancer", [nginx, the_client_itself])
def test_stopping_one_of_two_fails_no_call(balancer, server, model_folder, hub_cache, tmp_path):
    def answered(one):
        return one.metric("roiserve_requests_total", model="seeded", code="OK")

    data, variables = encode(photo(200, 150)), {"HF_HUB_CACHE": str(hub_cache)}
    with ExitStack() as stack:
        leaving = stack.enter_context(
            running_server(model_folder, "--max-batch-size=2", "--http-port=0", **variables)
        )
        target, url = stack.enter_context(balancer([server, leaving], tmp_path))
        http = stack.enter_context(http_client(url))
        client = stack.enter_context(Client(target, retry_for=PATIENCE))
        # nginx tries another server itself, so there the client must not hide a failure.
        unary = stack.enter_context(Client(target, retry_for=0)) if balancer is nginx else client
        large = encode(photo(2000, 1500), "BMP")
        assert client.detect(large).width == 2000

        def post(image=data):
            return http.post("v1/detect", content=image).json()["width"]

        assert post(large) == 2000

        def stream():
            return [answer.width for answer in client.detect_stream([data] * 3)]

        with (
            under_load(lambda: unary.detect(data).width, 4) as calls,
            under_load(stream, 2) as streams,
            under_load(post, 2) as posts,
        ):
            before = answered(server)
            wait_until(lambda: answered(leaving) >= 20 and answered(server) >= before + 20)
            leaving.process.terminate()
            assert leaving.process.wait(PATIENCE) == 0
            before = answered(server)
            wait_until(lambda: answered(server) >= before + 20)
    assert set(calls) == set(posts) == {200}
    assert all(widths == [200] * 3 for widths in streams)
