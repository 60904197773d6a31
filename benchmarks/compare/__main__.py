"""make build/peers && python -m benchmarks.compare --help"""

import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import torch
import typer
from pycocotools import mask as coco_masks
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.ops import box_iou

import roiserve
from benchmarks import aerial_cars, penn_fudan
from benchmarks.compare import competitors, models
from benchmarks.compare.runners import NAMES, PEERS_PYTHON, TUNED, Round, running_contender
from benchmarks.compare.tuned_settings import with_tuned_settings
from benchmarks.timing import describe_machine
from roiserve.convert.calibrate import calibrate_folder
from roiserve.core.images import Size
from roiserve.core.instances import Detection
from roiserve.spec import RcnnSpec
from roiserve.store.folder import open_folder
from roiserve.training.coco_eval import coco_box_ap, coco_mask_ap
from roiserve.training.datasets import read_dataset
from roiserve_client import Result
from roiserve_common.image_files import find_images
from testing.source_models import torchvision_model

_CALLERS = 4
_LIKE_IOU = 0.7
_Judge = Callable[[Sequence[Any]], str]
"""Says in a table's cells how good one round's answers are."""
_Only = Annotated[str, typer.Option(help="The contenders.")]
_EVERY = ",".join(NAMES)
_UNTUNED = ",".join(kind for kind in NAMES if TUNED not in kind)
app = typer.Typer(add_completion=False)


def _prepare(
    folder: Path, make: Callable[[], FasterRCNN], labels: Sequence[str], images: Sequence[Path]
) -> None:
    """Writes the model in each contender's form. Both int8 forms are calibrated on `images`."""
    _prepare_rivals(folder, make, images)
    if not (folder / "ours").exists():
        roiserve.import_torchvision(make(), folder / "ours", labels)
        calibrate_folder(folder / "ours", images)


