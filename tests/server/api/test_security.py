"""TLS, tokens, and what a caller's text can reach."""

import os
import signal
import subprocess

import grpc
import pytest
from grpc_reflection.v1alpha import reflection_pb2

from roiserve.api.grpc.open_inference import inference_pb2
from roiserve.api.ports import PortSettings
from roiserve.api.security import Tokens, load_tls
from roiserve.core.errors import RoiserveError
from roiserve_client import Client, Error
from roiserve_common.proto import messages
from testing.server_process import STAND_IN, roiserve, running_server, wait_until
from testing.server_thread import fails, health_of, image, scene


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "tokens").write_bytes(b"\xef\xbb\xbf# ours\r\nfirst-token\r\n\r\n  second=  \r\n")
    return tmp_path / "tokens"


def reaches(address, client_class=Client, **settings):
    with client_class(address, retry_for=0, **settings) as client:
        try:
            return client.detect(image(130)).width == 130
        except Error as error:
            return error.code.name


@pytest.mark.slow
def test_tls_is_checked_by_the_client(either_client, pem):
    tls = load_tls(pem.server, pem.server_key, None)
    with scene(listening=PortSettings(tls=tls), open_gate=True) as s:
        address = s.server.address
        assert reaches(address, either_client, ca_file=pem.ca) is True
        assert reaches(address, either_client, ca_file=pem.other_ca) == "UNAVAILABLE"
        assert reaches(f"grpcs://{address}", either_client) == "UNAVAILABLE"
        assert reaches(address, either_client) == "UNAVAILABLE"
        assert s.server.http_status("/readyz") == 200
        for name, outcome in [(None, True), ("localhost", True), ("elsewhere", "UNAVAILABLE")]:
            listed = f"ipv4:{address},{address}"
            assert reaches(listed, either_client, ca_file=pem.ca, server_name=name) == outcome


@pytest.mark.slow
def test_the_command_with_mutual_tls_and_tokens(pem, token_file, tmp_path):
    flags = {"tls-cert": pem.server, "tls-key": pem.server_key, "tls-client-ca": pem.ca}
    ours = {"ca_file": pem.ca, "cert_file": pem.client, "key_file": pem.client_key}
    strangers = ours | {"cert_file": pem.stranger, "key_file": pem.stranger_key}
    (tmp_path / "a.png").write_bytes(image(130))
    with running_server(
        *(f"--{name}={path}" for name, path in flags.items()),
        program=STAND_IN,
        log=subprocess.PIPE,
        ROISERVE_TOKEN_FILE=str(token_file),
    ) as server:
        address = server.address
        assert address.startswith("127.0.0.1:")
        assert reaches(address, token="second=", **ours) is True
        assert reaches(address, **ours) == "UNAUTHENTICATED"
        assert reaches(address, token="second=", **strangers) == "UNAVAILABLE"
        assert reaches(address, token="second=", ca_file=pem.ca) == "UNAVAILABLE"
        options = ours | {"token_file": token_file, "server": address}
        options = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
        assert "red" in roiserve("detect", tmp_path / "a.png", *options).stdout

        token_file.write_text("third\n")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: reaches(address, token="third", **ours) is True)
        assert reaches(address, token="second=", **ours) == "UNAUTHENTICATED"

        token_file.write_text("")
        server.process.send_signal(signal.SIGHUP)
        assert any("tokens stay as they were" in line for line in server.process.stderr)
        assert reaches(address, token="third", **ours) is True
        assert reaches(address, **ours) == "UNAUTHENTICATED"


def test_every_rpc_but_health_needs_a_token(token_file):
    files = (module.DESCRIPTOR for module in (messages, inference_pb2, reflection_pb2))
    services = (service for file in files for service in file.services_by_name.values())
    methods = [
        f"/{entry.full_name}/{method.name}" for entry in services for method in entry.methods
    ]
    assert len(methods) == 14
    wrong = ["", "Bearer", "Bearer ", "Bearer first", "Bearer # ours", "Basic second=", "second="]
    with scene(listening=PortSettings(tokens=Tokens(token_file)), open_gate=True) as s:

        def code(method, header):
            metadata = [] if header is None else [("authorization", header)]
            call = s.channel.stream_stream(method)(iter([b""]), metadata=metadata)
            try:
                list(call)
            except grpc.RpcError as error:
                return error.code().name

        for method in methods:
            assert {code(method, header) for header in (None, *wrong)} == {"UNAUTHENTICATED"}
            for header in ("Bearer first-token", "bearer second="):
                assert code(method, header) != "UNAUTHENTICATED"
        assert health_of(s.channel) == "SERVING"
        assert s.value("roiserve_requests_total", model="", code="UNAUTHENTICATED") == 14 * 8


def test_a_stream_without_a_token_is_refused_and_not_tried_again(either_client, token_file):
    with scene(listening=PortSettings(tokens=Tokens(token_file)), open_gate=True) as s:
        with either_client(s.server.address) as client, fails("UNAUTHENTICATED"):
            list(client.detect_stream([image(130)] * 3))
        with either_client(s.server.address, token="second=") as client:
            assert [entry.width for entry in client.detect_stream([image(130)])] == [130]


@pytest.mark.parametrize(
    ("text", "cause"), [("", "holds no token"), ("# none\n", "no token"), ("a\nb c", "line 2")]
)
def test_a_token_file_that_cannot_be_used_is_refused(tmp_path, text, cause):
    (tmp_path / "tokens").write_text(text)
    with pytest.raises(Error, match=cause):
        Tokens(tmp_path / "tokens")


def test_tls_files_that_cannot_be_used_are_named(pem, dead_address):
    for files, cause in [
        ((pem.server, None, None), "both --tls-cert and --tls-key"),
        ((None, None, pem.ca), "both --tls-cert and --tls-key"),
        ((pem.server, pem.client_key, None), "not a PEM certificate and its"),
        ((pem.server, pem.server_key, pem.client_key), "holds no PEM certificate"),
    ]:
        with pytest.raises((RoiserveError, Error), match=cause):
            load_tls(*files)
    for certificate, key in [(os.devnull, pem.client_key), (pem.client_key, pem.client)]:
        with fails("INVALID_ARGUMENT", "not a PEM certificate and its"):
            Client(dead_address, cert_file=certificate, key_file=key)


def test_a_callers_text_reaches_no_file_label_or_log(model_folder, tmp_path, caplog, capfd):
    (tmp_path / "a.png").write_bytes(image(130))
    forged = "x\nERROR forged" * 5000
    with scene(open_gate=True) as s, caplog.at_level("INFO"):
        for name in (forged, str(model_folder), "rfcn-voc"):
            with fails("NOT_FOUND"):
                s.client.detect(image(130), name)
        for text in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), forged):
            with fails("INVALID_ARGUMENT", "not an image"):
                s.client.detect(text.encode())
        with fails("INVALID_ARGUMENT", r"no label 'x\\nERROR"):
            s.client.detect(image(130), labels=[forged])
        samples = [entry for family in s.service.registry.collect() for entry in family.samples]
    assert {sample.labels.get("model", "") for sample in samples} == {"", "gated"}
    assert "forged" not in caplog.text + "".join(capfd.readouterr())
