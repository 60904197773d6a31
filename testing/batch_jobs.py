"""Inputs for `roiserve batch`, and a reader of its results.

As a program, this is the client's command with the ink model of `testing.pdfs`, which needs no
PyTorch. If HANG names a file, the model makes it and hangs, at the call that HANG_AT numbers.
If WAIT names one, the model waits for it. It notes each load in the file that LOADS names.
"""

import json
import os
import signal
import sys
import threading
import time
from itertools import count
from pathlib import Path

from roiserve_client.cli import exit_on_errors, run_command
from testing.pdfs import ink_model, sheet

INK_BATCH = [sys.executable, "-m", "testing.batch_jobs", "--local=ink"]
_BY_CHANCE = ("request_id", "batch_size", "timings")


def write_sheets(folder, number, first=0):
    """Images whose ink is at a place of their own. Returns each path with its box."""
    folder.mkdir(parents=True, exist_ok=True)
    boxes = {}
    for index in range(first, first + number):
        x, y = index % 100, index // 100
        sheet(box := (x, y, x + 9, y + 7)).save(path := folder / f"{index:04}.png")
        boxes[str(path)] = list(box)
    return boxes


def read_rows(folder):
    """Sorted, and without the columns that differ from run to run."""
    rows = []
    for part in Path(folder).glob("*.jsonl"):
        rows += map(json.loads, part.read_bytes().splitlines())
    for part in Path(folder).glob("*.parquet"):
        import pyarrow.parquet as pq

        rows += pq.read_table(part).to_pylist()
    rows = [{name: row[name] for name in row if name not in _BY_CHANCE} for row in rows]
    return sorted(rows, key=lambda row: (row["file"], row["page"] or 0, row["frame"] or 0))


def boxes_in(folder):
    """As `write_sheets` gives them. No file may have two rows."""
    rows = read_rows(folder)
    boxes = {row["file"]: row["detections"] and row["detections"][0]["box"] for row in rows}
    assert len(boxes) == len(rows)
    return boxes


def batch_ink(*arguments, load=ink_model):
    """`roiserve batch`, in this process. Returns its status."""
    return run_command("roiserve", "batch", ["--local=ink", *map(str, arguments)], load)


def ink_with(before):
    """Loads the ink model, with a function that sees each request first and may answer it."""

    def load(_):
        client = ink_model()
        detect = client._backend.detect
        client._backend.detect = lambda request, *more: before(request) or detect(request, *more)
        return client

    return load


def load_as_told(name):
    calls = count(1)

    def before(_):
        if "HANG" in os.environ and next(calls) >= int(os.environ.get("HANG_AT", 1)):
            Path(os.environ["HANG"]).touch()
            threading.Event().wait()
        while not Path(os.environ.get("WAIT", ".")).exists():
            time.sleep(0.005)

    with Path(os.environ.get("LOADS", os.devnull)).open("a") as loads:
        print(os.getpid(), file=loads)
    return ink_with(before)(name)


if __name__ == "__main__":
    from testing import batch_jobs  # by which name a cluster's workers can find the function

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with exit_on_errors():
        sys.exit(run_command("roiserve", "batch", sys.argv[1:], batch_jobs.load_as_told))
