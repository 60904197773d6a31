"""The program of a front end, which `roiserve serve` starts. It imports no PyTorch."""

import signal
import sys

if __name__ == "__main__":
    # A signal to the whole group is for the server's first process, which drains the others.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    import socket

    from prometheus_client import disable_created_metrics

    from roiserve.cli.process_setup import tune_process
    from roiserve.cli.server_setup import process_hooks, run_and_exit, start_logging
    from roiserve.front_ends.process import FrontEndProcess

    as_json, logs_requests, descriptor = map(int, sys.argv[1:])
    start_logging(bool(as_json), bool(logs_requests))
    tune_process()
    disable_created_metrics()  # type: ignore[no-untyped-call]

    async def serve() -> None:
        await FrontEndProcess().serve(socket.socket(fileno=descriptor), process_hooks)

    run_and_exit(serve)
