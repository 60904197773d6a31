"""The search, over real measurements of small models."""

from dataclasses import replace
from functools import partial

import pytest

from roiserve.engines.autotune.measurement import measure, reference_answers
from roiserve.engines.autotune.search import search_plans
from roiserve.engines.plan import Plan, PlanOptions
from roiserve_ops.serving.build import use_tuned_kernels
from testing import cuda_on_cpu
from testing.measurements import FASTEST

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.fixture(autouse=True)
def _restore_the_tuned_kernels():
    yield
    use_tuned_kernels(True)


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr("roiserve.engines.autotune.measurement._MAX_ROUNDS", 1)


@pytest.mark.slow
@cuda_on_cpu.cases("kind", ["whole", "yolo"], gpu_only=["rfcn"])
def test_the_real_paths_give_the_cpus_answers_on_the_samples(gpu, folder_of, kind):
    def untimed(plan):
        measurement = measure(folder_of(kind), gpu, plan, memory_share=1.0)
        assert [image for image, _ in measurement.answers] == [0, 1, 2, 0, 3]
        assert all(len(found) >= 10 for _, found in measurement.answers)
        return measurement._replace(seconds=[(1, 1)])

    fastest = replace(FASTEST, batch_size=4)
    result = search_plans(fastest, PlanOptions(), reference_answers(folder_of(kind)), untimed)
    assert (result.plan, result.warnings) == (fastest, [])


@pytest.mark.slow
def test_a_graph_that_ignores_its_input_is_caught(folder_of, monkeypatch):
    measure_here = partial(
        measure, folder_of("yolo"), cuda_on_cpu.install(monkeypatch), memory_share=1.0
    )
    monkeypatch.setattr(cuda_on_cpu.Graph, "replay", lambda self: None)
    options, expected = PlanOptions(graphs=True), reference_answers(folder_of("yolo"))
    result = search_plans(Plan(batch_size=4, graphs=True), options, expected, measure_here)
    assert not result.plan.graphs
