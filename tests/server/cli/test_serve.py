"""`roiserve serve` as a process: what it prints, and output that is stalled or closed."""

import subprocess
import threading

import pytest

from roiserve_client import Client
from testing.server_process import STAND_IN, Server, free_port, running, running_server, wait_until
from testing.server_thread import image


@pytest.mark.slow
def test_a_log_that_nobody_reads_costs_lines_and_no_calls():
    flags = ["m", "--log-format=json"]
    with (
        running_server(*flags, program=STAND_IN, log=subprocess.PIPE) as server,
        Client(server.address) as client,
    ):
        for _ in range(2):  # 11,008 lines, which is more than the pipe and the log's queue hold
            assert len(client.detect_batch([b""] * 5504)) == 5504
        assert client.detect(image(130)).width == 130
        lines = []
        reader = threading.Thread(target=lambda: lines.extend(server.process.stderr))
        reader.start()
        wait_until(lambda: client.detect(image(130)) and "lines were dropped" in "".join(lines))
    reader.join()


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", ">/dev/full 2>/dev/full"])
def test_closed_or_broken_output_does_not_end_the_server(redirection):
    port, probes = free_port(), free_port()
    command = [*STAND_IN, "serve", f"--port={port}", f"--metrics-port={probes}", "--log-requests"]
    command.append("--drain-delay=0")
    with running("sh", "-c", f'exec "$@" {redirection}', "sh", *command, port=port):
        for _ in range(3):
            with Client(f"127.0.0.1:{port}") as client:
                assert client.detect(image(130)).width == 130
        assert Server("", f"http://127.0.0.1:{probes}/").http_status("/livez") == 200


def final_output(*flags, **variables):
    """What a server prints after its first line."""
    with running_server(*flags, program=STAND_IN, **variables) as server:
        assert server.http_status("/readyz") == 200
        server.process.terminate()
        output = server.process.stdout.read()
        server.process.wait()
    return output


@pytest.mark.slow
def test_http_is_off_and_a_command_to_try_is_printed_whatever_kubernetes_sets_for_a_service():
    link = "tcp://10.96.0.7:50051"
    output = final_output(ROISERVE_HTTP_PORT=link, ROISERVE_PORT=link)
    assert "HTTP" not in output
    assert "detect photo.jpg" in output


@pytest.mark.slow
def test_no_command_to_try_is_printed_if_it_would_need_a_token(tmp_path):
    (tmp_path / "tokens").write_text("secret")
    assert "detect photo.jpg" not in final_output("--token-file", tmp_path / "tokens")
