from types import SimpleNamespace

import pytest

from roiserve.core.errors import PrecisionOverflowError
from roiserve.store.folder import open_folder
from roiserve.tuning import search, tuner
from roiserve.tuning.candidates import Candidate, Levels, Precision, Sides, exact_candidate
from roiserve.tuning.loss import ClassLoss, Loss
from roiserve.tuning.plot import plot_speed_against_loss
from roiserve.tuning.precisions import most_sensitive
from roiserve.tuning.reference import Half

INT8, MIXED = Precision("int8"), Precision("int8", frozenset(["layer"]))


METER = SimpleNamespace(match=lambda _, loss: loss, loss=lambda losses: losses[0])


class Landscape:
    """A runner whose answer for a candidate is its loss, by a formula for each half."""

    def __init__(self, spec, *formulas):
        self.spec, self.formulas = spec, formulas

    def sweep(self, candidates, samples):
        yield {candidate: self.predict(candidate, *samples) for candidate in candidates}

    def engine(self, candidate):
        return candidate

    def predict(self, candidate, half):
        return self.formulas[half](candidate)


def work(x):
    per_pixel = 10 - 2 * x.levels.pooling - 2 * x.levels.proposing
    return per_pixel * x.sides.short * x.sides.long + 5000 * x.proposals


@pytest.fixture
def choose(folder_of, monkeypatch):
    spec = open_folder(str(folder_of("whole"))).spec
    preprocessing = spec.preprocessing.model_copy(update={"short_side": 800, "long_side": 1333})
    proposals = spec.proposals.model_copy(update={"post_nms_top_n": 1000})
    spec = spec.model_copy(update={"preprocessing": preprocessing, "proposals": proposals})
    monkeypatch.setattr(search, "precisions_to_try", lambda *_: [INT8, MIXED, Precision()])

    monkeypatch.setattr(tuner, "read_halves", lambda *_: ([0], [1]))
    monkeypatch.setattr(tuner, "typical_size", len)
    monkeypatch.setattr(tuner, "WorkCounter", lambda *_: work)
    monkeypatch.setattr(tuner, "Reference", lambda *_: SimpleNamespace(description=""))
    monkeypatch.setattr(tuner, "_measure_half", lambda _, samples: Half(samples, [], METER))
    monkeypatch.setattr(tuner, "time_candidates", lambda *_: {})

    def run(on_first_half, on_second_half=None):
        runner = Landscape(spec, on_first_half, on_second_half or on_first_half)
        monkeypatch.setattr(tuner, "_make_runner", lambda *_: runner)
        *failed, chosen = tuner.tune(runner, "cpu", "photos", 1.0).confirmations
        return chosen, failed

    run.exact = exact_candidate(spec)
    return run


def cliffs(proposals=100, short=600, levels=(0, 1), precisions=(INT8, MIXED)):
    def loss_of(x):
        is_fine = x.proposals >= proposals and x.sides.short >= short and x.precision in precisions
        is_fine &= x.levels.pooling <= levels[0] and x.levels.proposing <= levels[1]
        return Loss(0.2 if is_fine else 5, 0)

    return loss_of


def test_it_stops_at_each_settings_cliff(choose):
    assert choose(cliffs()) == (Candidate(INT8, Sides(608, 992), Levels(0, 1), 100), [])


def test_sensitive_layers_are_left_in_float_only_if_need_be(choose):
    assert choose(cliffs(precisions=[MIXED]))[0].precision == MIXED


def test_what_fails_on_the_second_half_is_not_taken(choose):
    chosen, failed = choose(cliffs(), cliffs(short=700))
    assert (chosen.sides.short, chosen.levels) == (704, (0, 1))
    assert {x.sides.short for x in failed} == {608}


def test_a_precision_that_overflows_on_the_second_half_gives_way_to_the_next(choose):
    def overflows_in_int8(candidate):
        if candidate.precision == INT8:
            raise PrecisionOverflowError
        return cliffs()(candidate)

    chosen, failed = choose(cliffs(), overflows_in_int8)
    assert chosen == Candidate(MIXED, Sides(608, 992), Levels(0, 1), 100)
    assert len(failed) == 5


def test_with_nothing_confirmed_the_exact_model_stays(choose):
    assert choose(cliffs(), lambda _: Loss(3, 0))[0] == choose.exact


def test_a_setting_that_hurts_one_class_is_not_taken(choose):
    def loss_of(x):
        return Loss(0, 0, [ClassLoss("pin", 25, 60, 20 * x.levels.proposing)])

    assert choose(loss_of)[0].levels == Levels(0, 0)


def test_the_most_sensitive_layers_are_the_fewest_that_hold_the_error():
    errors = {"a": 1, "b": 6, "c": 2, "d": 1}
    assert most_sensitive(errors, 0.5) == {"b"}
    assert most_sensitive(errors, 0.25) == {"b", "c"}


def test_the_plot_places_each_letter_by_its_speed_and_loss():
    lines = plot_speed_against_loss({"A": (1, 0), "B": (3, 1), "C": (3, 1), "D": (2, 50)}, 1)
    row_of = {letter: next(line for line in lines if letter in line) for letter in "ABCD"}
    assert row_of["A"] == "   0.0 |A"
    assert row_of["B"] == f"budget |{'.' * 59}BC"
    assert row_of["D"] == f"  4.0+ |{' ' * 30}D"
