from types import SimpleNamespace

import pytest

from roiserve.store.folder import open_folder
from roiserve.tuning import search, tuner
from roiserve.tuning.candidates import Candidate, Levels, Precision, Sides, exact_candidate
from roiserve.tuning.loss import ClassLoss, Loss
from roiserve.tuning.plot import plot_speed_against_loss
from roiserve.tuning.precisions import most_sensitive

INT8, MIXED = Precision("int8"), Precision("int8", frozenset(["layer"]))


class Landscape:
    """A runner and a half in one, in which each candidate's answer is its loss by a formula."""

    samples = (None,)

    def __init__(self, spec, loss_of):
        self.spec, self.loss_of = spec, loss_of
        self.meter = SimpleNamespace(match=lambda _, loss: loss, loss=lambda losses: losses[0])

    def sweep(self, candidates, _):
        yield {candidate: self.loss_of(candidate) for candidate in candidates}

    def engine(self, candidate):
        return candidate

    def predict(self, candidate, _):
        return self.loss_of(candidate)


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

    def run(on_first_half, on_second_half=None):
        first, second = (
            Landscape(spec, x) for x in (on_first_half, on_second_half or on_first_half)
        )
        passed = search.Search(first, first, 1.0).run()
        *failed, chosen = tuner._confirm(second, passed, work, second, 1.0)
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
    assert (chosen.sides.short, chosen.proposals) == (704, 100)
    assert {x.sides.short for x in failed} == {608}


def test_with_nothing_confirmed_the_exact_model_stays(choose):
    assert choose(cliffs(), lambda _: Loss(3, 0))[0] == choose.exact


def test_a_setting_that_hurts_one_class_is_not_taken(choose):
    def loss_of(x):
        return Loss(0, 0, [ClassLoss("pin", 25, 20 * x.levels.proposing)])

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
