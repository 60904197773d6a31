"""What fp16 costs a model, found by rounding on a CPU.

python -m benchmarks.half_precision MODEL DATA
"""

from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch
import typer
from torch import nn

from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.store.folder import Model, load_model
from roiserve.system.allocator import keep_freed_memory
from roiserve.training.datasets import read_dataset
from roiserve.training.voc_eval import average_precisions
from testing.rounding_engine import RoundingEngine


def use_unit_std(model: Model) -> Model:
    """The same function, on pixels that are not divided by their deviation, as in Caffe."""
    preprocessing = model.spec.preprocessing
    stem = next(layer for layer in model.detector.modules() if isinstance(layer, nn.Conv2d))
    stem.weight.data /= torch.tensor(preprocessing.std)[:, None, None]
    preprocessing = preprocessing.model_copy(update={"std": (1.0, 1.0, 1.0)})
    return replace(model, spec=model.spec.model_copy(update={"preprocessing": preprocessing}))


def main(model: str, data: Path, count: int = 1000, unit_std: bool = False) -> None:
    """On the first `count` test images. --unit-std adds a row for the model with a `std` of 1."""
    keep_freed_memory()
    images = read_dataset(data).test[:count]
    engines = {
        "fp32": CpuEngine(load_model(model), Plan()),
        "fp16": RoundingEngine(load_model(model)),
    }
    if unit_std:
        engines["fp16, with a `std` of 1"] = RoundingEngine(use_unit_std(load_model(model)))
    print(f"| {model}, {len(images)} images | mAP | Largest activation |\n| --- | ---: | ---: |")
    for name, engine in engines.items():
        answers = (engine.run([image.decode(engine.sizing)]).instances[0] for image in images)
        accuracy = mean(average_precisions(images, answers).values())
        largest = f"{engine.largest_activation:.0f}" if isinstance(engine, RoundingEngine) else ""
        print(f"| {name} | {accuracy:.2f} | {largest} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
