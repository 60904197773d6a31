"""`roiserve eval`"""

import json
import logging
import shlex
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from roiserve.cli.options import (
    SERVER,
    BandsOption,
    CaOption,
    CertOption,
    DataArgument,
    DeviceOption,
    JsonOption,
    KeyOption,
    RangeOption,
    TokenOption,
    decode_options,
    draw_option,
    tell,
)
from roiserve.cli.process_setup import tune_process
from roiserve.core.errors import DataError
from roiserve.settings import COMPUTING, EngineName, EngineOption, Precision, PrecisionOption
from roiserve_client.cli.options import connect
from roiserve_common.terminal import printable

if TYPE_CHECKING:
    from roiserve.cli.predictions import Results
    from roiserve.training.datasets import LabelledImage
    from roiserve.training.operating_points import OperatingPoint

_log = logging.getLogger(__name__)
_LOW_SHARE_OF_RECALL, _MAX_NAMED = 0.5, 10
_TITLES = {
    "voc": "VOC 2007",
    "coco": "COCO",
    "coco50": "COCO 50",
    "coco75": "COCO 75",
    "mask": "Mask",
}


class _Report(NamedTuple):
    images: int
    columns: Mapping[str, Mapping[str, float]]
    """Each rule's average precisions, by class."""
    default_threshold: float
    by_default: Mapping[str, "OperatingPoint"]
    at_best: Mapping[str, "OperatingPoint | None"]


def evaluate(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL", help="A built-in name or a folder. With --server, a served name."
        ),
    ],
    data: DataArgument,
    as_json: JsonOption = False,
    draw: Annotated[
        Path | None,
        draw_option("Save the worst photos here, with their labels beside the predictions."),
    ] = None,
    tile: Annotated[
        int | None,
        Option(
            min=0,
            help="Cut large photos into tiles of N pixels. 0 runs them whole.",
            rich_help_panel=COMPUTING,
        ),
    ] = None,
    bands: BandsOption = None,
    sample_range: RangeOption = None,
    device: DeviceOption = "auto",
    engine: EngineOption = EngineName.AUTO,
    precision: PrecisionOption = Precision.AUTO,
    server: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Ask this server, in place of running the model.",
            rich_help_panel=SERVER,
        ),
    ] = None,
    token_file: TokenOption = None,
    ca_file: CaOption = None,
    cert_file: CertOption = None,
    key_file: KeyOption = None,
) -> None:
    """Measure a model's average precision, and find its best thresholds."""
    from roiserve.cli.predictions import ask_server, run_engine
    from roiserve.comparison.side_by_side import prepare_folder
    from roiserve.engines.factory import open_engine
    from roiserve.engines.plan import PlanOptions
    from roiserve.training.worst_images import draw_worst_images

    tune_process()
    asked = decode_options(bands, sample_range)
    images = _images_to_score(data)
    if draw:
        prepare_folder(draw)
    if server:
        with connect(server, token_file, ca_file, cert_file, key_file) as client:
            results = ask_server(client, model, images, tile, asked)
    else:
        options = PlanOptions(engine.value, precision.value, batch_size=1, graphs=False)
        results = run_engine(open_engine(model, device, options), images, tile, asked)
    if all((image.difficult | image.crowd).all() for image in results.images):
        raise DataError(f"every object in {data} is difficult or a crowd, so none counts")

    report = _score(results)
    (_print_json if as_json else _print_table)(report)
    _warn_of_low_recall(report)
    if draw:
        thresholds: dict[str, float] = defaultdict(lambda: report.default_threshold)
        thresholds.update({name: one.threshold for name, one in report.at_best.items() if one})
        draw_worst_images(results.images, results.detections, thresholds, draw)


def _images_to_score(folder: Path) -> list["LabelledImage"]:
    from roiserve.training.datasets import read_dataset

    data = read_dataset(folder)
    splits = (data.test, data.val, data.train)
    images = next((split for split in splits if any(image.labels for image in split)), None)
    if not images:
        raise DataError(f"no photo in {folder} has a labelled object")
    if seen := {image.path for image in images} & {image.path for image in data.train}:
        _log.warning(
            "warning: %d of these %d photos are in the training split too, so a model trained on "
            "%s will score too high",
            *(len(seen), len(images), folder),
        )
    return images


