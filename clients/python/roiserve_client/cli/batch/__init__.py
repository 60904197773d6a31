"""`roiserve batch`: its flags, and the order of its work.

`inputs` lists the files. A `worker` turns each into rows, here or on a `cluster`. The `output`
gathers those into parts, which are the job's only state.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial

from roiserve_client.cli.batch.formats import FORMATS
from roiserve_client.cli.batch.inputs import Inputs
from roiserve_client.cli.batch.output import Output
from roiserve_client.cli.batch.report import Report
from roiserve_client.cli.batch.rows import FileRows, Postponed
from roiserve_client.cli.batch.threads import interleaved
from roiserve_client.cli.batch.worker import Worker
from roiserve_client.cli.job import call_settings
from roiserve_client.cli.name_lists import Backlog
from roiserve_client.cli.options import (
    add_request_options,
    connect_to_each,
    load_from_args,
    number_between,
)
from roiserve_common.errors import invalid

EXAMPLES = (
    "batch photos/ --out results/",
    "batch s3://scans/2026 --out s3://results/2026 --format parquet",
    "batch paths.txt --out results/ --server gpu1:50051 --server gpu2:50051",
    "batch s3://scans --out s3://results --local /models/tables --cluster auto",
)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        help="A folder or a file, here or at a URL such as s3://bucket/photos. A .txt file is a "
        "list of files, and so is - for standard input.",
    )
    add = parser.add_argument_group("The job").add_argument
    add(
        "--out",
        metavar="DIR",
        required=True,
        help="The folder or URL for the results. The same command resumes the job in it.",
    )
    add("--format", choices=FORMATS, default="jsonl", help="That of the parts. By default jsonl.")
    add(
        "--concurrency",
        metavar="N",
        type=number_between(int, 1, 1024),
        default=32,
        help="The files in hand at once, for each server or worker. By default 32.",
    )
    add(
        "--cluster",
        metavar="ADDRESS",
        help="Run the model of --local on this Ray cluster: auto, or its head's HOST:PORT.",
    )
    add_request_options(parser)


def run(args: Namespace) -> int:
    """Detect in any number of files, as a job that can be resumed."""
    if args.cluster and not args.local:
        raise invalid("--cluster needs --local MODEL, and so the server's install")
    settings = call_settings(args)
    inputs = Inputs(args.inputs)
    output = Output(args.out, args.format, settings)
    backlog = Backlog(inputs.names(skip=output.done))
    with closing(Report(inputs, backlog, output)) as report:
        with closing(output), _start(args, backlog, output) as outcomes:
            for outcome in map(partial(_postpone_if_unreachable, inputs), outcomes):
                if isinstance(outcome, FileRows):
                    output.add(outcome)
                output.flush_if_due()
                report.update(outcome)
        report.is_finished = True
    return int(report.has_failures)


def _postpone_if_unreachable(
    inputs: Inputs, outcome: FileRows | Postponed | None
) -> FileRows | Postponed | None:
    if isinstance(outcome, FileRows) and outcome.is_missing and inputs.should_exist(outcome.name):
        outcome.close()
        return Postponed(outcome.name, "it or its folder has gone, or is out of reach")
    return outcome


def _start(
    args: Namespace, backlog: Backlog, output: Output
) -> AbstractContextManager[Iterator[FileRows | Postponed | None]]:
    if not args.cluster:
        return _run_here(args, backlog, output)
    from roiserve_client.cli.batch.cluster import run_on_cluster

    return run_on_cluster(args, backlog, output)


@contextmanager
def _run_here(
    args: Namespace, backlog: Backlog, output: Output
) -> Iterator[Iterator[FileRows | Postponed | None]]:
    clients = [load_from_args(args)] if args.local else connect_to_each(args)
    with closing(Worker(clients, call_settings(args), args.concurrency)) as worker:
        output.require_version(worker.model.version)
        sources = [map(worker.process, backlog) for _ in range(worker.concurrency)]
        with interleaved(sources, interrupt=worker.close) as outcomes:
            yield outcomes
