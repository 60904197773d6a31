"""Runs one candidate plan on the sample images, and times it. This is the child's work."""

import io
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import torch
from PIL import Image

from roiserve.core.images import DecodedImage, RowLimit
from roiserve.core.instances import Instances
from roiserve.engines.autotune.parity import MIN_SCORE, ROWS_WITH_EXTRAS
from roiserve.engines.autotune.search import Measurement
from roiserve.engines.autotune.self_check import check_fusion, check_kernels
from roiserve.engines.device_errors import translate_device_errors
from roiserve.engines.engine import DTYPES, Engine
from roiserve.engines.hardware import release_memory
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.images.decoder import decode
from roiserve.images.size_policy import SizePolicy
from roiserve.spec import ImportedSpec
from roiserve.store.folder import Model, ModelFolder, open_folder
from roiserve_ops.serving.build import use_tuned_kernels

SAMPLE_IMAGES = sorted((Path(__file__).parent / "sample_images").glob("*.jpg"))
_UPRIGHT_CROP = (80, 0, 305, 300)
_MAX_ROUNDS, _SECONDS_TO_TIME = 10, 2.0


def reference_answers(path: Path) -> list[Instances]:
    """What the model finds in each image in float32: the answers that a GPU has to give."""
    engine = CpuEngine(_load_with_low_threshold(path), Plan())
    return [engine.run([image]).instances[0] for image in sample_images(engine.sizing)]


def measure(path: Path, device: torch.device, plan: Plan, *, memory_share: float) -> Measurement:
    """Raises if the plan's kernels disagree with the CPU's. `memory_share` caps its memory."""
    torch.cuda.set_device(device)
    torch.cuda.set_per_process_memory_fraction(memory_share, device)
    release_memory()
    use_tuned_kernels(plan.tuned_kernels)
    model = _load_with_low_threshold(path)
    with translate_device_errors(device):
        check_kernels(device, model.spec.family)
        if plan.fusion:
            check_fusion(device, DTYPES[plan.precision])
    return _measure_engine(CudaEngine(model, device, plan))


def _load_with_low_threshold(path: Path) -> Model:
    spec = open_folder(str(path)).spec
    thresholds = spec.thresholds.model_copy(update={"min_score": MIN_SCORE})
    lowered: dict[str, object] = {"thresholds": thresholds}
    if isinstance(spec, ImportedSpec):
        lowered["min_candidate_score"] = None
    return ModelFolder(path, spec.model_copy(update=lowered)).load()


def sample_images(sizing: SizePolicy) -> list[DecodedImage]:
    """Images of one size, and last an upright crop, which most models put on another canvas."""
    with Image.open(SAMPLE_IMAGES[0]) as first:
        first.crop(_UPRIGHT_CROP).save(upright := io.BytesIO(), "BMP")
    files = [*(path.read_bytes() for path in SAMPLE_IMAGES), upright.getvalue()]
    row_limit = RowLimit(max_rows=ROWS_WITH_EXTRAS)
    return [replace(decode(file, sizing), row_limit=row_limit) for file in files]


def _measure_engine(engine: Engine) -> Measurement:
    """Runs the largest batch, in which the images repeat, and then the upright image alone."""
    images = sample_images(engine.sizing)
    *landscape, upright = range(len(images))
    answers: list[tuple[int, Instances]] = []
    seconds, planned_size = [], engine.plan.batch_size
    for indices in (list(islice(cycle(landscape), engine.plan.batch_size)), [upright]):
        indices = indices[: _prepare_largest(engine, images[indices[0]], len(indices))]
        batch = [images[index] for index in indices]
        seconds.append((len(batch), _min_seconds(engine, batch)))
        answers += zip(indices, engine.run(batch).instances, strict=True)
    return Measurement(answers, seconds, engine.plan.batch_size < planned_size)


def _prepare_largest(engine: Engine, image: DecodedImage, count: int) -> int:
    """Prepares a batch of `count`, or the largest that fits, and returns its size.

    Its pixels are blank, so a graph that remembered its input would be caught.
    """
    blank = replace(image, pixels=image.pixels * 0)
    while True:
        batch_size = engine.plan.batch_size
        count = min(count, batch_size)
        engine.prepare([blank] * count)
        if engine.plan.batch_size == batch_size:
            return count


def _min_seconds(engine: Engine, batch: Sequence[DecodedImage]) -> float:
    times: list[float] = []
    while len(times) < _MAX_ROUNDS and sum(times[1:]) < _SECONDS_TO_TIME:
        started = time.perf_counter()
        engine.run(batch)
        times.append(time.perf_counter() - started)
    return min(times)
