"""The manual's links lead somewhere, and it names every flag."""

import re
from pathlib import Path

import pytest
import typer

from roiserve.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "ops/README.md",
    ROOT / "server/roiserve/optimize/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize(
    "command", ["serve", "import", "compare", "export", "train", "eval", "tune"]
)
def test_every_flag_is_in_the_manual(command):
    named = {flag for page in PAGES for flag in re.findall(r"--[\w-]+", page.read_text())}
    for option in typer.main.get_command(app).commands[command].params:
        if option.param_type_name == "option":
            assert named & {*option.opts, *option.secondary_opts}, option.opts
