"""Runs the tests that are marked `mock_cuda` in a worker: a second pytest, over the mock.

A library cannot be swapped in a running process. So here each such test is replaced by a proxy,
which asks the worker to run it with its fixtures, and takes the outcome for its own. The tests of
one file that have the same settings share a worker.

The mark takes the settings of `launch.environment`, and two more. `fresh=True` gives a test a
worker of its own. `allow_violations=True` lets it break CUDA's rules.
"""

import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from tempfile import TemporaryFile

import pytest

from testing.mock_cuda import counters
from testing.mock_cuda.launch import MockUnavailableError, environment

_MARKER = "mock_cuda"
_WORKERS = pytest.StashKey[dict]()


def environment_or_skip(**settings) -> dict[str, str]:
    """`launch.environment`, for a test that starts a process itself."""
    try:
        return environment(**settings)
    except MockUnavailableError as error:
        reason = str(error)
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_addoption(parser):
    parser.addoption("--mock-cuda-socket", type=int, help="internal: makes this pytest a worker")


def pytest_configure(config):
    if (descriptor := config.getoption("--mock-cuda-socket")) is not None:
        os.set_inheritable(descriptor, False)
        config.pluginmanager.register(_WorkerLoop(Connection(descriptor)))


@pytest.hookimpl(trylast=True)  # once tests have been chosen, sorted and marked
def pytest_collection_modifyitems(config, items):
    if config.getoption("--mock-cuda-socket") is not None:
        return
    for index, item in enumerate(items):
        if item.get_closest_marker(_MARKER) and not _can_run_here(item):
            items[index] = _Proxy.from_parent(item.parent, name=item.name, test=item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A broken rule fails the test, even if the code under test swallowed the error."""
    if isinstance(item, _Proxy) or not item.get_closest_marker(_MARKER):
        return (yield)
    with counters.counting() as counts:
        result = yield
    if counts.violations and not _options(item).get("allow_violations"):
        pytest.fail("\n".join(["CUDA's rules were broken:", *counts.violations]), pytrace=False)
    return result


def _options(item):
    """A test's marks add to those of its file."""
    marks = reversed(list(item.iter_markers(_MARKER)))
    return {name: value for mark in marks for name, value in mark.kwargs.items()}


def _settings(item):
    """The options that are for `environment`."""
    return {
        name: value
        for name, value in _options(item).items()
        if name not in ("fresh", "allow_violations")
    }


def _can_run_here(item):
    """Under `python -m testing.mock_cuda` with the test's own settings, where a debugger works."""
    if not counters.is_over_mock() or _options(item).get("fresh"):
        return False
    return environment(**_settings(item)).items() <= os.environ.items()


class _Proxy(pytest.Item):
    def __init__(self, *, test, **arguments):
        super().__init__(**arguments)
        self._test = test
        self.own_markers.extend(test.own_markers)
        self.keywords.update(test.keywords)

    def reportinfo(self):
        return self._test.reportinfo()

    def runtest(self):
        worker = self._worker()
        reports = worker.run(self.nodeid)
        self.add_report_section("call", "output", worker.new_output())
        self.add_report_section("call", "log", reports[-1]["log"])
        if failures := [report["text"] for report in reports if report["outcome"] == "failed"]:
            pytest.fail("\n\n".join(failures), pytrace=False)
        for report in reports:
            if report["outcome"] == "skipped":
                pytest.skip(report["text"])

    def _worker(self):
        settings = _settings(self)
        owner = self if _options(self).get("fresh") else self.getparent(pytest.File)
        workers, key = owner.stash.setdefault(_WORKERS, {}), frozenset(settings.items())
        if key not in workers or workers[key].has_ended:
            workers[key] = _Worker(self.config, self.path, environment_or_skip(**settings))
            owner.addfinalizer(workers[key].close)
        return workers[key]


class _Worker:
    """The ordinary run's handle on a worker."""

    def __init__(self, config, path, variables):
        self.has_ended = False
        self._log, self._bytes_read = TemporaryFile(), 0  # noqa: SIM115
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")
        }
        ours, theirs = socket.socketpair()
        options = [
            *(f"--rootdir={config.rootpath}", f"--tb={config.getoption('tbstyle')}"),
            *("-p", "no:cacheprovider", "-p", __name__, f"--mock-cuda-socket={theirs.fileno()}"),
            *("--quiet", "--capture=no"),  # or a crash would take the test's output with it
            "--runxfail",  # the proxy has the same marks, and it decides
        ]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "pytest", *options, path],
                cwd=config.invocation_params.dir,
                env=inherited | variables,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())

    def run(self, test_id):
        """Returns a report for each of the test's phases."""
        try:
            self._connection.send(test_id)
            return self._connection.recv()
        except (EOFError, ConnectionError):
            pass
        except BaseException:  # such as Ctrl-C, after which nothing should wait for the test
            self._process.kill()
            self._end()
            raise
        return pytest.fail(self._end(), pytrace=False)

    def new_output(self):
        """Reads without seeking, since the worker shares the file's position."""
        log = self._log.fileno()
        output = os.pread(log, os.fstat(log).st_size - self._bytes_read, self._bytes_read)
        self._bytes_read += len(output)
        return output.decode(errors="replace")

    def close(self):
        if not self.has_ended:
            account = self._end()
            if self._process.returncode != 0:
                pytest.fail(account, pytrace=False)

    def _end(self):
        self.has_ended = True
        self._connection.close()
        status = self._process.wait()
        with self._log:
            return f"The worker over the mock ended with status {status}:\n{self.new_output()}"


class _WorkerLoop:
    """The worker's side: runs the tests that it is asked for, until the socket closes."""

    def __init__(self, connection):
        self._connection, self._reports = connection, []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Failed("the file could not be collected")
        items = {item.nodeid: item for item in session.items}
        while test_id := self._next_request():
            item, self._reports = items[test_id], []
            # The next test is unknown, but it is in this file, whose fixtures can therefore stay.
            item.ihook.pytest_runtest_protocol(item=item, nextitem=item.getparent(pytest.File))
            self._connection.send(self._reports)
        session.testsfailed = 0  # they have been reported, so the status is free for other faults
        return True

    def pytest_runtest_logreport(self, report):
        text = report.longreprtext
        if report.skipped:
            text = report.longrepr[2].removeprefix("Skipped: ")
        self._reports.append({"outcome": report.outcome, "text": text, "log": report.caplog})

    def pytest_report_teststatus(self):
        return "", "", ""  # the ordinary run shows the progress and the failures

    def _next_request(self):
        try:
            return self._connection.recv()
        except EOFError:
            return None
