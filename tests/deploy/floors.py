"""Prints the lowest version of each dependency that our packages allow, as requirements.

The server and the client are checked together, so a dependency of both has one floor.
"""

import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Ray needs a newer PyArrow than our floor, which is the last for Python 3.9.
UNCHECKED_EXTRAS = ("ray", "test")


def requirements(pyproject: Path) -> Iterator[str]:
    """What a user's install can need: to build, to run, and for each extra."""
    document = tomllib.loads(pyproject.read_text())
    yield from document["build-system"]["requires"]
    yield from document["project"]["dependencies"]
    for extra, needed in document["project"]["optional-dependencies"].items():
        if extra not in UNCHECKED_EXTRAS:
            yield from needed


if __name__ == "__main__":
    for package in (ROOT, ROOT / "clients/python"):
        for requirement in requirements(package / "pyproject.toml"):
            print(requirement.replace(">=", "=="))
