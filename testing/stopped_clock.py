"""The stand-in server as a program, on a clock that starts only when its engine hangs.

So no time limit of the server's can expire just because the machine is slow.
"""

import asyncio
import runpy
import time

import uvloop

from roiserve.engines.engine import Engine
from testing.fake_engine import HANGS


def main():
    hung_at, run, real_clock = None, Engine.run, time.monotonic

    def run_and_start_the_clock(engine, images):
        nonlocal hung_at
        if any(image.original.width == HANGS for image in images):
            hung_at = real_clock()
        return run(engine, images)

    Engine.run = run_and_start_the_clock
    time.monotonic = lambda: real_clock() - hung_at if hung_at else 0.0
    uvloop.new_event_loop = asyncio.new_event_loop  # uvloop's timers read a clock of their own
    runpy.run_module("testing.fake_engine", run_name="__main__")


if __name__ == "__main__":
    main()
