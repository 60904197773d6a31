"""Which fast paths a CUDA plan keeps, and that no trial can take down its caller."""

import os
import signal
from dataclasses import replace
from functools import partial
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

from roiserve.core.errors import DeviceMemoryError, ModelError
from roiserve.core.instances import Instances
from roiserve.engines.autotune import cuda
from roiserve.engines.autotune.child_process import ChildProcess, run_in_process
from roiserve.engines.autotune.measurement import measure, reference_answers
from roiserve.engines.autotune.search import (
    CandidateError,
    Measurement,
    OutOfResourcesError,
    TransientCandidateError,
    search_plans,
)
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.engines.planner import choose_plan
from roiserve.store.folder import open_folder
from roiserve_ops.serving.build import use_tuned_kernels
from testing import cuda_on_cpu

pytestmark = pytest.mark.usefixtures("seeded_hub")
FASTEST = Plan("torch", "fp16", 16, graphs=True, tuned_kernels=True, fusion=True)
AUTO = PlanOptions()
ROWS = np.arange(20)
BOXES = np.float32([(40 * row, 0, 40 * row + 30, 30) for row in ROWS])
EXTRAS = {
    "masks": np.full((20, 28, 28), 0.2, np.float32),  # empty, once they are thresholded
    "keypoints": np.float32([[(x1 + 9, 9, 1), (x1 + 20, 20, 1)] for x1 in BOXES[:, 0]]),
}
FOUND = Instances(BOXES, np.float32(0.9 - ROWS / 50), 0 * ROWS, ("cat", "dog"), EXTRAS)
RIGHT = Measurement([(0, FOUND)] * 5, [(4, 0.004), (1, 0.002)])
WRONG = {
    "labels": replace(FOUND, class_ids=FOUND.class_ids + 1),
    "scores": replace(FOUND, scores=FOUND.scores / 2),
    "boxes": FOUND.shifted(0, 9),
    "nan": FOUND.shifted(np.nan, np.nan),
    "missing": FOUND[:0],
    "extra": Instances.concatenate([FOUND[:10].shifted(0, 99), FOUND]),
    "masks": replace(FOUND, extras=EXTRAS | {"masks": 0 * EXTRAS["masks"]}),
    "keypoints": replace(FOUND, extras=EXTRAS | {"keypoints": EXTRAS["keypoints"][:, ::-1]}),
}


def wrong_in_the_last_image(found):
    return RIGHT._replace(answers=[*RIGHT.answers[1:], (0, found)])


@pytest.fixture(autouse=True)
def _restore_the_tuned_kernels():
    yield
    use_tuned_kernels(True)


def trial_where(is_affected, outcome, options=AUTO):
    def measure(plan):
        if is_affected(plan) and isinstance(outcome, Exception):
            raise outcome
        return outcome if is_affected(plan) else RIGHT

    return search_plans(FASTEST, options, [FOUND], measure)


@pytest.fixture
def chosen(folder_of, monkeypatch):
    def chosen(kind, mebibytes=14_500, **options):
        monkeypatch.setattr(
            "roiserve.engines.memory_estimate.memory_cap", lambda device: mebibytes << 20
        )
        folder = open_folder(str(folder_of(kind)))
        return choose_plan(folder, folder.load, torch.device("cuda", 0), PlanOptions(**options))

    return chosen


def test_auto_asks_for_every_fast_path_and_a_flag_turns_one_off(chosen):
    assert chosen("yolo") == FASTEST
    assert chosen("yolo", graphs=False, batch_size=2) == replace(
        FASTEST, graphs=False, batch_size=2
    )
    assert chosen("yolo", fusion=False, jpeg=True) == replace(FASTEST, fusion=False, jpeg=True)
    assert chosen("dpm", graphs=True) == Plan("torch", "fp32", 1, tuned_kernels=True)


def test_the_default_batch_takes_at_most_half_of_the_card(chosen):
    # The small model is estimated at 96 * 128 * 200 values, which is 4.7 MiB in fp16.
    sizes = [chosen("rfcn", mebibytes).batch_size for mebibytes in (151, 149, 76, 10)]
    assert sizes == [16, 12, 8, 1]
    assert chosen("rfcn", 151, precision="fp32").batch_size == 8
    assert chosen("rfcn", 10, batch_size=32).batch_size == 32


@pytest.mark.parametrize("feature", ["graphs", "tuned_kernels", "fusion"])
@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (CandidateError("its trial crashed"), "its trial crashed"),
        (RIGHT._replace(seconds=[(4, 0.008), (1, 0.004)]), "it takes 2.00 times as long"),
        *((wrong_in_the_last_image(found), "match the CPU's") for found in WRONG.values()),
    ],
    ids=["fails", "slower", *WRONG],
)
def test_a_path_that_fails_differs_or_is_slower_is_dropped_alone(feature, outcome, cause):
    verdict = trial_where(lambda plan: getattr(plan, feature), outcome)
    assert verdict.plan == replace(FASTEST, **{feature: False})
    (warning,) = verdict.warnings
    assert cause in warning


