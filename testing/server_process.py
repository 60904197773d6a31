"""The real command, in a process of its own."""

import io
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stdout
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import urljoin
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from roiserve.cli.main import app
from testing.environment import ROOT

ROISERVE = [sys.executable, "-m", "roiserve"]
STAND_IN = [sys.executable, "-m", "testing.fake_engine"]
PATIENCE = 300  # seconds after which a wait has hung, even on a busy machine


class Server(NamedTuple):
    address: str
    metrics_url: str
    http_url: str | None = None
    process: subprocess.Popen | None = None

    def http_status(self, path):
        try:
            return build_opener(ProxyHandler({})).open(urljoin(self.metrics_url, path)).status
        except HTTPError as error:
            return error.code

    def scrape(self):
        with build_opener(ProxyHandler({})).open(self.metrics_url) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the matching series."""
        families = text_string_to_metric_families(self.scrape())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


def roiserve(*arguments, **variables):
    command = [*ROISERVE, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE
    )


def roiserve_here(*arguments):
    """In this process, which spares importing PyTorch. Returns what it printed."""
    with redirect_stdout(io.StringIO()) as printed:
        app(list(map(str, arguments)), standalone_mode=False)
    return printed.getvalue()


@contextmanager
def running_server(*arguments, program=ROISERVE, log=None, status=0, **variables):
    """`status` is the one that it must exit with."""
    command = [*program, "serve", *map(str, arguments), "--port=0", "--metrics-port=0"]
    variables = os.environ | {"ROISERVE_DRAIN_DELAY": "0"} | variables
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=log, text=True
    ) as process:
        try:
            ready = re.search(
                r"Ready on (\S+), with metrics at (\S+/metrics)", process.stdout.readline()
            )
            assert ready, "the server did not start"
            has_http = "--http-port=0" in command
            http_url = re.search(r"http\S+/", process.stdout.readline())[0] if has_http else None
            yield Server(*ready.groups(), http_url, process)
            process.terminate()
            assert process.wait(PATIENCE) == status
        finally:
            process.kill()


def http_client(url, **settings):
    import httpx  # which `make gpu-check` does without

    return httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE, **settings)


def find_program(name):
    found = shutil.which(name, path=f"{ROOT}/build/tools/bin:{os.environ['PATH']}")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}; see .ci/run")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@contextmanager
def running(*command, port):
    """Another program's server, from when it listens."""

    def listens():
        assert process.poll() is None, f"{command[0]} has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(list(map(str, command))) as process:
        try:
            wait_until(listens)
            yield
        finally:
            process.terminate()


def wait_until(condition):
    """Calls `condition` until its result is true, and returns that result."""
    give_up_at = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < give_up_at, "it did not come about"
        time.sleep(0.005)
    return result


def assert_same_detections(actual, expected, *, score=1e-4, pixels=0.02):
    assert [one.label for one in actual] == [one.label for one in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.score == pytest.approx(theirs.score, abs=score)
        assert ours.box == pytest.approx(theirs.box, abs=pixels)
