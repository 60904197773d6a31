"""make build/peers && python -m benchmarks.compare --help"""

import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import torch
import typer
from pycocotools import mask as coco_masks
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.ops import box_iou

import roiserve
from benchmarks import penn_fudan
from benchmarks.compare import competitors, models
from benchmarks.compare.runners import NAMES, PEERS_PYTHON, Round, running_contender
from benchmarks.timing import describe_machine
from roiserve.convert.calibrate import calibrate_folder
from roiserve.core.images import Size
from roiserve.core.instances import Detection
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
app = typer.Typer(add_completion=False)


def _prepare(
    folder: Path, make: Callable[[], FasterRCNN], labels: Sequence[str], images: Sequence[Path]
) -> None:
    """Writes the model in each contender's form. Both int8 forms are calibrated on `images`."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / models.GRAPH).exists():
        torch.save(make(), folder / models.PICKLE)
        models.export(folder, models.decode(images[0].read_bytes()))
    if not (folder / "ours").exists():
        roiserve.import_torchvision(make(), folder / "ours", labels)
        calibrate_folder(folder / "ours", images)
    if not (folder / models.INT8_GRAPH).exists():
        command = [PEERS_PYTHON, "-m", models.__name__, folder, *images]
        subprocess.run(list(map(str, command)), check=True)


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
    rivals = [kind for kind in kinds if not kind.startswith("roiserve")]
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
    penn_fudan_out: Path, rounds: int = 3, only: _Only = _EVERY, work: Path = Path("build/compare")
) -> None:
    """The Mask R-CNN that `benchmarks.penn_fudan` trained, on its 50 held-out images."""

    def make() -> FasterRCNN:
        model = penn_fudan.mask_rcnn().eval()
        model.load_state_dict(torch.load(penn_fudan_out / penn_fudan.WEIGHTS_FILE)["model"])
        return model

    def judge(answers: Sequence[Any]) -> str:
        boxes = [_detections(answer, ["person"]) for answer in answers]
        masks = [
            _masks(answer, image.size) for answer, image in zip(answers, data.test, strict=True)
        ]
        scores = (coco_box_ap(data.test, boxes), coco_mask_ap(data.test, boxes, masks))
        return " | ".join(f"{by_class['person'].ap:.1f}" for by_class in scores)

    data = read_dataset(penn_fudan_out / penn_fudan.DATA_FOLDER)
    _prepare(work / "trained", make, ["person"], [labelled.path for labelled in data.train[::4]])
    print(describe_machine(torch.device("cpu")))
    print("| | Images per second | Over the best rival | p50 | p90 | Box AP | Mask AP | Peak MB |")
    images = [labelled.path.read_bytes() for labelled in data.test]
    _compare_speed(work / "trained", images, only, rounds, judge, with_latency=True)


@app.command()
def seeded(
    images: Path,
    count: int = 12,
    rounds: int = 3,
    only: _Only = _EVERY,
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
