"""The report of `roiserve eval`: each class's average precisions and operating points."""

import json
import logging
import shlex
from collections.abc import Mapping
from statistics import mean
from typing import NamedTuple

from roiserve.cli.options import print_lines
from roiserve.cli.predictions import EvalPredictions
from roiserve.service.result_filter import MAX_TILED_BOXES
from roiserve.training import coco_eval, voc_eval
from roiserve.training.operating_points import OperatingPoint, best_f1_point, operating_point
from roiserve_common.terminal import printable
from roiserve_common.thresholds import DEFAULT_MIN_SCORE

_log = logging.getLogger(__name__)
_LOW_SHARE_OF_RECALL, _MAX_NAMED = 0.5, 10
_TITLES = {
    "voc": "VOC 2007",
    "coco": "COCO",
    "coco50": "COCO 50",
    "coco75": "COCO 75",
    "mask": "Mask",
}


class Report(NamedTuple):
    images: int
    aps: Mapping[str, Mapping[str, float]]
    """Each metric's average precisions, by class."""
    default_threshold: float
    default_points: Mapping[str, OperatingPoint]
    best_points: Mapping[str, OperatingPoint | None]

    @property
    def best_thresholds(self) -> dict[str, float]:
        return {name: best.threshold for name, best in self.best_points.items() if best}


def build_report(results: EvalPredictions) -> Report:
    images, boxes, masks = results.images, results.detections, results.masks
    matches = voc_eval.match_by_class(images, boxes)
    max_boxes = MAX_TILED_BOXES if results.is_tiled else coco_eval.MAX_BOXES
    coco = coco_eval.coco_box_ap(images, boxes, max_boxes)
    aps = {
        "voc": {name: counts.average_precision() for name, counts in matches.items()},
        "coco": {name: coco[name].ap for name in matches},
        "coco50": {name: coco[name].ap50 for name in matches},
        "coco75": {name: coco[name].ap75 for name in matches},
    }
    if masks and (mask_aps := coco_eval.coco_mask_ap(images, boxes, masks, max_boxes)):
        aps["mask"] = {name: scores.ap for name, scores in mask_aps.items()}
    threshold = max(DEFAULT_MIN_SCORE, results.lowest_score)
    return Report(
        len(images),
        aps,
        threshold,
        {name: operating_point(counts, threshold) for name, counts in matches.items()},
        {name: best_f1_point(counts, results.lowest_score) for name, counts in matches.items()},
    )


def warn_of_low_recall(report: Report) -> None:
    advice = [
        f"{name} ({default.recall:.0f}%, against {best.recall:.0f}% at {best.threshold:g})"
        for name, default in report.default_points.items()
        if (best := report.best_points[name])
        and default.recall < _LOW_SHARE_OF_RECALL * best.recall
    ]
    if advice:
        more = f" and {len(advice) - _MAX_NAMED} more" if len(advice) > _MAX_NAMED else ""
        _log.warning(
            "warning: the default min_score of %g finds few objects of these classes, so ask for a "
            "lower one: %s%s",
            *(report.default_threshold, ", ".join(advice[:_MAX_NAMED]), more),
        )


def print_table(report: Report) -> None:
    def cell(value: float | None, form: str = ".1f") -> str:
        return "" if value is None else format(value, form)

    at_default = f"at {report.default_threshold:g}"
    titles = [_TITLES[key] for key in report.aps]
    rows = [["", *titles, f"P {at_default}", f"R {at_default}", "Best F1", "at score"]]
    for name, default in report.default_points.items():
        row = [
            printable(name),
            *(cell(column.get(name)) for column in report.aps.values()),
        ]
        row += [cell(default.precision), cell(default.recall)]
        if best := report.best_points[name]:
            row += [cell(best.f1), cell(best.threshold, "g")]
        rows.append(row)
    means = (cell(mean(column.values())) for column in report.aps.values())
    rows.append([f"mAP on {report.images} photos", *means])
    width = max(len(name) for name, *_ in rows)
    for name, *cells in rows:
        print_lines(" ".join([f"{name:{width}}", *(f"{text:>9}" for text in cells)]))
    thresholds = (f"--min-score={name}:{score:g}" for name, score in report.best_thresholds.items())
    if flags := shlex.join(thresholds):
        print_lines("", f"For the best F1, pass detect these: {flags}")


def print_json(report: Report) -> None:
    entries = {key: {"map": mean(aps.values()), "ap": aps} for key, aps in report.aps.items()}
    points = {
        name: {"default": report.default_points[name]._asdict(), "best": best and best._asdict()}
        for name, best in report.best_points.items()
    }
    document = {
        "photos": report.images,
        **entries.pop("voc"),
        **entries,
        "operating_points": points,
    }
    print_lines(*json.dumps(document, indent=2).splitlines())
