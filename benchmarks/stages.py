"""Each stage's time and share of the CPU's peak: python -m benchmarks.stages MODEL IMAGE"""

import time
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median

import torch
import typer
from torch import Tensor, nn

from benchmarks.timing import describe_machine
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode_file
from roiserve.models.layers.conv import Conv, Int8Mode
from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize.calibration import ActivationStatistics
from roiserve.optimize.int8 import Int8Conv
from roiserve.optimize.onednn import OneDnnConv
from roiserve.store.folder import load_model
from roiserve.system.allocator import keep_freed_memory


def _products_by_stage(model: str, image: Path) -> Counter[str]:
    """The multiplications in the plain model's convolutions and fully connected layers."""

    def count(stage: str, layer: nn.Conv2d | nn.Linear, _: object, output: Tensor) -> None:
        products[stage] += output.numel() * layer.weight[0].numel()

    loaded, products = load_model(model), Counter[str]()
    for name, layer in loaded.detector.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(partial(count, name.partition(".")[0]))
    settings = loaded.spec.preprocessing
    images = [decode_file(image, settings.sizing)]
    loaded.detector(Collator(settings)(images, limit_rows=True))
    return products


def _peak_products_per_second(precision: str) -> float:
    """oneDNN's best rate on a large direct convolution, which is close to the hardware's."""
    conv, unit = Conv(256, 256, 3, int8=Int8Mode.INPUT), torch.tensor([0.0, 1.0])
    input = torch.rand(1, 256, 64, 96).contiguous(memory_format=torch.channels_last)
    layer: nn.Module = OneDnnConv(conv)
    if precision == "int8":
        layer, input = (
            Int8Conv(conv, ActivationStatistics(unit, unit, torch.zeros(256))),
            input.byte(),
        )
    times = []
    for _ in range(30):
        started = time.perf_counter()
        layer(input)
        times.append(time.perf_counter() - started)
    return 64 * 96 * conv.weight.numel() / min(times)


@torch.no_grad()
def main(model: str, image: Path, precision: str = "int8", rounds: int = 9) -> None:
    """PRECISION is int8 or fp32. Winograd's method skips products, so a share may pass 100%."""
    keep_freed_memory()
    products = _products_by_stage(model, image)
    engine = open_engine(model, "cpu", PlanOptions("torch", precision))
    decoded = decode_file(image, engine.sizing)
    runs = [engine.run([decoded]).stage_seconds for _ in range(rounds)]
    peak = _peak_products_per_second(precision)
    print(f"{describe_machine(engine.device)}; {decoded.canvas}; a peak of {peak / 1e9:.0f} GMAC/s")
    print("| Stage | GMAC | ms | Share of the peak |")
    for stage in runs[0]:
        seconds = median(run[stage] for run in runs)
        share = products[stage] / seconds / peak
        print(f"| `{stage}` | {products[stage] / 1e9:.1f} | {1000 * seconds:.1f} | {share:.0%} |")


if __name__ == "__main__":
    typer.run(main)
