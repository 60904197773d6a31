"""Gives Typer's commands the help that the client's commands have."""

import inspect
from argparse import ArgumentParser
from enum import Enum
from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer.core import TyperCommand, TyperGroup

from roiserve_client.cli.help import new_parser, overview

_PROGRAM = "roiserve"
_METAVARS = {int: "N", float: "SECONDS", Path: "FILE"}


class Command(TyperCommand):
    """Its options are grouped by their `rich_help_panel`, and its `epilog` lists examples."""

    def format_help(self, _context: Any, formatter: Any) -> None:
        arguments = [one for one in self.params if one.param_type_name == "argument"]
        parser = new_parser(
            _PROGRAM,
            self.name or "",
            " ".join(str(one.metavar) for one in arguments),
            inspect.cleandoc(self.help or ""),
            (self.epilog or "").splitlines(),
        )
        for argument in arguments:
            parser.add_argument(str(argument.metavar).strip("[.]"), help=_help_of(argument))
        options = [one for one in self.params if one not in arguments]
        assert self.callback
        # From Python 3.14, Typer's wrapper lacks annotations that were assigned to the function.
        types = get_type_hints(inspect.unwrap(self.callback))
        _add_options(parser, options, types)
        formatter.write(parser.format_help())


def _add_options(parser: ArgumentParser, options: list[Any], types: dict[str, Any]) -> None:
    titles = dict.fromkeys(option.rich_help_panel or "Options" for option in options)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for option in options:
        form: dict[str, Any] = {"action": "store_true"}
        if not option.is_flag:
            form = {"metavar": option.metavar or _metavar(types[option.name])}
        group = groups[option.rich_help_panel or "Options"]
        group.add_argument(*option.opts, *option.secondary_opts, help=_help_of(option), **form)


def _metavar(annotation: Any) -> str:
    kind = (get_args(annotation) or [annotation])[0]  # the X of `X | None`
    return "|".join(one.value for one in kind) if issubclass(kind, Enum) else _METAVARS[kind]


def _help_of(parameter: Any) -> str:
    text, default = str(parameter.help or ""), parameter.default
    if parameter.required and parameter.param_type_name == "option":
        text += " Required."
    elif default is not None and not isinstance(default, bool) and "By default" not in text:
        text += f" By default {default}."
    return text.replace("%", "%%")


class Program(TyperGroup):
    """Its commands are grouped by their `rich_help_panel`."""

    def format_help(self, _context: Any, formatter: Any) -> None:
        groups: dict[str, dict[str, str]] = {}
        for name, command in self.commands.items():
            summary = (command.help or "").partition("\n")[0]
            groups.setdefault(getattr(command, "rich_help_panel", ""), {})[name] = summary
        examples = (self.epilog or "").splitlines()
        formatter.write(overview(_PROGRAM, self.help or "", groups, examples))
