"""Detection with no server, and what importing the package may do to a process."""

import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import roiserve
from roiserve.core.errors import RoiserveError
from roiserve.engines.engine import Engine
from roiserve_client import Detection, Error
from testing import server_process
from testing.seeded import encode, photo
from testing.server_process import assert_same_detections, http_client
from testing.server_thread import fails

pytestmark = pytest.mark.usefixtures("seeded_hub")
PROCESS_IS_UNCHANGED = """
import sys, warnings
import torch
from PIL import Image, ImageFile

def settings():
    Image.init()
    backends = torch.backends
    return {
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, sorted(Image.OPEN)),
        "filters": [one for one in warnings.filters if "PIL" in str(one)],
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "tf32": (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision),
        "backends": (backends.cudnn.benchmark, backends.mkldnn.enabled),
        "random": hash(tuple(torch.get_rng_state().tolist())),
    }

before = settings()
import roiserve
for folder in sys.argv[1:]:
    with roiserve.load(folder, "cpu") as model:
        model.detect(Image.new("RGB", (64, 48)))
assert settings() == before, (before, settings())
assert not {"sympy", "torch._dynamo"} & sys.modules.keys()
"""


@pytest.fixture
def model(model_folder):
    with roiserve.load(model_folder, precision="fp32") as model:
        yield model


@pytest.mark.slow
def test_grpc_http_and_local_calls_give_the_same_boxes(
    model, model_folder, server, client, tmp_path
):
    exif = Image.Exif()
    exif[0x0112] = 6  # lying on its side
    (path := tmp_path / "a.jpg").write_bytes(encode(photo(200, 150), "JPEG", exif=exif))

    expected = client.detect(path, min_score=0.05)
    assert (expected.width, expected.height, len(expected.detections) > 3) == (150, 200, True)
    assert model.detect(str(path), min_score=0.05) == expected

    with http_client(server.http_url) as http:
        posted = http.post("v1/detect?min_score=0.05", content=path.read_bytes()).json()
    flags = ["--json", "--min-score=0.05", f"--local={model_folder}"]
    (printed,) = json.loads(
        server_process.roiserve("detect", path, *flags, ROISERVE_PRECISION="fp32").stdout
    )
    for entry in (posted, printed):
        rows = [Detection(**one) for one in entry["detections"]]
        assert_same_detections(rows, expected.detections)


@pytest.mark.slow
def test_it_takes_what_the_client_takes_and_fails_alike(model, client):
    pixels = photo(200, 150)
    for image, options in [
        (pixels, {"labels": ["red"], "min_score": 0.05, "max_boxes": 2}),
        (np.asarray(pixels)[..., ::-1], {"bgr": True}),
    ]:
        assert model.detect(image, **options) == client.detect(image, **options)
    assert model.list_models() == client.list_models()[:1]
    for image, options in [(b"hello", {}), (pixels, {"min_score": 2}), ("none.jpg", {})]:
        with pytest.raises(Error) as remote:
            client.detect(image, **options)
        with fails(remote.value.code.name, re.escape(str(remote.value))):
            model.detect(image, **options)


def test_it_works_from_threads_and_inside_a_loop_until_it_is_closed(folder_of):
    model = roiserve.load(folder_of("yolo"))

    async def in_a_loop():
        return model.detect(photo(120, 90)).width

    widths = range(100, 112)
    with ThreadPoolExecutor(6) as threads:
        results = threads.map(model.detect, (photo(width, 90) for width in widths))
    assert [result.width for result in results] == list(widths)
    assert asyncio.run(in_a_loop()) == 120
    assert torch.is_grad_enabled()
    model.close()
    with fails("UNAVAILABLE", "closed"):
        model.detect(photo(120, 90))


def test_a_cpu_runs_nothing_before_the_first_call(model_folder, monkeypatch):
    prepared = []
    monkeypatch.setattr(Engine, "prepare", lambda _, images: prepared.append(images))
    with roiserve.load(model_folder, "cpu") as model:
        assert model.detect(photo(120, 90), min_score=0.05).detections
    assert not prepared


def test_what_cannot_be_loaded_is_named(model_folder):
    for arguments, cause in [
        (["rfcn-vok"], "rfcn-vok"),
        ([model_folder, "tpu"], "tpu"),
        ([model_folder, "cpu", "fp8"], "must be one of auto, "),
    ]:
        with pytest.raises(RoiserveError, match=cause):
            roiserve.load(*arguments)


@pytest.mark.slow
def test_running_a_model_changes_no_setting_and_imports_no_compiler(folder_of):
    """Some of PyTorch's functions import the compilers, which takes over a second and 150 MB."""
    folders = [folder_of(kind) for kind in ("rfcn", "whole", "yolo", "dpm")]
    subprocess.run([sys.executable, "-c", PROCESS_IS_UNCHANGED, *folders], check=True)
