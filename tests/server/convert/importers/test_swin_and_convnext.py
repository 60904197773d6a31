"""Swin and ConvNeXt give MMDetection's recorded answers, and torchvision's own."""

import logging
import warnings
from dataclasses import replace

import pytest
import torch
from torch.export import Dim
from torchvision.models import convnext, detection, swin_transformer
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import roiserve
from roiserve.convert.importers.rcnn.configs.mmdetection import read_mmdetection
from roiserve.convert.importers.rcnn.from_file import import_file
from roiserve.convert.importers.rcnn.module_parity import has_same_pyramid
from roiserve.convert.importers.rcnn.refusals import UnsupportedBackboneError
from roiserve.convert.importers.rcnn.settings import ImportOptions, ImportSettings
from roiserve.convert.precision_check import TOP_INSTANCES_LIMIT
from roiserve.core.errors import ModelError, PrecisionOverflowError
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.images.decoder import decode
from roiserve.models.backbones.registry import TRUNKS
from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize import cpu_supports_precision, optimize_for_cpu
from roiserve.optimize.calibration import collect_statistics
from roiserve.spec.backbone import BackboneSpec
from roiserve.store.folder import load_model
from testing import cuda_on_cpu
from testing.checkpoints import changed
from testing.seeded import encode, seed_weights
from testing.server_process import roiserve_here
from testing.source_models import (
    SMALL,
    SMALL_FLAGS,
    assert_agree_whole,
    assert_matches_torchvision,
    photo,
    recorded_answer,
)

TITLES = {
    "mmdetection_swin_mask": "Mask R-CNN, on swin",
    "mmdetection_swin_retinanet_unusual": "RetinaNet, on swin",
    "mmdetection_convnext_mask": "Mask R-CNN, on convnext",
    "mmdetection_convnext_retinanet_unusual": "RetinaNet, on convnext",
}
MASK_RCNNS = ["mmdetection_swin_mask", "mmdetection_convnext_mask"]
FASTEST = Plan("torch", "fp16", 2, graphs=True, tuned_kernels=True, fusion=True)
WIDTHS = [8, 16, 32, 64]


def assert_recorded_answers(engine, answers):
    for size, answer in answers.items():
        assert_agree_whole(engine, photo(*size), recorded_answer(answer, size, engine.spec))


@pytest.mark.slow
@pytest.mark.parametrize("name", TITLES)
def test_mmdetections_answers(imported, caplog, name):
    folder, printed, answers = imported(name)
    assert f"MMDetection's {TITLES[name]}." in printed
    assert "guessed" not in printed
    assert "warning" not in caplog.text
    assert_recorded_answers(open_engine(folder, "cpu", PlanOptions("torch", "fp32")), answers)


@cuda_on_cpu.cases("name", MASK_RCNNS, [])
def test_in_the_cuda_engine(gpu, imported, name):
    folder, _, answers = imported(name)
    engine = CudaEngine(load_model(folder), gpu, replace(FASTEST, precision="fp32"))
    size = next(iter(answers))
    assert_recorded_answers(engine, {size: answers[size]})


@cuda_on_cpu.cases(
    "name, layer",
    [
        ("mmdetection_swin_mask", "qkv"),
        ("mmdetection_swin_mask", "mlp.expand"),
        ("mmdetection_convnext_mask", "depthwise"),
    ],
    [],
)
def test_an_overflow_in_the_trunk_is_noticed(gpu, imported, name, layer):
    def overflow(_, inputs, output):
        output[0, 0, 0] = -torch.inf

    engine = CudaEngine(load_model(imported(name)[0]), gpu, replace(FASTEST, graphs=False))
    images = [decode(encode(photo(20, 150)), engine.sizing)]
    assert len(engine.run(images).instances[0])
    block = engine._detector.backbone.trunk.stages[3][0]
    block.get_submodule(layer).register_forward_hook(overflow)
    with pytest.raises(PrecisionOverflowError):
        engine.run(images)


