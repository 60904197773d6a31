"""What each precision costs a Mask R-CNN that has learnt: python -m benchmarks.mask_accuracy OUT

OUT is the folder that `benchmarks.penn_fudan` wrote. The import goes there too.
"""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

import torch
import typer
from PIL import Image

from benchmarks.penn_fudan import DATA_FOLDER, WEIGHTS_FILE, mask_rcnn
from roiserve.cli.main import app
from roiserve.comparison.predictions import Predictions
from roiserve.core.instances import Detection
from roiserve.engines.engine import Engine
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.spec import RcnnSpec
from roiserve.store.folder import load_model, open_folder
from roiserve.system.allocator import keep_freed_memory
from roiserve.training.coco_eval import coco_box_ap, coco_mask_ap
from roiserve.training.datasets import LabelledImage, read_dataset
from testing.rounding_engine import RoundingEngine
from testing.source_models import torchvision_predictions


def _import(out: Path) -> str:
    """As a user would: from the file, with a check, and calibrated on the training images."""
    folder, labels, training = out / "model", out / "labels.txt", out / DATA_FOLDER / "train"
    shutil.rmtree(folder, ignore_errors=True)
    labels.write_text("person")
    flags = {"out": folder, "labels": labels, "check": training, "calibrate": training}
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    settings = ["--short-side=256", "--long-side=352", "--epsilon=1e-5"]  # not tuned from COCO's
    app(["import", str(out / WEIGHTS_FILE), *arguments, *settings], standalone_mode=False)
    return str(folder)


def _answer(engine: Engine, image: LabelledImage) -> Predictions:
    (instances,) = engine.run([image.decode(engine.sizing)]).instances
    return Predictions.from_instances(instances, image.size, engine.spec)


def _print_row(
    name: str, answer: Callable[[LabelledImage], Predictions], images: list[LabelledImage]
) -> None:
    answers = list(map(answer, images))
    boxes = [[Detection(x.label, x.score, x.box) for x in answer.detections] for answer in answers]
    masks = [[x.mask.counts for x in answer.detections if x.mask] for answer in answers]
    scores = (coco_box_ap(images, boxes), coco_mask_ap(images, boxes, masks))
    print(f"| {name} | {scores[0]['person'].ap:.2f} | {scores[1]['person'].ap:.2f} |", flush=True)


def main(out: Path) -> None:
    keep_freed_memory()
    folder, images = _import(out), read_dataset(out / DATA_FOLDER).test
    spec, model = cast(RcnnSpec, open_folder(folder).spec), mask_rcnn().eval()
    model.load_state_dict(torch.load(out / WEIGHTS_FILE)["model"])

    print("| | Box AP | Mask AP |")
    _print_row(
        "torchvision",
        lambda x: torchvision_predictions(model, Image.open(x.path).convert("RGB"), spec),
        images,
    )
    for precision in ("fp32", "int8", "bf16"):
        engine = open_engine(folder, "cpu", PlanOptions("torch", precision))
        _print_row(f"`{precision}`", partial(_answer, engine), images)
    _print_row("`fp16`, emulated", partial(_answer, RoundingEngine(load_model(folder))), images)


if __name__ == "__main__":
    typer.run(main)
