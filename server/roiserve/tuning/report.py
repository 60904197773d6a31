"""What `roiserve tune` says at its end: a table, a plot, and what the tuned model may miss."""

import math
from collections import Counter
from collections.abc import Iterator
from string import ascii_letters
from textwrap import shorten, wrap

import numpy as np

from roiserve.models.backbones.registry import output_maps
from roiserve.spec import ImportedSpec, RcnnSpec, TrainedSpec
from roiserve.tuning.candidates import Candidate, TunableSpec, candidate_spec, exact_candidate
from roiserve.tuning.ground_truth import BOXES
from roiserve.tuning.loss import FEW_OBJECTS
from roiserve.tuning.plot import plot_speed_against_loss
from roiserve.tuning.samples import typical_size
from roiserve.tuning.tuner import Tuning
from roiserve_common.boxes import area

_WIDTH, _MAX_LIST_LENGTH = 100, 300
_SHARE_OF_ANCHOR = 0.5  # an object of half an anchor's side overlaps it too little to be learnt


def report_lines(tuning: Tuning) -> list[str]:
    letters = dict(zip(tuning.seconds, ascii_letters.swapcase(), strict=False))
    chosen_first = [tuning.chosen, *letters]  # so that no other letter takes its place
    points = {
        letters[candidate]: (_speed_up(tuning, candidate), _first_loss(tuning, candidate))
        for candidate in chosen_first
    }
    lines = ["", *_table(tuning, letters), "", *plot_speed_against_loss(points, tuning.budget), ""]
    if not tuning.has_gained:
        return lines
    lines += wrap(" ".join(_verdict(tuning, letters[tuning.chosen])), _WIDTH)
    lines += ["", "What it may no longer see:"]
    for sentence in _blind_spots(tuning):
        lines += wrap(sentence, _WIDTH, initial_indent="- ", subsequent_indent="  ")
    return [*lines, ""]


def _speed_up(tuning: Tuning, candidate: Candidate) -> float:
    return tuning.seconds[exact_candidate(tuning.runner.spec)] / tuning.seconds[candidate]


def _first_loss(tuning: Tuning, candidate: Candidate) -> float:
    return tuning.losses[candidate].points if candidate in tuning.losses else 0.0


def _table(tuning: Tuning, letters: dict[Candidate, str]) -> list[str]:
    spec = tuning.runner.spec
    rows = [
        [
            "",
            "Precision",
            "Input",
            "Proposes",
            "Pools",
            "Proposals",
            "ms",
            "Speed-up",
            "Loss",
            "Confirmed",
            "",
        ]
    ]
    for candidate, letter in letters.items():
        confirmed = tuning.confirmations.get(candidate)
        rows.append(
            [
                letter,
                str(candidate.precision),
                f"{candidate.sides.short}x{candidate.sides.long}",
                _from_level(spec, candidate.levels.proposing),
                _from_level(spec, candidate.levels.pooling) if candidate.proposals else "",
                str(candidate.proposals or ""),
                f"{1000 * tuning.seconds[candidate]:.1f}",
                f"{_speed_up(tuning, candidate):.2f}",
                f"{_first_loss(tuning, candidate):.1f}",
                f"{confirmed.points:.1f}" if confirmed else "",
                _remark(tuning, candidate),
            ]
        )
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _from_level(spec: TunableSpec, level: int) -> str:
    """Levels are named as in the papers, where P2 has a stride of 4."""
    if not isinstance(spec, ImportedSpec) or len(maps := output_maps(spec.backbone)) == 1:
        return ""
    return f"from P{math.log2(maps[level].stride):.0f}"


def _remark(tuning: Tuning, candidate: Candidate) -> str:
    if candidate == tuning.chosen:
        return "chosen"
    loss = tuning.confirmations.get(candidate) or tuning.losses.get(candidate)
    if loss and loss.points <= tuning.budget and (classes := loss.sacrificed(tuning.budget)):
        return shorten(f"hurts {', '.join(classes)}", 40)
    return ""


def _verdict(tuning: Tuning, letter: str) -> Iterator[str]:
    chosen, budget = tuning.chosen, tuning.budget
    loss, attempts = tuning.confirmations[chosen], len(tuning.confirmations)
    exact_ap = tuning.halves[1].meter.exact_box_ap
    yield f"Losses are in points of AP, against {tuning.reference}."
    yield f"By that measure, the exact model's boxes score {exact_ap:.1f}."
    yield f"{letter} is {_speed_up(tuning, chosen):.1f} times as fast as the exact model."
    yield f"On {len(tuning.halves[1].samples)} images that the search did not see, it loses"
    yield f"{loss.points:.1f}, give or take {loss.standard_error:.1f}, for a budget of {budget:g}."
    if attempts > 1:
        yield f"It is the last of {attempts} that were tried there, so that may be a little low."
    if loss.standard_error > budget:
        yield "These photos are too few to tell that well: more would narrow it."
    yield "If the model was trained on these photos, new ones may lose more."


def _blind_spots(tuning: Tuning) -> Iterator[str]:
    spec, chosen = tuning.runner.spec, tuning.chosen
    typical = typical_size(tuning.halves[0].samples)
    before, after = (
        _smallest_object(one) * typical.width / one.preprocessing.sizing.resized(typical).width
        for one in (spec, candidate_spec(spec, chosen))
    )
    yield (
        f"Objects under about {after:.0f} pixels across, in an image of {typical.width} by "
        f"{typical.height}. The original's limit is about {before:.0f}."
    )
    truths = [x for half in tuning.halves for of_sample in half.truths for x in of_sample[BOXES]]
    smallest = min(math.sqrt(area(np.array(det.box))) for x in truths for det in x.objects)
    yield f"What these photos lack. Their smallest object is {smallest:.0f} pixels across."
    if chosen.proposals < exact_candidate(spec).proposals:
        yield (
            f"Objects in a crowd. It looks at {chosen.proposals} regions, often several for one "
            f"object, and the most in one image here is {max(len(x.objects) for x in truths)}."
        )
    counts = Counter[str]()
    for half in tuning.halves:
        counts.update(half.meter.objects_by_class(BOXES))
    if rare := [label for label in dict.fromkeys(spec.labels) if counts[label] < FEW_OBJECTS]:
        yield (
            f"Classes with under {FEW_OBJECTS} objects here, too few to tell by: "
            f"{shorten(', '.join(rare), _MAX_LIST_LENGTH)}."
        )


def _smallest_object(spec: TunableSpec) -> float:
    """The side of the smallest object that the anchors suit, in pixels of the model's input."""
    if isinstance(spec, TrainedSpec):
        return _SHARE_OF_ANCHOR * min(spec.proposals.anchor_sizes)
    first_level = spec.proposals.first_level if isinstance(spec, RcnnSpec) else 0
    return _SHARE_OF_ANCHOR * min(map(min, spec.proposals.anchor_sizes[first_level:]))
