"""No candidate can take down the process that tries it."""

import os
import signal
from functools import partial
from unittest.mock import Mock

import pytest

from roiserve.core.errors import DeviceMemoryError
from roiserve.engines.autotune.child_process import ChildProcess, run_in_process
from roiserve.engines.autotune.errors import (
    CandidateError,
    TransientCandidateError,
)


def test_the_child_survives_errors_crashes_and_hangs():
    with ChildProcess() as child:
        first = child.run(os.getpid)
        assert child.run(os.getpid) == first != os.getpid()
        with pytest.raises(CandidateError, match="ValueError: invalid literal"):
            child.run(partial(int, "x"))
        assert child.run(os.getpid) != first
        with pytest.raises(CandidateError, match=r"crashed \(Killed\)"):
            child.run(partial(signal.raise_signal, signal.SIGKILL))
    with (
        ChildProcess(time_limit=0.1) as child,
        pytest.raises(TransientCandidateError, match=r"over 0\.1 seconds"),
    ):
        child.run(signal.pause)


def test_short_memory_is_no_lasting_fault():
    with pytest.raises(TransientCandidateError):
        run_in_process(Mock(side_effect=DeviceMemoryError("cuda:0 is out of memory")))
