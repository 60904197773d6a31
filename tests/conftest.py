import gc

import pytest
import torch
from huggingface_hub import constants

import roiserve  # noqa: F401 - it turns telemetry off, before a test loads ONNX Runtime
from testing.environment import SHARED

pytest.register_assert_rewrite("testing.server_process", "testing.source_models")
pytest_plugins = ["testing.fixtures", "testing.mock_cuda.plugin"]

SLOWEST_FILES = {
    "test_frameworks.py",
    "test_emulated.py",
    "test_built_in.py",
    "test_yolo.py",
    "test_run.py",
}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)  # so that none ends up alone
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # each load of a model runs a full collection, which would walk all of PyTorch


@pytest.fixture(scope="session")
def shared():
    """Reference data that others made, and that the project does not ship."""
    if not SHARED.is_dir():
        pytest.skip("../shared, with the reference data, is absent")
    return SHARED


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _buffered_output():
    """Commands buffer what they print, as they do for a user."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONUNBUFFERED", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_record_of_trials(tmp_path_factory):
    """The hub's cache stays where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