def _score(results: "Results") -> _Report:
    from roiserve.service.result_filter import MAX_TILED_BOXES
    from roiserve.training import coco_eval, voc_eval
    from roiserve.training.operating_points import best_f1_point, operating_point
    from roiserve_common.thresholds import DEFAULT_MIN_SCORE

    images, boxes = results.images, results.detections
    tallies = voc_eval.match_by_class(images, boxes)
    max_boxes = MAX_TILED_BOXES if results.is_tiled else coco_eval.MAX_BOXES
    coco = coco_eval.coco_box_ap(images, boxes, max_boxes)
    columns = {
        "voc": {name: tally.average_precision() for name, tally in tallies.items()},
        "coco": {name: coco[name].ap for name in tallies},
        "coco50": {name: coco[name].ap50 for name in tallies},
        "coco75": {name: coco[name].ap75 for name in tallies},
    }
    if results.masks and (masks := coco_eval.coco_mask_ap(images, boxes, results.masks, max_boxes)):
        columns["mask"] = {name: one.ap for name, one in masks.items()}
    threshold = max(DEFAULT_MIN_SCORE, results.lowest_score)
    return _Report(
        len(images),
        columns,
        threshold,
        {name: operating_point(tally, threshold) for name, tally in tallies.items()},
        {name: best_f1_point(tally, results.lowest_score) for name, tally in tallies.items()},
    )


def _warn_of_low_recall(report: _Report) -> None:
    advice = [
        f"{name} ({default.recall:.0f}%, against {best.recall:.0f}% at {best.threshold:g})"
        for name, default in report.by_default.items()
        if (best := report.at_best[name]) and default.recall < _LOW_SHARE_OF_RECALL * best.recall
    ]
    if advice:
        more = f" and {len(advice) - _MAX_NAMED} more" if len(advice) > _MAX_NAMED else ""
        _log.warning(
            "warning: the default min_score of %g finds few objects of these classes, so ask for a "
            "lower one: %s%s",
            *(report.default_threshold, ", ".join(advice[:_MAX_NAMED]), more),
        )


def _print_table(report: _Report) -> None:
    def cell(value: float | None, form: str = ".1f") -> str:
        return "" if value is None else format(value, form)

    at_default = f"at {report.default_threshold:g}"
    titles = [_TITLES[key] for key in report.columns]
    rows = [["", *titles, f"P {at_default}", f"R {at_default}", "Best F1", "at score"]]
    for name, default in report.by_default.items():
        row = [printable(name), *(cell(column.get(name)) for column in report.columns.values())]
        row += [cell(default.precision), cell(default.recall)]
        if best := report.at_best[name]:
            row += [cell(best.f1), cell(best.threshold, "g")]
        rows.append(row)
    means = (cell(mean(column.values())) for column in report.columns.values())
    rows.append([f"mAP on {report.images} photos", *means])
    width = max(len(name) for name, *_ in rows)
    for name, *cells in rows:
        tell(" ".join([f"{name:{width}}", *(f"{text:>9}" for text in cells)]))
    thresholds = (f"{name}:{one.threshold:g}" for name, one in report.at_best.items() if one)
    if flags := shlex.join(f"--min-score={one}" for one in thresholds):
        tell("", f"For the best F1, pass detect these: {flags}")


def _print_json(report: _Report) -> None:
    entries = {key: {"map": mean(aps.values()), "ap": aps} for key, aps in report.columns.items()}
    points = {
        name: {"default": report.by_default[name]._asdict(), "best": best and best._asdict()}
        for name, best in report.at_best.items()
    }
    document = {
        "photos": report.images,
        **entries.pop("voc"),
        **entries,
        "operating_points": points,
    }
    tell(*json.dumps(document, indent=2).splitlines())
