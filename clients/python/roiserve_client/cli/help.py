"""The one style of every command's help."""

from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NoReturn

from roiserve_common.terminal import redact_passwords

_FORMATTER = partial(RawDescriptionHelpFormatter, max_help_position=28)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A camera's URL may be among the arguments that the message quotes."""
        super().error(redact_passwords(message) if "://" in message else message)


def new_parser(
    program: str, command: str, arguments: str, description: str, examples: Sequence[str]
) -> ArgumentParser:
    """A parser whose help has a one-line usage, the options by group, and then examples."""
    parser = _Parser(
        f"{program} {command}".strip(),
        usage=" ".join(filter(None, ("%(prog)s", arguments, "[options]"))),
        description=description,
        epilog="\n".join(["Examples:", *(f"  {program} {example}" for example in examples)]),
        formatter_class=_FORMATTER,
        add_help=False,
        allow_abbrev=False,
    )
    parser._positionals.title = "Arguments"
    parser.add_argument("-h", "--help", action="help", help=SUPPRESS)
    return parser


def overview(
    program: str,
    description: str,
    groups: Mapping[str, Mapping[str, str]],
    examples: Sequence[str],
) -> str:
    """A program's own help. `groups` has each command's summary, by its group's title."""
    parser = new_parser(program, "", "COMMAND", description, examples)
    for title, summaries in groups.items():
        group = parser.add_argument_group(title)
        for name, summary in summaries.items():
            group.add_argument(name, help=summary)
    other = parser.add_argument_group("Options", "Each command has a --help of its own.")
    other.add_argument("--version", action="store_true", help="Print the version.")
    return parser.format_help()
