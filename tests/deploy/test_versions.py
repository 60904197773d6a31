"""Everything that a tag releases has the server's version."""

import tomllib
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


def read(name):
    text = (ROOT / name).read_text()
    return tomllib.loads(text)["project"] if name.endswith(".toml") else yaml.safe_load(text)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("clients/python/pyproject.toml", "version"),
        ("clients/node/package.json", "version"),
        ("clients/node/package-lock.json", "version"),
        ("deploy/helm/roiserve/Chart.yaml", "version"),
        ("deploy/helm/roiserve/Chart.yaml", "appVersion"),
    ],
)
def test_the_versions_agree(name, key):
    assert read(name)[key] == read("pyproject.toml")["version"]
