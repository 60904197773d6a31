"""`roiserve batch` over many small files: its cost, its memory, and whether it survives faults.

    python -m benchmarks.batch_jobs SCRATCH [cost] [million] [throughput] [survival] [compare]

The model has two layers, so the figures show the job's own costs. The files stay in SCRATCH for
the next run. `survival` starts Ray in a network namespace that has only loopback, and `compare`
checks its rows against those of `cost`.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.server import Server
from testing.loopback import RAY_ADDRESS, kill_group, loopback_only

_ROISERVE = [sys.executable, "-m", "roiserve"]
_DISTINCT_IMAGES = 1000
_TINY_YOLO = """[net]
width=32\nheight=32\nchannels=3
[convolutional]\nfilters=8\nsize=3\nstride=8\npad=1\nbatch_normalize=1\nactivation=leaky
[convolutional]\nfilters=7\nsize=1\nstride=1\npad=1\nactivation=linear
[yolo]\nmask=0\nanchors=12,9\nclasses=2\nnum=1
"""
_OPTIONS = ("--min-score=0.1", "--max-boxes=3")
_BY_CHANCE = ("request_id", "batch_size", "timings")
_ROUNDING = 1e-3


class Usage(NamedTuple):
    first_result: float
    seconds: float
    cpu_seconds: float
    megabytes: float


def prepare(scratch: Path) -> None:
    from testing import seeded  # slow to import

    (scratch / "images").mkdir(parents=True)
    for seed in range(_DISTINCT_IMAGES):
        seeded.photo(64, 48, seed).save(scratch / f"images/{seed}.jpg")
    seeded.write_yolo(scratch / "model", _TINY_YOLO)


def folder_of(scratch: Path, files: int) -> Path:
    """One flat folder, of links to the images."""
    if not (folder := scratch / f"files-{files}").exists():
        (filling := emptied(scratch / "filling")).mkdir()
        for index in range(files):
            os.link(f"{scratch}/images/{index % _DISTINCT_IMAGES}.jpg", f"{filling}/{index:07}.jpg")
        filling.rename(folder)
    return folder


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def parts(out: Path) -> list[Path]:
    return sorted(out.glob("part-*"))


def wait_until(condition: Callable[[], object], job: "subprocess.Popen[Any]") -> None:
    while not condition():
        if job.poll() is not None:
            raise SystemExit("the job ended too soon")
        time.sleep(0.2)


def watch(
    command: list[Any],
    has_result: Callable[[], object],
    is_enough: Callable[[], object] | None = None,
    **options: Any,
) -> Usage:
    began, first_result, peak = time.monotonic(), 0.0, 0
    job = subprocess.Popen([*_ROISERVE, *command, *_OPTIONS], **options)
    while not (ended := os.wait4(job.pid, os.WNOHANG))[0]:
        seconds = time.monotonic() - began
        first_result = first_result or (seconds if has_result() else 0)
        # The rusage's peak would include this process's own, from before the exec.
        status = Path(f"/proc/{job.pid}/status").read_text().partition("VmHWM:")[2]
        peak = max(peak, int(status.split()[0]) if status else 0)
        if is_enough and first_result and is_enough():
            job.kill()
        time.sleep(0.1 if first_result else 0.02)
    job.returncode, rusage = os.waitstatus_to_exitcode(ended[1]), ended[2]
    if job.returncode and not is_enough:
        raise SystemExit("the job failed")
    cpu_seconds = rusage.ru_utime + rusage.ru_stime
    return Usage(first_result, time.monotonic() - began, cpu_seconds, peak * 1024 / 1e6)


def watch_batch(folder: Path, out: Path, server: Server, **options: Any) -> Usage:
    earlier = len(parts(out))
    command = ["batch", folder, "--out", out, "--server", server.address]
    return watch(command, lambda: len(parts(out)) > earlier, **options)


def show(title: str, usage: Usage) -> None:
    print(f"{title}: first result after {usage.first_result:.2f} s, peak {usage.megabytes:.0f} MB")
    print(f"  in all {usage.seconds:.1f} s, with {usage.cpu_seconds:.1f} s of CPU")


def cost(scratch: Path, files: int) -> None:
    with Server(scratch / "model") as server:
        folder, out = folder_of(scratch, files), emptied(scratch / f"out-{files}")
        before = sum(server.cpu_seconds())
        usage = watch_batch(folder, out, server)
        server_seconds = sum(server.cpu_seconds()) - before
        show(f"{files:,} files", usage)
        print(
            f"  for each file: {1000 * usage.seconds / files:.2f} ms, with "
            f"{1000 * usage.cpu_seconds / files:.2f} ms of CPU in the client and "
            f"{1000 * server_seconds / files:.2f} in the server, and "
            f"{sum(part.stat().st_size for part in parts(out)) / files:.0f} bytes"
        )


def million(scratch: Path) -> None:
    """Stops the runs that start anew, and resumes from parts that repeat one real row."""
    folder, out = folder_of(scratch, 1_000_000), emptied(scratch / "out-million")
    with Server(scratch / "model") as server:
        with (printed := scratch / "printed").open("w") as file:
            command = ["detect", folder, "--server", server.address]
            usage = watch(command, lambda: printed.stat().st_size, lambda: True, stdout=file)
        show("detect, until its first row", usage)
        with printed.open("w") as file:
            usage = watch_batch(
                folder,
                out,
                server,
                stderr=file,
                is_enough=lambda: "of 1,000,000" in printed.read_text(),
            )
        show("batch, until it has listed them all", usage)
        row = json.loads(parts(out)[0].read_text().splitlines()[0]) | {"file": "NAME"}
        before, _, after = json.dumps(row, separators=(",", ":")).partition("NAME")
        for part in parts(out):
            part.unlink()
        for number in range(100):
            indices = range(10_000 * number, 10_000 * (number + 1) - 1)
            lines = (f"{before}{folder}/{index:07}.jpg{after}\n" for index in indices)
            (out / f"part-{number:08}.jsonl").write_text("".join(lines))
        show("batch, resuming with 100 left", watch_batch(folder, out, server))
    emptied(out)


def throughput(scratch: Path, model: str | None, files: int) -> None:
    """The runs take turns. A job's time counts from its first result, as `bench` has no start."""
    model, folder = model or str(scratch / "model"), folder_of(scratch, files)
    with Server(model) as server:
        bench = ["bench", str(folder), f"--requests={files}", "--concurrency=32", "--json"]
        for _ in range(2):
            printed = subprocess.check_output([*_ROISERVE, *bench, "--server", server.address])
            rates = {"bench": json.loads(printed)["images_per_second"]}
            for flag, value in ("--server", server.address), ("--local", model):
                out = emptied(scratch / "out-throughput")
                usage = watch(["batch", folder, "--out", out, flag, value], partial(parts, out))
                rates[flag] = (files - 1) / (usage.seconds - usage.first_result)
            print(", ".join(f"{name} {rate:.1f} files/s" for name, rate in rates.items()))


