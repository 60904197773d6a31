"""The mask and keypoint heads, in every engine and precision."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_masks
from torch.nn import functional
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints

from roiserve.comparison.predictions import Predictions
from roiserve.convert.calibrate import calibrate_folder
from roiserve.convert.export import export_folder
from roiserve.core.images import RowLimit, Size
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.images.decoder import decode
from roiserve.models.two_stage.instance_heads.peaks import ExactPeaks, PeakSearch
from roiserve.store.folder import load_model, open_folder
from testing.environment import ON_X86
from testing.seeded import encode, photo

seeds = pytest.mark.parametrize("seed", range(12))


@seeds
@pytest.mark.parametrize("peaks", [ExactPeaks(), PeakSearch()], ids=["exact", "search"])
def test_peaks_are_those_of_the_resized_heatmap(seed, peaks):
    torch.manual_seed(seed)
    maps = functional.interpolate(torch.randn(4, 5, 4 + 2 * seed, 4 + 2 * seed), 28, mode="bicubic")
    maps = functional.interpolate(maps, scale_factor=2, mode="bilinear")
    sizes = (1000 ** torch.rand(4, 2)).floor()
    points, scores = heatmaps_to_keypoints(maps, functional.pad(sizes, (2, 0)))
    pixels, values = peaks(maps, sizes)
    torch.testing.assert_close(values, scores, rtol=0, atol=1e-4)
    assert (pixels + 0.5 - points[..., :2]).abs().max() <= 1


PICTURE = photo(260, 180)

PHOTO = encode(PICTURE)


def test_the_cpu_runs_the_heads_only_for_what_is_asked(folder_of):
    model, rows = load_model(str(folder_of("whole"))), []
    model.detector.masks.predictors[0].register_forward_pre_hook(
        lambda _, x: rows.append(len(x[0]))
    )
    engine = CpuEngine(model, Plan())
    image = decode(PHOTO, engine.sizing)
    (everything,) = engine.run([image]).instances
    for limit, count in (
        (RowLimit(max_rows=0), 0),
        (RowLimit(max_rows=11), 11),
        (RowLimit(min_score=everything.scores[2]), 3),
    ):
        rows.clear()
        (some,) = engine.run([replace(image, row_limit=limit)]).instances
        assert sum(rows) == count
        np.testing.assert_allclose(
            some.extras["masks"][:count], everything.extras["masks"][:count], atol=1e-4
        )


def with_a_tie_undone(keypoints, expected):
    """Rounding decides between neighbouring pixels of equal logits. One keypoint may have that."""
    distances = np.abs(keypoints - expected)[..., :2].max(-1)
    is_equal = np.abs(keypoints - expected)[..., 2] < 1e-5
    is_tie = is_equal & (distances > 1) & (distances < 2)  # a pixel is a little under 2 here
    assert is_tie.sum() <= 1
    return np.where(is_tie[..., None], expected, keypoints)


def assert_gives_the_cpus_extras(engine, folder):
    plain = CpuEngine(load_model(str(folder)), Plan())
    images = [decode(encode(photo(260, 180, seed)), plain.sizing) for seed in range(3)]
    images[0] = replace(images[0], row_limit=RowLimit(max_rows=0))
    images[1] = replace(images[1], row_limit=RowLimit(max_rows=5))
    engine.prepare(images)
    for count, image, ours in zip((0, 5, 20), images, engine.run(images).instances, strict=True):
        (expected,) = plain.run([image]).instances
        for name, values in expected[:count].extras.items():
            found = ours[:count].extras[name]
            if name == "keypoints":
                found = with_a_tie_undone(found, values)
            np.testing.assert_allclose(found, values, atol=2e-3)
    assert len(engine.run(images[:1]).instances[0]) == 20


@pytest.mark.slow
def test_in_onnx_runtime(folder_of, tmp_path):
    export_folder(open_folder(str(folder_of("whole"))), tmp_path / "out")
    engine = open_engine(str(tmp_path / "out"), "cpu", PlanOptions("onnxruntime"))
    assert_gives_the_cpus_extras(engine, folder_of("whole"))


@pytest.mark.slow
def test_in_cuda_graphs(gpu, folder_of):
    plan = Plan(batch_size=4, graphs=True, tuned_kernels=True, fusion=True)
    engine = CudaEngine(load_model(str(folder_of("whole"))), gpu, plan)
    assert_gives_the_cpus_extras(engine, folder_of("whole"))


@pytest.mark.slow
def test_the_heads_in_lower_precision(folder_of, tmp_path):
    def masks(precision):
        engine = open_engine(str(tmp_path), "cpu", PlanOptions(precision=precision, batch_size=1))
        engine.prepare(next(engine.warm_up_batches()))
        (found,) = engine.run([decode(PHOTO, engine.sizing)]).instances
        whole = Predictions.from_instances(found, Size(180, 260), engine.spec)
        return [one.mask.rle for one in whole.detections]

    open_folder(str(folder_of("whole"))).copy_to(tmp_path)
    PICTURE.save(tmp_path / "a.png")
    calibrate_folder(tmp_path, [tmp_path / "a.png"])
    exact = masks("fp32")
    for precision in ["bf16", *["int8"] * ON_X86]:
        rounded = masks(precision)
        overlaps = coco_masks.iou(exact, rounded, [0] * len(rounded))
        assert np.median(overlaps.max(1)) > 0.7, precision
