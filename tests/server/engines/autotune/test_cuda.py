"""Where the search runs, and when its result is cached."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from roiserve.core.errors import ModelError
from roiserve.engines.autotune import cuda
from roiserve.engines.autotune.child_process import ChildProcess
from roiserve.engines.autotune.errors import (
    CandidateError,
    OutOfResourcesError,
    TransientCandidateError,
)
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.store.folder import open_folder
from roiserve_ops.serving.build import use_tuned_kernels
from testing.measurements import FASTEST, FOUND, RIGHT, wrong_in_the_last_image


@pytest.fixture(autouse=True)
def _restore_the_tuned_kernels():
    yield
    use_tuned_kernels(True)


@pytest.fixture
def autotune(folder_of, monkeypatch, tmp_path):
    """`autotune_on_cuda` on a CPU, with the child's measurements replaced by `outcomes`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
    folder = open_folder(str(folder_of("yolo")))

    def autotune(*outcomes, digest="weights", start=(FOUND,), **options):
        options = PlanOptions(batch_size=16, **options)
        with patch.object(ChildProcess, "run", side_effect=[start, *outcomes]):
            return cuda.autotune_on_cuda(folder, digest, torch.device("cpu"), FASTEST, options)

    return autotune


def test_a_result_is_cached_for_those_weights_unless_timing_decided_it(autotune, caplog):
    caplog.set_level("INFO", "roiserve")
    slower = RIGHT._replace(seconds=[(1, 1)])
    for transient in (slower, TransientCandidateError("busy")):
        assert not autotune(*[RIGHT] * 4, transient).fusion
    without_graphs = replace(FASTEST, graphs=False)
    assert autotune(RIGHT, RIGHT, CandidateError("it crashed"), RIGHT, RIGHT) == without_graphs
    caplog.clear()
    assert autotune(AssertionError) == without_graphs
    assert "fp16, with tuned kernels, fusion: 4.00 ms for a batch of 4" in caplog.text
    assert "runs without CUDA graphs: it crashed" in caplog.text
    assert autotune(*[RIGHT] * 5, digest="other weights") == FASTEST


def test_a_cache_that_is_damaged_or_cannot_be_written_does_no_harm(autotune, monkeypatch, tmp_path):
    autotune(*[RIGHT] * 4, CandidateError("wrong"))
    (record,) = tmp_path.glob("roiserve/trials/*")
    record.write_bytes(record.read_bytes()[:20])
    assert autotune(*[RIGHT] * 5) == FASTEST
    monkeypatch.setenv("XDG_CACHE_HOME", __file__)
    assert autotune(*[RIGHT] * 5) == FASTEST


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_fp16", "precision"), [(RIGHT, "fp16"), (wrong_in_the_last_image(FOUND[:0]), "fp32")]
)
def test_if_the_child_cannot_run_this_process_does_the_search(autotune, caplog, in_fp16, precision):
    here = [[FOUND], RIGHT, in_fp16, RIGHT]
    with (
        patch.object(cuda, "run_in_process", side_effect=here),
        patch.object(cuda.build, "use_tuned_kernels") as choice,
    ):
        plan = autotune(start=CandidateError("the GPU is in exclusive mode"), graphs=True)
    assert plan == Plan("torch", precision, 16, graphs=True)
    choice.assert_called_once_with(False)
    assert "cannot be tried in another process" in caplog.text
    assert autotune(*[RIGHT] * 5, graphs=True) == FASTEST


def test_a_model_that_cannot_be_tried_anywhere_is_not_served(autotune):
    with (
        patch.object(cuda, "run_in_process", side_effect=CandidateError("cuda:0 is out of memory")),
        pytest.raises(ModelError, match=r"refusing to run yolo.*out of memory"),
    ):
        autotune(OutOfResourcesError("no room"))


@pytest.mark.parametrize(
    "fault", [CandidateError("it crashed"), TransientCandidateError("it hung")]
)
def test_what_ended_the_child_is_not_repeated_in_the_server(autotune, fault):
    with patch.object(cuda, "run_in_process") as here, pytest.raises(ModelError, match=str(fault)):
        autotune(fault)
    here.assert_not_called()


@pytest.mark.usefixtures("seeded_hub")
@pytest.mark.gpu
def test_opening_a_model_on_a_gpu_keeps_the_paths_that_flags_ask_for(model_folder, caplog):
    plan = open_engine(str(model_folder), "cuda", PlanOptions(graphs=True, fusion=True)).plan
    assert (plan.precision, plan.graphs, plan.fusion) == ("fp16", True, True), caplog.text
