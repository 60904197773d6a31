"""`batch --cluster`: Ray Data hands blocks of names to workers, and this process writes the parts.

So a job has the same output, and resumes in the same way, as it does on one machine.
"""

from __future__ import annotations

import logging
import os
import pickle
from argparse import Namespace
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from grpc import StatusCode

from roiserve_client.cli.batch.output import Output
from roiserve_client.cli.batch.rows import FileRows, Postponed
from roiserve_client.cli.batch.threads import interleaved
from roiserve_client.cli.batch.worker import Worker
from roiserve_client.cli.job import call_settings
from roiserve_client.cli.name_lists import Backlog, pack, unpack
from roiserve_client.cli.options import load_from_args
from roiserve_common.errors import Error, invalid, require_extra
from roiserve_common.terminal import printable

_SWITCHES = {"RAY_USAGE_STATS_ENABLED": "0", "AWS_EC2_METADATA_DISABLED": "true"}
_MODEL_VARIABLES = ("ROISERVE_DEVICE", "ROISERVE_PRECISION")
_MAX_FILES_PER_BLOCK, _MIN_BLOCKS_PER_WORKER = 256, 8
_BLOCKS_AT_ONCE = 2  # so that a worker's model does not run dry between blocks
_MAX_FRUITLESS_ROUNDS = 3
_log = logging.getLogger("roiserve_client")


class Pool(NamedTuple):
    """How many workers there are, and what each reserves."""

    size: int
    cpus: int
    gpus: int


def plan_pool(nodes: Iterable[dict[str, float]], device: str) -> Pool:
    """A worker for each GPU, given each node's resources. With no GPU, one for each node."""
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    if device != "cpu" and (with_gpus := [(cpus, gpus) for cpus, gpus in sizes if gpus]):
        cpus_each = min(cpus // gpus for cpus, gpus in with_gpus)
        return Pool(sum(gpus for _, gpus in with_gpus), cpus_each, 1)
    # An autoscaler adds a node for a worker that has no place.
    counts = [cpus for cpus, _ in sizes if cpus] or [1]
    cpus_each = min(counts)
    return Pool(
        sum(cpus // cpus_each for cpus in counts), cpus_each, int(device.startswith("cuda"))
    )


@contextmanager
def run_on_cluster(
    args: Namespace, backlog: Backlog, output: Output
) -> Iterator[Iterator[FileRows | Postponed | None]]:
    ray = _connect(args.cluster)
    if Path(args.local).exists():  # the workers have another working directory
        args.local = str(Path(args.local).resolve())
    try:
        with interleaved([_outcomes(ray, args, backlog, output)], lambda: None) as outcomes:
            yield outcomes
    finally:
        ray.shutdown()


def _connect(address: str) -> Any:
    if address == "local" or "://" in address:
        raise invalid(
            f"--cluster takes auto or the head's HOST:PORT, not {address}. Start a cluster with "
            f"`ray start`, and run this command on one of its nodes"
        )
    require_extra("--cluster", "ray", extra="ray", package="'ray[data]'")
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    import ray
    import ray.data

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise Error(StatusCode.UNAVAILABLE, f"cannot join Ray at {address}: {error}") from None
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # its log files keep the details
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.max_errored_blocks = -1  # the next round takes them
    return ray


def _outcomes(
    ray: Any, args: Namespace, backlog: Backlog, output: Output
) -> Iterator[FileRows | Postponed]:
    """Runs every block, and then again those that were lost with a worker.

    Ray would retry them by itself, but only once their worker is back, which may be never.
    """
    import pyarrow as pa

    def current_pool() -> Pool:
        nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
        return plan_pool(nodes, os.environ.get("ROISERVE_DEVICE", "auto"))

    blocks = {
        number: pa.table({"block": [number], "names": [names]})
        for number, names in enumerate(_blocks(backlog, current_pool().size))
    }
    fruitless_rounds = 0
    while True:
        count = len(blocks)
        for number, reply in _run_round(ray, args, list(blocks.values()), current_pool()):
            if isinstance(reply, Error):
                raise reply
            output.require_version(reply.model_version)
            if blocks.pop(number, None) is not None:
                yield from reply.outcomes
        if not blocks:
            return
        fruitless_rounds = fruitless_rounds + 1 if len(blocks) == count else 0
        if fruitless_rounds == _MAX_FRUITLESS_ROUNDS:
            raise Error(StatusCode.ABORTED, "the workers keep dying; Ray's logs say why")
        _log.warning("warning: a worker was lost, so the others take over its files")


def _blocks(backlog: Backlog, workers: int) -> Iterator[bytes]:
    """There is always one, so that a finished job still checks the model's version."""
    min_blocks = _MIN_BLOCKS_PER_WORKER * workers
    first = list(islice(backlog, min_blocks * _MAX_FILES_PER_BLOCK))
    size, names = max(1, len(first) // min_blocks), chain(first, backlog)
    yield pack(list(islice(names, 1)))  # which gives the first row soon
    while block := list(islice(names, size)):
        yield pack(block)


class _Reply(NamedTuple):
    model_version: str
    outcomes: list[FileRows | Postponed]


def _run_round(
    ray: Any, args: Namespace, blocks: list[Any], pool: Pool
) -> Iterator[tuple[int, _Reply | Error]]:
    variables = {name: os.environ[name] for name in _MODEL_VARIABLES if name in os.environ}
    replies = ray.data.from_blocks(blocks).map_batches(
        _Actor,
        fn_constructor_args=(args, variables),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            size=min(pool.size, len(blocks)),
            max_tasks_in_flight_per_actor=_BLOCKS_AT_ONCE,
            max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE,
            enable_true_multi_threading=True,
        ),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        max_restarts=0,
    )
    try:
        for table in replies.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for row in table.to_pylist():
                yield row["block"], pickle.loads(row["reply"])
    except ray.exceptions.RayError as error:  # as when a reply was lost with its node
        _log.warning("warning: Ray says: %s", printable(str(error).partition("\n")[0]))


class _Actor:
    """A worker's process. It returns its errors, since Ray would take a raised one for a crash."""

    def __init__(self, args: Namespace, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        self._threads = ThreadPoolExecutor(args.concurrency)
        self._worker: Worker | Error
        try:
            self._worker = Worker([load_from_args(args)], call_settings(args), args.concurrency)
        except Exception as error:
            self._worker = invalid(f"a worker cannot load {args.local}: {error}")

    def __call__(self, blocks: Any) -> Any:
        import pyarrow as pa

        replies = [pickle.dumps(self._reply(names)) for names in blocks["names"].to_pylist()]
        return pa.table({"block": blocks["block"], "reply": pa.array(replies, pa.large_binary())})

    def _reply(self, names: bytes) -> _Reply | Error:
        if isinstance(worker := self._worker, Error):
            return worker
        try:
            return _Reply(
                worker.model.version, list(self._threads.map(worker.process, unpack(names)))
            )
        except Error as error:
            return error
