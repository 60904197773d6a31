import json
import shutil
import socket
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from roiserve.api.ports import PortSettings
from roiserve.api.security import load_tls
from roiserve_client import AsyncClient, Client
from testing import cuda_on_cpu, seeded
from testing.server_process import running_server
from testing.server_thread import in_loop


@pytest.fixture(scope="session")
def hub_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def spec(hub_cache):
    return seeded.small_spec(seeded.publish_backbone(hub_cache))


@pytest.fixture
def seeded_hub(hub_cache, monkeypatch):
    """Points this process, and those that it starts, at the seeded backbone."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setenv("HF_HUB_CACHE", str(hub_cache))


@pytest.fixture(scope="session")
def model_folder(spec, tmp_path_factory):
    return seeded.write_model(tmp_path_factory.mktemp("models") / "seeded", spec)


@pytest.fixture(scope="session")
def folder_of(spec, tmp_path_factory):
    """Gives the folder of a small seeded model, by its kind."""
    root = tmp_path_factory.mktemp("kinds")
    yield cache(lambda kind: seeded.write_small(root / kind, kind, spec.backbone))
    shutil.rmtree(root)


@pytest.fixture(params=["on_cpu", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """The device for a `CudaEngine` whose values are to be checked."""
    return torch.device("cuda", 0) if request.param == "real" else cuda_on_cpu.install(monkeypatch)


@pytest.fixture(scope="session")
def server(model_folder, spec, hub_cache):
    """Serves `seeded` and `second`, on the GPU if there is one."""
    other_spec = seeded.small_spec(spec.backbone, ["only"])
    other = seeded.write_model(model_folder.with_name("second"), other_spec)
    flags = ["--max-batch-size=4", "--http-port=0"]
    variables = {"HF_HUB_CACHE": str(hub_cache), "ROISERVE_PRECISION": "fp32"}
    with running_server(model_folder, other, *flags, **variables) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def dead_address():
    """A loopback port that we hold, and that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


class Blocking:
    """`AsyncClient`, made to look like `Client`, so that one test serves both."""

    def __init__(self, *arguments, **settings):
        async def make():
            return AsyncClient(*arguments, **settings)

        self._client = in_loop(make()).result()

    def __getattr__(self, name):
        method = getattr(self._client, name)
        return lambda *arguments, **settings: in_loop(method(*arguments, **settings)).result()

    def detect_stream(self, *arguments, **settings):
        answers = self._client.detect_stream(*arguments, **settings)

        async def finish(step):
            return await step

        try:
            while answer := in_loop(finish(anext(answers, None))).result():
                yield answer
        finally:
            in_loop(finish(answers.aclose())).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@pytest.fixture(params=[Client, Blocking], ids=["sync", "async"])
def either_client(request):
    return request.param


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    import trustme  # which `make gpu-check` does without

    folder, ours, other = tmp_path_factory.mktemp("pem"), trustme.CA(), trustme.CA()
    files = {"ca": ours.cert_pem, "other_ca": other.cert_pem}
    for name, authority in (("server", ours), ("client", ours), ("stranger", other)):
        issued = authority.issue_cert("127.0.0.1", "localhost")
        files |= {name: issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem}
    for name, blob in files.items():
        blob.write_to_path(folder / name)
    return SimpleNamespace(**{name: folder / name for name in files})


@pytest.fixture
def spot(shared, tmp_path):
    """The shared model that boxes bright cells, with an anchor that is one cell in size."""
    folder = shutil.copytree(
        shared / "inputs/spot", tmp_path / "spot", copy_function=shutil.copyfile
    )
    fields = json.loads((folder / "model.json").read_text())
    fields["layers"][-1]["anchors"] = [[8, 8]]
    (folder / "model.json").write_text(json.dumps(fields))
    return folder


@pytest.fixture(params=["plain", "tls"])
def port_settings(request, pem):
    """Both API ports, without TLS and with it."""
    tls = load_tls(pem.server, pem.server_key, None) if request.param == "tls" else None
    return PortSettings(http_port=0, tls=tls)
