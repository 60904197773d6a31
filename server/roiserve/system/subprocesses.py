"""Starts child processes that do not outlive this one."""

import ctypes
import os
import runpy
import signal
import sys

_PR_SET_PDEATHSIG = 1


def child_command(module: str, *arguments: str) -> list[str]:
    """The command that runs a module as a program, until the thread that starts it has ended."""
    return [sys.executable, "-P", "-m", __name__, str(os.getpid()), module, *arguments]


def _run_as_child() -> None:
    parent, module, *arguments = sys.argv[1:]
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # before the slow imports
    if os.getppid() != int(parent):  # it has ended already
        sys.exit(1)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_as_child()