def _prepare_rivals(folder: Path, make: Callable[[], FasterRCNN], images: Sequence[Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / models.GRAPH).exists():
        torch.save(make(), folder / models.PICKLE)
        models.export(folder, models.decode(images[0].read_bytes()))
    if not (folder / models.INT8_GRAPH).exists():
        command = [PEERS_PYTHON, "-m", models.__name__, folder, *images]
        subprocess.run(list(map(str, command)), check=True)


def _prepare_tuned(folder: Path, make: Callable[[], FasterRCNN], images: Sequence[Path]) -> None:
    """Tunes our model on the images without their labels, and gives the rivals its settings."""
    tuned = folder / TUNED / "ours"
    if not tuned.exists():
        with TemporaryDirectory() as unlabelled:
            for image in images:
                shutil.copy(image, unlabelled)
            command = [sys.executable, "-m", "roiserve", "tune", folder / "ours", unlabelled]
            subprocess.run(list(map(str, [*command, "--out", tuned, "--device=cpu"])), check=True)
    spec = open_folder(str(tuned)).spec
    assert isinstance(spec, RcnnSpec)
    _prepare_rivals(tuned.parent, lambda: with_tuned_settings(make(), spec), images[::4])


def _detections(answer: Any, labels: Sequence[str]) -> list[Detection]:
    if isinstance(answer, Result):
        return [
            Detection(detection.label, detection.score, detection.box)
            for detection in answer.detections
        ]
    rows = zip(*(answer[name].tolist() for name in ("labels", "scores", "boxes")), strict=True)
    return [Detection(labels[label - 1], score, box) for label, score, box in rows]


def _masks(answer: Any, size: Size) -> list[str]:
    if isinstance(answer, Result):
        return [detection.mask.counts for detection in answer.detections if detection.mask]
    maps, boxes = (torch.from_numpy(answer[name]) for name in ("masks", "boxes"))
    pasted = paste_masks_in_image(maps, boxes, size) >= 0.5
    return [coco_masks.encode(np.asfortranarray(mask[0]))["counts"] for mask in pasted]


def _compare_speed(
    folder: Path, images: list[bytes], only: str, rounds: int, judge: _Judge, with_latency: bool
) -> None:
    """Prints a row for each contender. They take turns, so that a slow spell hits them alike."""
    kinds, busy, lone = only.split(","), dict[str, list[Round]](), dict[str, list[float]]()
    with ExitStack() as stack:
        running = {
            x: stack.enter_context(running_contender(x, folder, images, _CALLERS)) for x in kinds
        }
        for kind in kinds * rounds:
            busy.setdefault(kind, []).append(running[kind].run(images, _CALLERS))
            if with_latency:
                lone.setdefault(kind, []).extend(running[kind].run(images, 1).latencies)
        megabytes = {kind: running[kind].peak_megabytes() for kind in kinds}

    rates = {kind: [len(images) / run.seconds for run in busy[kind]] for kind in kinds}
    rivals = [kind for kind in kinds if not kind.startswith("roiserve") and TUNED not in kind]
    best = max(rivals or kinds, key=lambda kind: median(rates[kind]))
    for kind in kinds:
        cells = [NAMES[kind], _spread(rates[kind]), _spread(np.divide(rates[kind], rates[best]))]
        if with_latency:
            cells += [f"{1000 * latency:.0f}" for latency in np.percentile(lone[kind], (50, 90))]
        cells += [judge(busy[kind][-1].answers), f"{megabytes[kind]:,.0f}"]
        print("|", " | ".join(cells), "|")


def _spread(values: Any) -> str:
    return f"{np.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


@app.command()
def trained(
    out: Path,
    rounds: int = 3,
    only: _Only = _EVERY,
    latency: Annotated[bool, typer.Option(help="Also time a lone caller.")] = True,
    work: Path = Path("build/compare"),
) -> None:
    """The model that `benchmarks.penn_fudan` or `.aerial_cars` wrote to OUT, on its test split."""
    has_masks = (out / penn_fudan.WEIGHTS_FILE).exists()
    weights = out / (penn_fudan.WEIGHTS_FILE if has_masks else aerial_cars.WEIGHTS_FILE)

    def make() -> FasterRCNN:
        model = penn_fudan.mask_rcnn() if has_masks else aerial_cars.faster_rcnn()
        model.load_state_dict(torch.load(weights)["model"])
        return model.eval()

    def judge(answers: Sequence[Any]) -> str:
        boxes = [_detections(answer, [label]) for answer in answers]
        scores = [coco_box_ap(data.test, boxes)]
        if has_masks:
            sizes = (image.size for image in data.test)
            scores.append(coco_mask_ap(data.test, boxes, list(map(_masks, answers, sizes))))
        return " | ".join(f"{by_class[label].ap:.1f}" for by_class in scores)

    data, folder = read_dataset(out / "data"), work / weights.stem
    (label,) = {label for image in data.train for label in image.labels}
    training = [image.path for image in data.train]
    _prepare(folder, make, [label], training[::4])
    if TUNED in only:
        _prepare_tuned(folder, make, training)
    print(describe_machine(torch.device("cpu")))
    columns = [*["p50", "p90"] * latency, "Box AP", *["Mask AP"] * has_masks, "Peak MB"]
    print("| | Images per second | Over the best untuned rival |", " | ".join(columns), "|")
    images = [image.path.read_bytes() for image in data.test]
    _compare_speed(folder, images, only, rounds, judge, with_latency=latency)


@app.command()
def seeded(
    images: Path,
    count: int = 12,
    rounds: int = 3,
    only: _Only = _UNTUNED,
    work: Path = Path("build/compare"),
) -> None:
    """A Faster R-CNN R50-FPN at its full size: a real ResNet-50 under seeded heads."""

    def judge(answers: Sequence[Any]) -> str:
        likes = []
        for answer, expected_boxes in zip(answers, expected, strict=True):
            found = _detections(answer, labels)
            for detection in expected_boxes:
                boxes = torch.tensor(
                    [other.box for other in found if other.label == detection.label]
                )
                likes.append(
                    bool(
                        (
                            box_iou(torch.tensor([detection.box]), boxes.view(-1, 4)) > _LIKE_IOU
                        ).any()
                    )
                )
        return f"{np.mean(likes):.0%}"

    paths, labels = find_images(images), list(map(str, range(1, 91)))
    if len(paths) < count + 8:
        raise typer.BadParameter("calibration needs 8 images beyond --count")
    make = partial(torchvision_model, "fasterrcnn_resnet50_fpn", classes=len(labels))
    _prepare(work / "seeded", make, labels, paths[-8:])
    files, predict = (
        [path.read_bytes() for path in paths[:count]],
        competitors.eager(work / "seeded"),
    )
    expected = [_detections(predict(models.decode(file)), labels) for file in files]
    print(describe_machine(torch.device("cpu")))
    print("| | Images per second | Over the best rival | Like boxes | Peak MB |")
    _compare_speed(work / "seeded", files, only, rounds, judge, with_latency=False)


if __name__ == "__main__":
    app()
