"""The commands that need only a running server. They use argparse, to start quickly.

The `roiserve` command has them too. This package is not public.
"""

from __future__ import annotations

import io
import logging
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from roiserve_client._blocking_client import BlockingClient
from roiserve_client.cli import batch, bench, detect, models
from roiserve_client.cli.help import new_parser, overview
from roiserve_client.cli.options import add_local_option, add_shared_options
from roiserve_common.errors import Error
from roiserve_common.terminal import flush_output, printable

COMMANDS = {"detect": detect, "batch": batch, "bench": bench, "models": models}
_ARGUMENTS = {"detect": "FILE...", "batch": "INPUT... --out DIR", "bench": "FOLDER"}


def run_command(
    program: str,
    name: str,
    arguments: Sequence[str],
    load: Callable[[str], BlockingClient] | None = None,
) -> int:
    """Runs a command, and returns its exit status. With `load`, two also take --local."""
    command = COMMANDS[name]
    summary = command.run.__doc__
    parser = new_parser(program, name, _ARGUMENTS.get(name, ""), summary, command.EXAMPLES)
    command.add_options(parser)
    add_shared_options(parser)
    if load and command in (detect, batch):
        add_local_option(parser, load)
    status: int = command.run(parser.parse_intermixed_args(arguments))
    return status


@contextmanager
def exit_on_errors(*explained: type[Exception]) -> Iterator[None]:
    """Turns errors, closed pipes and Ctrl-C into exit statuses.

    `explained` are further errors whose message is enough, with no traceback.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label must not fail in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    explained += (Error, OSError)
    try:
        try:
            yield
        finally:
            flush_output()
    except BrokenPipeError:  # as after `| head`
        sys.exit(128 + signal.SIGPIPE)
    except explained as error:
        logging.getLogger(__name__).error("error: %s", printable(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


@exit_on_errors()
def main() -> None:
    program, (name, *arguments) = "roiserve-client", sys.argv[1:] or ["--help"]
    if name == "--version":
        from importlib.metadata import version  # slow to import

        print(program, version(program))
    elif name in COMMANDS:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to tidy up first
        sys.exit(run_command(program, name, arguments))
    else:
        summaries = {name: command.run.__doc__ for name, command in COMMANDS.items()}
        groups, examples = {"Commands": summaries}, detect.EXAMPLES[:1]
        is_help = name in ("-h", "--help")
        help = overview(program, "Call a roiserve server.", groups, examples)
        print(help, end="", file=sys.stdout if is_help else sys.stderr)
        sys.exit(0 if is_help else 2)
