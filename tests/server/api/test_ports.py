"""The listening sockets."""

import socket

from roiserve.api import ports


def test_every_address_means_both_families_as_it_does_for_grpc():
    loopbacks = ["127.0.0.1", *(["::1"] if socket.has_dualstack_ipv6() else [])]
    with ports.listen("0.0.0.0", 0, "--metrics-port") as listener:
        for host in loopbacks:
            with socket.create_connection((host, listener.getsockname()[1])):
                assert listener.accept()[1][0].endswith(host)
