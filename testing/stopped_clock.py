"""The server of `fake_engine` as a program, on a clock that moves only when a test says so.

So no time limit of the server's can expire because the machine is slow, and no test waits for one.
"""

import asyncio
import runpy
import signal
import sys
import time

import uvloop

from testing.server_process import wait_until

STOPPED_CLOCK = [sys.executable, "-m", "testing.stopped_clock"]
STEP_SECONDS = 0.001


def advance_until(server, condition):
    """Moves the server's clock on, a step at a time, until `condition` holds."""
    wait_until(lambda: condition() or server.process.send_signal(signal.SIGUSR1))


def main():
    now = 0.0

    def step(*_):
        nonlocal now
        now += STEP_SECONDS

    signal.signal(signal.SIGUSR1, step)
    time.monotonic = lambda: now
    uvloop.new_event_loop = asyncio.new_event_loop  # uvloop's timers read a clock of their own
    runpy.run_module("testing.fake_engine", run_name="__main__")


if __name__ == "__main__":
    main()