@pytest.mark.parametrize("name", MASK_RCNNS)
@torch.inference_mode()
def test_in_bf16_the_maps_stay_close(imported, name):
    trunk = load_model(imported(name)[0]).detector.backbone.trunk
    pixels = random_pixels(2, 64, 96).contiguous(memory_format=torch.channels_last)
    exact = trunk(pixels)
    optimize_for_cpu(trunk, torch.bfloat16)
    for ours, theirs in zip(trunk(pixels.bfloat16()), exact, strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.skipif(not cpu_supports_precision("int8"), reason="needs an x86 CPU")
@pytest.mark.parametrize(
    "name", ["mmdetection_swin_mask", "mmdetection_convnext_retinanet_unusual"]
)
@torch.inference_mode()
def test_in_int8_the_best_scores_stay_close(imported, name):
    model = load_model(imported(name)[0])
    image = decode(encode(photo(60, 150)), model.spec.preprocessing.sizing)
    image = replace(image, row_limit=TOP_INSTANCES_LIMIT)
    batch, detector = Collator(model.spec.preprocessing)([image], limit_rows=True), model.detector
    exact = detector.eval()(batch)
    optimize_for_cpu(detector, int8=collect_statistics(detector, [batch]))
    rounded = detector(batch)
    assert not torch.equal(rounded.scores, exact.scores)
    torch.testing.assert_close(rounded.scores[:, :5], exact.scores[:, :5], rtol=0.1, atol=0)


def random_pixels(images, height, width):
    return torch.randn(images, 3, height, width, generator=torch.Generator().manual_seed(0))


def swin_features(depths=(2, 2, 2, 2), window=(7, 7), **settings):
    sizes = ([4, 4], WIDTHS[0], depths, [1, 2, 2, 4], list(window))
    return swin_transformer.SwinTransformer(*sizes, **settings).features


def convnext_features():
    stages = map(convnext.CNBlockConfig, WIDTHS, [*WIDTHS[1:], None], [1, 1, 2, 1])
    return convnext.ConvNeXt(list(stages)).features


class SwinWithFPN(BackboneWithFPN):
    """torchvision's Swin has its channels last, so its users write this."""

    def forward(self, pixels):
        return self.fpn({name: x.permute(0, 3, 1, 2) for name, x in self.body(pixels).items()})


def with_pyramid(features, layers="1357", extra_levels=None):
    is_swin = isinstance(features[1][0], swin_transformer.SwinTransformerBlock)
    names = {layer: str(index) for index, layer in enumerate(layers)}
    kind = SwinWithFPN if is_swin else BackboneWithFPN
    return kind(features, names, WIDTHS[-len(layers) :], 16, extra_levels)


def seeded(model):
    """Seeds the weights, and leaves Swin's indices as they are."""
    indices = {key: x.clone() for key, x in model.state_dict().items() if key.endswith("_index")}
    seed_weights(model).load_state_dict(indices, strict=False)
    return model


def rcnn(backbone, kind=detection.FasterRCNN):
    return seeded(kind(backbone, 4, box_detections_per_img=20, **SMALL))


def retinanet(features):
    backbone = with_pyramid(features, "357", LastLevelP6P7(16, 16))
    return seeded(detection.RetinaNet(backbone, 3, min_size=160, max_size=256, topk_candidates=60))


def import_state_dict(state_dict, folder):
    torch.save(state_dict, folder / "x.pth")
    return import_file(folder / "x.pth", ImportOptions()).model


@pytest.mark.parametrize(
    ("trunk", "build"), [("swin", swin_features), ("convnext", convnext_features)]
)
def test_a_live_model_gets_our_layers(tmp_path, trunk, build):
    model = rcnn(with_pyramid(build()))
    roiserve.import_torchvision(model, tmp_path / "out")
    assert assert_matches_torchvision(tmp_path / "out", model).backbone.trunk == trunk


def bare_convnext():
    """As in torchvision's tutorial, with no pyramid."""
    features = convnext_features()
    features.out_channels = WIDTHS[-1]
    anchors = AnchorGenerator([(32, 64, 128, 256, 512)], [(0.5, 1, 2)])
    return seeded(detection.FasterRCNN(features, 4, rpn_anchor_generator=anchors))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("title", "build", "prefix"),
    [
        ("RetinaNet, on swin", lambda: retinanet(swin_features()), "body.features"),
        ("Faster R-CNN, on convnext", bare_convnext, ""),
    ],
)
def test_a_state_dict_passes_its_check(tmp_path, title, build, prefix, caplog):
    caplog.set_level(logging.INFO, "roiserve")
    tensors = {key.replace(".body.", f".{prefix}."): x for key, x in build().state_dict().items()}
    torch.save(tensors, tmp_path / "x.pth")
    photo(100, 150).save(tmp_path / "mine.png")
    flags = ("--out", tmp_path / "out", "--check", tmp_path / "mine.png", *SMALL_FLAGS)
    printed = roiserve_here("import", tmp_path / "x.pth", *flags)
    assert f"torchvision's {title}." in printed
    assert "They agree" in printed
    assert ".partial" not in printed + caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("index", ["usual", "absent", "another"])
@pytest.mark.parametrize("window", [4, 7])
@torch.inference_mode()
def test_swins_maps_whether_or_not_a_window_covers_them(tmp_path, window, index):
    model = rcnn(with_pyramid(swin_features(window=(window, window))))
    tensors = model.state_dict()
    for key in [key for key in tensors if key.endswith("_index")]:
        if index == "absent":
            del tensors[key]
        elif index == "another":
            tensors[key].copy_(tensors[key].roll(5))
    trunk = import_state_dict(tensors, tmp_path).detector.backbone.trunk
    for size in ((32, 32), (32, 256), (224, 128)):
        pixels = random_pixels(2, *size)
        theirs = [level.permute(0, 3, 1, 2) for level in model.backbone.body(pixels).values()]
        torch.testing.assert_close(trunk(pixels), theirs, atol=1e-4, rtol=1e-4)