def test_a_flag_keeps_a_path_that_is_slower_but_not_one_that_is_wrong():
    slower, wrong = RIGHT._replace(seconds=[(1, 1)]), wrong_in_the_last_image(FOUND[:0])
    assert trial_where(lambda plan: plan.fusion, slower, PlanOptions(fusion=True)).plan.fusion
    assert not trial_where(lambda plan: plan.fusion, wrong, PlanOptions(fusion=True)).plan.fusion


def test_auto_leaves_fp16_if_it_differs_but_a_flag_keeps_it():
    rounded = RIGHT._replace(answers=[(0, WRONG["scores"])])
    differs = (lambda plan: plan.precision == "fp16", rounded)
    assert trial_where(*differs).plan == replace(FASTEST, precision="fp32")
    asked_for = trial_where(*differs, PlanOptions(precision="fp16"))
    assert asked_for.plan == FASTEST
    assert "runs in fp16, as asked, although only" in asked_for.warnings[0]


def test_a_named_precision_is_what_the_fast_paths_are_tried_in():
    rounded, named = RIGHT._replace(answers=[(0, WRONG["scores"])]), PlanOptions(precision="fp16")

    def measure(plan):
        if plan.precision == "fp32":
            return RIGHT
        return wrong_in_the_last_image(FOUND[:0]) if plan.fusion else rounded

    assert search_plans(FASTEST, named, [FOUND], measure).plan == replace(FASTEST, fusion=False)
    with pytest.raises(CandidateError, match="crashed"):
        trial_where(lambda plan: plan.precision == "fp16", CandidateError("it crashed"), named)


def test_a_trial_that_had_to_lower_its_batch_is_not_remembered():
    short = RIGHT._replace(was_short_of_memory=True)
    assert not trial_where(lambda plan: plan.graphs, short).is_lasting


def test_a_gpu_that_is_wrong_in_every_plan_alike_is_refused():
    with pytest.raises(ModelError, match="even with no fast path"):
        trial_where(lambda plan: True, wrong_in_the_last_image(WRONG["boxes"]))


def test_two_empty_answers_prove_nothing():
    nothing = RIGHT._replace(answers=[(0, FOUND[:0])])
    verdict = search_plans(FASTEST, AUTO, [FOUND[:0]], lambda plan: nothing)
    assert verdict.plan == Plan("torch", "fp32", 16)
    assert all("finds nothing" in warning for warning in verdict.warnings)


def test_a_near_tie_or_noisy_timing_drops_nothing():
    nearly = Instances.concatenate([FOUND[2:], WRONG["labels"][:2]])
    noisy = Measurement([(0, nearly)], [(4, 0.0041), (1, 0.00205)])
    verdict = trial_where(lambda plan: plan.graphs, noisy)
    assert (verdict.plan, verdict.warnings) == (FASTEST, [])


@pytest.fixture
def _one_round(monkeypatch):
    monkeypatch.setattr("roiserve.engines.autotune.measurement._MAX_ROUNDS", 1)


@pytest.mark.usefixtures("_one_round")
@pytest.mark.parametrize("kind", ["rfcn", "whole", "yolo"])
def test_the_real_paths_give_the_cpus_answers_on_the_photos(gpu, folder_of, kind):
    def untimed(plan):
        measurement = measure(folder_of(kind), gpu, plan, memory_share=1.0)
        assert [photo for photo, _ in measurement.answers] == [0, 1, 2, 0, 3]
        assert all(len(found) >= 10 for _, found in measurement.answers)
        return measurement._replace(seconds=[(1, 1)])

    fastest = replace(FASTEST, batch_size=4)
    verdict = search_plans(fastest, AUTO, reference_answers(folder_of(kind)), untimed)
    assert (verdict.plan, verdict.warnings) == (fastest, [])


@pytest.mark.usefixtures("_one_round")
def test_a_graph_that_ignores_its_input_is_caught(folder_of, monkeypatch):
    measure_here = partial(
        measure, folder_of("yolo"), cuda_on_cpu.install(monkeypatch), memory_share=1.0
    )
    monkeypatch.setattr(cuda_on_cpu.Graph, "replay", lambda self: None)
    options, expected = PlanOptions(graphs=True), reference_answers(folder_of("yolo"))
    verdict = search_plans(Plan(batch_size=4, graphs=True), options, expected, measure_here)
    assert not verdict.plan.graphs