def survival(scratch: Path, files: int) -> None:
    out, model = emptied(scratch / f"out-{files}-broken"), scratch / "model"
    command = [*_ROISERVE, "batch", str(folder_of(scratch, files)), f"--out={out}", *_OPTIONS]
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]

    def start_client() -> "subprocess.Popen[bytes]":
        return subprocess.Popen([*command, f"--server=127.0.0.1:{port}"])

    def kill(what: str, victim: Callable[[], object]) -> None:
        victim()
        rows = sum(part.read_bytes().count(b"\n") for part in parts(out))
        print(f"Killed {what}, with {rows:,} rows written", flush=True)

    def after(server: Server, share: float) -> None:
        wait_until(lambda: server.metric("roiserve_requests_total") > share * files, client)

    with Server(model, port=port) as server:
        client = start_client()
        after(server, 0.2)
        kill("the client", client.kill)
        client = start_client()
        after(server, 0.4)
        kill("the server", server.process.kill)
    with Server(model, port=port) as server:
        after(server, 0.3)
        kill("the client again", client.kill)
        client.wait()
    with loopback_only() as inside:
        inside.start_ray_node(is_head=True)
        node, earlier = inside.start_ray_node(is_head=False), len(parts(out))
        job = inside.start(*command, f"--local={model}", f"--cluster={RAY_ADDRESS}")
        wait_until(lambda: len(parts(out)) > earlier + 2, job)
        kill("a Ray node", lambda: kill_group(node))
        if job.wait():
            raise SystemExit("the job failed")


def compare(scratch: Path, files: int) -> None:
    """An image's batch-mates may change its numbers' last digits."""
    rows, expected = _rows(scratch / f"out-{files}-broken"), _rows(scratch / f"out-{files}")
    pairs = list(zip(rows, expected, strict=True))
    is_same = all(ours[0] == theirs[0] for ours, theirs in pairs)
    gap = max(abs(a - b) for ours, theirs in pairs for a, b in zip(ours[1], theirs[1], strict=True))
    print(f"{len(rows):,} rows. Those of an unbroken run: {is_same}, with numbers within {gap:.1g}")
    if not is_same or gap > _ROUNDING:
        raise SystemExit(1)


def _rows(out: Path) -> list[tuple[str, list[float]]]:
    """Each row without its scores and boxes, and then those."""
    rows = []
    for part in parts(out):
        for row in map(json.loads, part.read_bytes().splitlines()):
            numbers = [n for one in row["detections"] for n in (one.pop("score"), *one.pop("box"))]
            rows.append((json.dumps(row | dict.fromkeys(_BY_CHANCE)), numbers))
    return sorted(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("steps", nargs="*")
    parser.add_argument("--model", help="Another model, for `throughput`.")
    parser.add_argument("--files", type=int, default=100_000, help="By default 100,000.")
    args = parser.parse_args()
    steps: dict[str, Callable[[Path], None]] = {
        "cost": partial(cost, files=args.files),
        "million": million,
        "throughput": partial(throughput, model=args.model, files=args.files),
        "survival": partial(survival, files=args.files),
        "compare": partial(compare, files=args.files),
    }
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # more would only spin, for so small a model
    if not (args.scratch / "model").exists():
        prepare(args.scratch)
    for step in args.steps or steps:
        steps[step](args.scratch.resolve())


if __name__ == "__main__":
    main()
