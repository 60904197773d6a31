"""How the client reads, and prints, a server's list of models."""

import json

import pytest

from roiserve_client.results import read_models
from roiserve_common.proto import messages
from testing.server_process import roiserve


def test_a_server_that_marks_no_default_has_its_first_for_one():
    listed = messages.ListModelsResponse(models=[{"name": "cars"}, {"name": "people"}])
    assert [model.is_default for model in read_models(listed)] == [True, False]


@pytest.mark.slow
def test_the_models_command(server, client):
    first, second = client.list_models()
    table = roiserve("models", "--server", server.address).stdout.splitlines()
    assert table[0].split() == ["name", "family", "input", "plan", "version", "classes"]
    assert table[2].split() == [
        *("second", "rfcn", "128x96", *second.plan.split()),
        *(second.version[:12], "1:", "only"),
    ]
    assert first.plan.startswith("PyTorch in fp32")
    one = roiserve("models", "--server", server.address, "--json", "--model=seeded")
    assert [(m["name"], m["version"]) for m in json.loads(one.stdout)] == [
        ("seeded", first.version)
    ]