def test_a_trial_process_survives_errors_crashes_and_hangs():
    with ChildProcess() as child:
        first = child.run(os.getpid)
        assert child.run(os.getpid) == first != os.getpid()
        with pytest.raises(CandidateError, match="ValueError: invalid literal"):
            child.run(partial(int, "x"))
        assert child.run(os.getpid) != first
        with pytest.raises(CandidateError, match=r"crashed \(Killed\)"):
            child.run(partial(signal.raise_signal, signal.SIGKILL))
    with (
        ChildProcess(time_limit=0.1) as child,
        pytest.raises(TransientCandidateError, match=r"over 0\.1 seconds"),
    ):
        child.run(signal.pause)


def test_short_memory_is_no_lasting_fault():
    with pytest.raises(TransientCandidateError):
        run_in_process(Mock(side_effect=DeviceMemoryError("cuda:0 is out of memory")))


@pytest.fixture
def prove(folder_of, monkeypatch, tmp_path):
    """`autotune_on_cuda` on a CPU, with the child's measurements replaced by `outcomes`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
    folder = open_folder(str(folder_of("yolo")))

    def prove(*outcomes, digest="weights", beginning=(FOUND,), **options):
        options = PlanOptions(batch_size=16, **options)
        with patch.object(ChildProcess, "run", side_effect=[beginning, *outcomes]):
            return cuda.autotune_on_cuda(folder, digest, torch.device("cpu"), FASTEST, options)

    return prove


def test_a_verdict_is_remembered_for_those_weights_unless_timing_decided_it(prove, caplog):
    caplog.set_level("INFO", "roiserve")
    slower = RIGHT._replace(seconds=[(1, 1)])
    for transient in (slower, TransientCandidateError("busy")):
        assert not prove(*[RIGHT] * 4, transient).fusion
    without_graphs = replace(FASTEST, graphs=False)
    assert prove(RIGHT, RIGHT, CandidateError("it crashed"), RIGHT, RIGHT) == without_graphs
    caplog.clear()
    assert prove(AssertionError) == without_graphs
    assert "fp16, with tuned kernels, fusion: 4.00 ms for a batch of 4" in caplog.text
    assert "runs without CUDA graphs: it crashed" in caplog.text
    assert prove(*[RIGHT] * 5, digest="other weights") == FASTEST


def test_a_cache_that_is_damaged_or_cannot_be_written_does_no_harm(prove, monkeypatch, tmp_path):
    prove(*[RIGHT] * 4, CandidateError("wrong"))
    (record,) = tmp_path.glob("roiserve/trials/*")
    record.write_bytes(record.read_bytes()[:20])
    assert prove(*[RIGHT] * 5) == FASTEST
    monkeypatch.setenv("XDG_CACHE_HOME", __file__)
    assert prove(*[RIGHT] * 5) == FASTEST


@pytest.mark.parametrize(
    ("in_fp16", "precision"), [(RIGHT, "fp16"), (wrong_in_the_last_image(FOUND[:0]), "fp32")]
)
def test_if_the_child_cannot_run_this_process_holds_the_trial(prove, caplog, in_fp16, precision):
    here = [[FOUND], RIGHT, in_fp16, RIGHT]
    with (
        patch.object(cuda, "run_in_process", side_effect=here),
        patch.object(cuda.build, "use_tuned_kernels") as choice,
    ):
        plan = prove(beginning=CandidateError("the GPU is in exclusive mode"), graphs=True)
    assert plan == Plan("torch", precision, 16, graphs=True)
    choice.assert_called_once_with(False)
    assert "cannot be tried in another process" in caplog.text
    assert prove(*[RIGHT] * 5, graphs=True) == FASTEST


def test_a_model_that_cannot_be_tried_anywhere_is_not_served(prove):
    with (
        patch.object(cuda, "run_in_process", side_effect=CandidateError("cuda:0 is out of memory")),
        pytest.raises(ModelError, match=r"refusing to run yolo.*out of memory"),
    ):
        prove(OutOfResourcesError("no room"))


@pytest.mark.parametrize(
    "fault", [CandidateError("it crashed"), TransientCandidateError("it hung")]
)
def test_what_ended_the_child_is_not_repeated_in_the_server(prove, fault):
    with patch.object(cuda, "run_in_process") as here, pytest.raises(ModelError, match=str(fault)):
        prove(fault)
    here.assert_not_called()


@pytest.mark.gpu
def test_opening_a_model_on_a_gpu_keeps_the_paths_that_flags_ask_for(model_folder, caplog):
    plan = open_engine(str(model_folder), "cuda", PlanOptions(graphs=True, fusion=True)).plan
    assert (plan.precision, plan.graphs, plan.fusion) == ("fp16", True, True), caplog.text