def test_a_shift_that_the_weights_do_not_show_fails_the_parity_check(tmp_path):
    model = rcnn(with_pyramid(swin_features()))
    ours = import_state_dict(model.state_dict(), tmp_path)
    assert has_same_pyramid(model, ours)
    model.backbone.body["7"][1].attn.shift_size = [0, 0]
    assert not has_same_pyramid(model, ours)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "section"),
    [
        ("swin", {"heads": (2, 2), "window": 12, "shifts_single_window": False}),
        ("convnext", {"downsample_epsilon": 1e-5}),
    ],
)
def test_one_onnx_graph_takes_every_canvas(name, section):
    """Two stages have every kind of layer, and are far quicker to export than a detector."""
    sizes = {"widths": (8, 16), "hidden_widths": (8, 8), "depths": (1, 2), "output_norms": (1,)}
    section = sizes | section | {"epsilon": 1e-5}
    spec = BackboneSpec(trunk=name, stride_in_1x1=False, **{name: section})
    trunk = seed_weights(TRUNKS[name].build(spec))
    axes = {0: Dim("images"), 2: 32 * Dim("rows"), 3: 32 * Dim("columns")}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        example = (random_pixels(2, 160, 224),)
        program = torch.onnx.export(trunk, example, dynamo=True, dynamic_shapes=(axes,))
        for shape in ((1, 32, 32), (3, 32, 256), (2, 96, 128)):
            pixels = random_pixels(*shape)
            torch.testing.assert_close(program(pixels), trunk(pixels), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "key", "value", "cause"),
    [
        (swin_features, "absolute_pos_embed", torch.ones(9), "absolute position embedding"),
        (
            swin_features,
            "1.0.attn.relative_position_index",
            torch.full([2401], 169),
            "not an index",
        ),
        (swin_features, "3.1.attn.relative_position_bias_table", torch.ones(9, 2), "one size"),
        (swin_features, "1.0.attn.relative_position_bias_table", torch.ones(169, 3), "divides"),
        (swin_features, "2.reduction.weight", torch.ones(16, 30), r"should have \[16, 32\]"),
        (convnext_features, "1.0.grn.gamma", torch.ones(32), "ConvNeXt V2"),
        (convnext_features, "3.0.layer_scale", torch.ones(3), "one finite number for each"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, build, key, value, cause):
    tensors = rcnn(with_pyramid(build())).state_dict() | {f"backbone.body.{key}": value}
    with pytest.raises(ModelError, match=cause):
        import_state_dict(tensors, tmp_path)


def read_backbone(kind, changes, settings):
    backbone = {"type": kind, "out_indices": [0, 1, 2, 3]}
    if kind.endswith("ConvNeXt"):
        backbone["gap_before_final_norm"] = False
    values = {"model": {"backbone": backbone}}
    for key, value in changes.items():
        values = changed(values, f"model.backbone.{key}", value)
    read_mmdetection(values, settings)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("SwinTransformer", "use_abs_pos_embed", True),
        ("SwinTransformer", "type", "mmpretrain.SwinTransformer"),
        ("SwinTransformer", "patch_size", 8),
        ("SwinTransformer", "strides", [4, 2, 2, 1]),
        ("SwinTransformer", "out_indices", [0, 1, 2]),
        ("SwinTransformer", "act_cfg.type", "ReLU"),
        ("SwinTransformer", "act_cfg.approximate", "tanh"),
        ("SwinTransformer", "pad_small_map", True),
        ("mmpretrain.ConvNeXt", "gap_before_final_norm", True),
        ("mmpretrain.ConvNeXt", "use_grn", True),
        ("mmpretrain.ConvNeXt", "stem_patch_size", 2),
        ("mmpretrain.ConvNeXt", "norm_cfg.type", "BN"),
    ],
)
def test_mmdetections_settings_are_refused_by_name(kind, key, value):
    with pytest.raises(UnsupportedBackboneError, match=f"model.backbone.{key} is"):
        read_backbone(kind, {key: value}, ImportSettings(ImportOptions()))


@pytest.mark.parametrize(("version", "between_stages"), [((2, 28), 1e-5), ((3, 3), 1e-6)])
def test_convnexts_epsilon_between_stages_follows_the_version(version, between_stages):
    settings = ImportSettings(ImportOptions())
    settings.read({"mmdet_version": version})
    read_backbone("mmcls.ConvNeXt", {}, settings)
    assert settings.peek("backbone.convnext.epsilon") == 1e-6
    assert settings.peek("backbone.convnext.downsample_epsilon") == between_stages
