"""Which fast paths a CUDA plan keeps."""

from dataclasses import replace

import pytest

from roiserve.core.errors import ModelError
from roiserve.core.instances import Instances
from roiserve.engines.autotune.errors import (
    CandidateError,
)
from roiserve.engines.autotune.search import Measurement, search_plans
from roiserve.engines.plan import Plan, PlanOptions
from testing.measurements import FASTEST, FOUND, RIGHT, WRONG, wrong_in_the_last_image

AUTO = PlanOptions()


def search_where(is_affected, outcome, options=AUTO):
    def measure(plan):
        if is_affected(plan) and isinstance(outcome, Exception):
            raise outcome
        return outcome if is_affected(plan) else RIGHT

    return search_plans(FASTEST, options, [FOUND], measure)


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
    result = search_where(lambda plan: getattr(plan, feature), outcome)
    assert result.plan == replace(FASTEST, **{feature: False})
    (warning,) = result.warnings
    assert cause in warning


def test_a_flag_keeps_a_path_that_is_slower_but_not_one_that_is_wrong():
    slower, wrong = RIGHT._replace(seconds=[(1, 1)]), wrong_in_the_last_image(FOUND[:0])
    assert search_where(lambda plan: plan.fusion, slower, PlanOptions(fusion=True)).plan.fusion
    assert not search_where(lambda plan: plan.fusion, wrong, PlanOptions(fusion=True)).plan.fusion


def test_auto_leaves_fp16_if_it_differs_but_a_flag_keeps_it():
    rounded = RIGHT._replace(answers=[(0, WRONG["scores"])])
    differs = (lambda plan: plan.precision == "fp16", rounded)
    assert search_where(*differs).plan == replace(FASTEST, precision="fp32")
    asked_for = search_where(*differs, PlanOptions(precision="fp16"))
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
        search_where(lambda plan: plan.precision == "fp16", CandidateError("it crashed"), named)


def test_a_search_that_had_to_lower_its_batch_is_not_cached():
    short = RIGHT._replace(was_short_of_memory=True)
    assert not search_where(lambda plan: plan.graphs, short).is_cacheable


def test_a_gpu_that_is_wrong_in_every_plan_alike_is_refused():
    with pytest.raises(ModelError, match="even with no fast path"):
        search_where(lambda plan: True, wrong_in_the_last_image(WRONG["boxes"]))


def test_two_empty_answers_prove_nothing():
    nothing = RIGHT._replace(answers=[(0, FOUND[:0])])
    result = search_plans(FASTEST, AUTO, [FOUND[:0]], lambda plan: nothing)
    assert result.plan == Plan("torch", "fp32", 16)
    assert all("finds nothing" in warning for warning in result.warnings)


def test_a_near_tie_or_noisy_timing_drops_nothing():
    nearly = Instances.concatenate([FOUND[2:], WRONG["labels"][:2]])
    noisy = Measurement([(0, nearly)], [(4, 0.0041), (1, 0.00205)])
    result = search_where(lambda plan: plan.graphs, noisy)
    assert (result.plan, result.warnings) == (FASTEST, [])
