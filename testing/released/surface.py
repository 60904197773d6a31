"""Lists the installed roiserve's public names, as lines that every later release must keep."""

import inspect
import re
from argparse import ArgumentParser
from dataclasses import fields, is_dataclass

import typer.main
import yaml
from prometheus_client.parser import text_string_to_metric_families

import roiserve
import roiserve_client
import roiserve_ops
import roiserve_ort
from roiserve.cli.main import app
from roiserve_client import cli


def public_surface(root, metrics):
    """`root` is the checkout, and `metrics` is the scrape of a server that has answered calls."""
    return sorted(
        {
            *_python_names(),
            *_flags(),
            *_protocols(root),
            *_metrics(metrics),
            *_chart_values(yaml.safe_load((root / "deploy/helm/roiserve/values.yaml").read_text())),
        }
    )


def _python_names():
    for package in (roiserve, roiserve_client, roiserve_ops, roiserve_ort):
        for name in package.__all__:
            yield from _describe(f"{package.__name__}.{name}", getattr(package, name))


def _describe(name, thing):
    yield f"python {name}"
    if inspect.isclass(thing):
        for owner in thing.__mro__:
            if owner.__module__.startswith("roiserve"):
                for member, value in vars(owner).items():
                    if member == "__init__" or not member.startswith("_"):
                        yield from _describe(f"{name}.{member}", value)
        names = [field.name for field in fields(thing)] if is_dataclass(thing) else ()
        for position, field in enumerate(getattr(thing, "_fields", names)):
            yield f"python {name} field {position} {field}"
    elif inspect.isfunction(thing):
        for position, parameter in enumerate(inspect.signature(thing).parameters.values()):
            if parameter.kind is parameter.VAR_KEYWORD and parameter.name == "options":
                for option, kind in roiserve_client.Options.__annotations__.items():
                    default = False if kind is bool else None
                    yield f"python {name} argument keyword {option}={default}"
                continue
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"python {name} argument {place} {parameter.name}{default}"


def _flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            flags = [*parameter.opts, *parameter.secondary_opts]
            yield from (f"flag {name} {flag}" for flag in flags if flag.startswith("--"))
            if parameter.envvar:
                yield f"variable {name} {parameter.envvar}"
    for name, command in cli.COMMANDS.items():
        parser = ArgumentParser()
        command.add_options(parser)
        cli.add_shared_options(parser)
        yield from (
            f"flag {name} {flag}" for flag in re.findall(r"--[\w-]+", parser.format_usage())
        )


def _protocols(root):
    for file in sorted((root / "proto").rglob("*.proto")):
        owner = ""
        for line in file.read_text().splitlines():
            line = line.partition("//")[0].strip()
            if declared := re.match(r"(?:message|enum|service) (\w+)", line):
                owner = declared[1]
            elif re.match(r"rpc |[^=]+= \d+", line):
                yield f"proto {file.name} {owner} {line}"


def _metrics(text):
    for family in text_string_to_metric_families(text):
        if family.name.startswith("roiserve_"):
            yield f"metric {family.name} {family.type}"
            for sample in family.samples:
                yield f"metric {sample.name} {{{','.join(sorted(sample.labels))}}}"
                yield from (
                    f"metric {family.name} {label}={sample.labels[label]}"
                    for label in ("stage", "reason", "outcome")
                    if label in sample.labels
                )


def _chart_values(values, path="chart "):
    for key, value in values.items():
        yield f"{path}{key}"
        if isinstance(value, dict):
            yield from _chart_values(value, f"{path}{key}.")
