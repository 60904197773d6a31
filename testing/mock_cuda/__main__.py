"""Runs a command over the mock of CUDA, which shows no values, time or races."""

import argparse
import os

from testing.mock_cuda.launch import MockUnavailableError, environment


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m testing.mock_cuda", description=__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--gpus", type=int, metavar="N", help="how many cards (1)")
    parser.add_argument("--mebibytes", type=int, metavar="M", help="each card's memory (14500)")
    parser.add_argument("--capability", type=int, metavar="C", help="such as 90, for 9.0 (75)")
    parser.add_argument("--real-memory", action="store_true", help="copies move real bytes")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    settings = vars(parser.parse_args())
    command = settings.pop("command", [])
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("name a command to run")
    try:
        os.execvpe(command[0], command, os.environ | environment(**settings))
    except (MockUnavailableError, FileNotFoundError) as error:
        parser.exit(1, f"cannot run {command[0]}: {error}\n")


if __name__ == "__main__":
    main()
