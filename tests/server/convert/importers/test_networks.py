"""Each kind of network gives the answers that were recorded from its real framework."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from roiserve.convert.precision_check import TOP_INSTANCES_LIMIT
from roiserve.core.errors import ImageError
from roiserve.core.images import Crop, Size
from roiserve.engines.autotune import measurement
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.images.decoder import decode, decode_crop
from roiserve.images.tiles import tile_grid
from roiserve.models.backbones.registry import output_maps
from roiserve.models.preprocessing.collate import Collator
from roiserve.models.two_stage.box_heads.res5 import Res5BoxHead
from roiserve.models.two_stage.detector import TwoStageDetector
from roiserve.optimize import cpu_supports_precision, optimize_for_cpu
from roiserve.optimize.calibration import collect_statistics
from roiserve.optimize.res5 import ProjectedRes5Head
from roiserve.store.folder import load_model, open_folder
from roiserve_ops import Selected
from testing import cuda_on_cpu, exports
from testing.mock_cuda.counters import counting
from testing.seeded import encode
from testing.server_process import roiserve_here
from testing.source_models import (
    answers_of,
    assert_agree_whole,
    photo,
    recorded_answer,
    restore_recorded,
)

pytestmark = pytest.mark.slow
TITLES = {
    "detectron2_c4_mask": "Mask R-CNN, on resnet50-C4",
    "detectron2_dc5_mask": "Mask R-CNN, on resnet50-DC5",
    "detectron2_deformable": "Mask R-CNN, on resnet50 with deformable convolution",
    "detectron2_modulated_group_norm": "Mask R-CNN, on resnext50_32x4d with GroupNorm and deform",
    "detectron2_retinanet": "RetinaNet, on resnet18",
    "detectron2_retinanet_group_norm": "RetinaNet, on resnet18",
    "detectron2_unresized": "Faster R-CNN, on resnet18",
    "mmdetection_c4_mask": "Mask R-CNN, on resnet50-C4",
    "mmdetection_dc5": "Faster R-CNN, on resnet18-DC5",
    "mmdetection_deformable_cascade": "Cascade R-CNN, on resnet50 with deformable convolution",
    "mmdetection_deformable_pooling": "Faster R-CNN, on resnet18",
    "mmdetection_mask_scoring": "Mask Scoring R-CNN, on resnet18",
    "mmdetection_modulated": "Faster R-CNN, on resnet50 with deformable convolution",
    "mmdetection_pafpn": "Faster R-CNN, on resnet18 with a PAFPN",
    "mmdetection_retinanet": "RetinaNet, on resnet18",
    "mmdetection_retinanet_unusual": "RetinaNet, on resnet18 with a PAFPN",
    "mmdetection_seesaw_cascade": "Cascade Mask R-CNN, on resnet18",
    "mmdetection_sigmoid": "Faster R-CNN, on resnet18",
    "mmdetection_soft_nms": "Faster R-CNN, on resnet18",
    "mmdetection_unresized_without_p2": "Faster R-CNN, on resnet18",
}
# Between them, these have every layer and operator that the others have.
DISTINCT = [
    "detectron2_c4_mask",
    "mmdetection_deformable_pooling",
    "mmdetection_mask_scoring",
    "mmdetection_modulated",
    "mmdetection_retinanet_unusual",
]
FASTEST = Plan("torch", "fp16", 2, graphs=True, tuned_kernels=True, fusion=True)


def assert_recorded_answers(engine, answers):
    for size, answer in answers.items():
        expected = recorded_answer(answer, size, engine.spec).above(
            engine.spec.thresholds.min_score
        )
        assert_agree_whole(engine, photo(*size), expected, at_least=10)


@pytest.mark.parametrize("name", TITLES)
def test_in_pytorch(imported, caplog, name):
    folder, printed, answers = imported(name)
    assert f"'s {TITLES[name]}" in printed
    assert "guessed" not in printed
    assert "warning" not in caplog.text
    assert_recorded_answers(open_engine(folder, "cpu", PlanOptions("torch", "fp32")), answers)


@pytest.mark.parametrize("name", DISTINCT)
def test_in_onnx_runtime(imported, monkeypatch, name):
    folder, _, answers = imported(name)
    exports.export_in_this_process(monkeypatch)
    engine = open_engine(folder, "cpu", PlanOptions("onnxruntime", "fp32"))
    assert_recorded_answers(engine, answers)
    images = photo(113, 150), photo(113, 150).rotate(180)
    alone, (_, in_batch) = *answers_of(engine, images[1]), answers_of(engine, *images)
    torch.testing.assert_close(in_batch.scores, alone.scores, atol=1e-4, rtol=0)


@cuda_on_cpu.cases("name", DISTINCT, gpu_only=sorted(TITLES.keys() - set(DISTINCT)))
def test_in_the_cuda_engine(gpu, imported, name):
    folder, _, answers = imported(name)
    engine = CudaEngine(load_model(folder), gpu, replace(FASTEST, precision="fp32"))
    size = next(iter(answers))
    assert_recorded_answers(engine, {size: answers[size]})


@pytest.mark.mock_cuda
@pytest.mark.parametrize("name", [*DISTINCT, "mmdetection_swin_mask", "mmdetection_convnext_mask"])
def test_in_cuda_graphs(imported, name):
    engine = CudaEngine(load_model(imported(name)[0]), torch.device("cuda", 0), FASTEST)
    images = [decode(encode(photo(113, 150)), engine.sizing)] * 2
    engine.prepare(images)
    with counting() as counts:
        assert len(engine.run(images).instances) == 2
    assert engine.plan == FASTEST
    assert counts.replays
    assert (counts.cudnn_plans, counts.captures) == (0, 0)
    assert counts.launches <= 16


@pytest.mark.skipif(not cpu_supports_precision("int8"), reason="needs an x86 CPU")
@pytest.mark.parametrize("name", [*DISTINCT, "mmdetection_dc5", "mmdetection_retinanet"])
@torch.inference_mode()
def test_in_int8_the_best_scores_stay_close(imported, name):
    model = load_model(imported(name)[0])
    image = decode(encode(photo(113, 150)), model.spec.preprocessing.sizing)
    image = replace(image, row_limit=TOP_INSTANCES_LIMIT)
    batch, detector = Collator(model.spec.preprocessing)([image], limit_rows=True), model.detector
    if isinstance(detector, TwoStageDetector):  # seeded proposals nearly tie, so keep float's
        proposals = []
        detector.proposals.register_forward_hook(lambda *call: proposals.append(call[-1]))
        detector.proposals.register_forward_hook(lambda *_: proposals[0])
    exact = detector.eval()(batch)
    optimize_for_cpu(detector, int8=collect_statistics(detector, [batch]))
    rounded = detector(batch)
    assert not torch.equal(rounded.scores, exact.scores)
    torch.testing.assert_close(rounded.scores[:, :5], exact.scores[:, :5], rtol=0.25, atol=0)


@pytest.mark.parametrize("name", ["mmdetection_retinanet", "mmdetection_mask_scoring"])
def test_looking_for_one_class_finds_at_least_what_all_classes_gave(imported, name):
    engine = open_engine(imported(name)[0], "cpu", PlanOptions("torch", "fp32"))
    image = decode(encode(photo(113, 150)), engine.sizing)
    (everything,) = engine.run([image]).instances
    chosen = everything.class_ids[0]
    class_mask = (torch.arange(len(engine.spec.labels)) == chosen).numpy()
    (only,) = engine.run([replace(image, class_mask=class_mask)]).instances
    assert set(only.class_ids) == {chosen}
    expected = everything.scores[everything.class_ids == chosen]
    assert all(abs(only.scores - score).min() < 1e-5 for score in expected)


def test_an_image_too_large_to_keep_its_size_is_refused_but_may_be_tiled(imported):
    sizing = open_folder(imported("detectron2_unresized")[0]).spec.preprocessing.sizing
    assert decode(encode(photo(2560, 70)), sizing).resized == (2560, 70)
    too_tall = photo(2561, 70)
    with pytest.raises(ImageError, match=r"does not resize, and takes up to 2560 by 2048 .* tiles"):
        decode(encode(too_tall), sizing)
    with pytest.raises(ImageError, match="does not resize"):
        tile_grid(Size(6000, 6000), 2561, sizing)
    assert len(tile_grid(Size(6000, 6000), 2560, sizing)) > 4
    assert decode_crop(too_tall, Crop(0, 0, 70, 2561), sizing).resized == (2560, 70)


def test_detectron2s_res5_head_takes_no_notice_of_res5_dilation(tmp_path):
    restore_recorded("detectron2_c4_mask", tmp_path)
    config = (tmp_path / "config.yaml").read_text()
    assert "RES5_DILATION: 1" in config
    (tmp_path / "config.yaml").write_text(config.replace("RES5_DILATION: 1", "RES5_DILATION: 2"))
    roiserve_here("import", tmp_path / "model.pth", "--out", tmp_path / "out")
    assert not open_folder(str(tmp_path / "out")).spec.backbone.dilated


@pytest.mark.parametrize("stride_in_1x1", [True, False])
@torch.no_grad()
def test_res5_may_convolve_before_it_pools(imported, stride_in_1x1):
    spec = open_folder(imported("detectron2_c4_mask")[0]).spec
    backbone = spec.backbone.model_copy(update={"stride_in_1x1": stride_in_1x1})
    spec = spec.model_copy(update={"backbone": backbone})
    plain = Res5BoxHead(spec, output_maps(backbone), spec.roi_head.delta_weights)
    corners = torch.rand(2, 3, 2) * 200 - 50  # some reach outside the map
    boxes = torch.cat([corners, corners + torch.rand(2, 3, 2) * 300], dim=-1)
    proposals = Selected(torch.zeros(2, 3), boxes, torch.ones(2, 3), torch.tensor([3, 3]))
    inputs = [30 * torch.randn(2, 1024, 9, 12)], proposals, torch.tensor([[144.0, 192.0]] * 2)
    for ours, expected in zip(ProjectedRes5Head(plain)(*inputs), plain(*inputs), strict=True):
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


def test_the_gpus_trial_lowers_the_threshold_before_soft_nms_too(imported):
    model = measurement._load_with_low_threshold(Path(imported("mmdetection_soft_nms")[0]))
    assert model.detector.suppression.min_candidate_score == measurement.MIN_SCORE
