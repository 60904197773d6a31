"""An exported backbone is taken only if it gives its source's maps on every canvas."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from roiserve.convert.importers.backbone_exporter import Probes, RgbBackbone, record_maps, trace
from roiserve.convert.importers.rcnn.exported_backbone import accept_graph
from roiserve.convert.importers.rcnn.settings import ImportOptions, ImportSettings
from roiserve.core.errors import ModelError
from roiserve.images.size_policy import SizePolicy
from roiserve.models.backbones.registry import TRUNKS, activations_per_pixel
from roiserve.spec import BackboneSpec
from testing.checkpoints import import_saved, state_dict

pytestmark = pytest.mark.filterwarnings("ignore")  # the tracer's, of the faults that these plant
PROBES = Probes(short_side=160, long_side=320, step=32, spread=58 / 58.395)


def exported(finish, channels=4):
    """Traces a convolution and then `finish`, and gives the accepted graph and the settings."""
    torch.manual_seed(0)
    stem = nn.Conv2d(3, channels, 3, stride=2, padding=1)
    backbone = RgbBackbone(stem, lambda pixels: [finish(stem(pixels))], "BGR")
    settings = ImportSettings(ImportOptions(short_side=160, long_side=320))
    graph = trace(backbone, PROBES.example, levels=1)
    return accept_graph(graph, record_maps(backbone, PROBES), [2], settings), settings


class Custom(torch.autograd.Function):
    forward = staticmethod(lambda _, maps: maps + 1)
    symbolic = staticmethod(lambda graph, maps: graph.op("mine::Custom", maps))


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (
            lambda x: functional.interpolate(x, [int(side) for side in x.shape[2:]]),
            "something else",
        ),
        (lambda x: x.reshape(-1, 4, int(x.shape[2]), int(x.shape[3])), "fails once it is exported"),
        (lambda x: -x if x.shape[2] == 112 else x, "something else .* 128 by 224"),
        (lambda x: -x if x.shape[2] * x.shape[3] > 12_000 and x.shape[2] > 96 else x, "160 by 320"),
        (lambda x: x - x.mean(), "something else .* in a batch of 3"),
        (Custom.apply, "lacks the operators 'mine::Custom'"),
    ],
)
def test_a_graph_that_is_not_the_backbone_is_refused(finish, message):
    with pytest.raises(ModelError, match=f"{message}.* Rewrite that part"):
        exported(finish)


def test_the_probes_have_every_height_and_width():
    canvases = SizePolicy(160, 320, 32, reduced_decoding=False).all_canvases()
    probed = [choices[0] for choices in PROBES.strips()]
    for axis in (0, 1):
        assert {one[axis] for one in probed} == {one[axis] for one in canvases}


def test_adaptive_max_pooling_is_traced_for_any_size():
    def pool(maps):
        return functional.adaptive_max_pool2d(maps, output_size=maps[..., ::3, ::5].shape[2:])

    graph = trace(RgbBackbone(nn.Identity(), lambda x: [pool(x)], "RGB"), PROBES.example, levels=1)
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    pixels = PROBES.pixels((37, 23))
    (found,) = session.run(None, {"pixels": pixels})
    assert np.array_equal(found, pool(torch.from_numpy(pixels)))


def test_linspace_is_traced_for_one_step_too():
    def add_positions(maps):
        rows = maps[:, :, ::16]  # one row, on the lowest canvas
        return rows + torch.linspace(2, rows.shape[2] + 5, rows.shape[2])[:, None]

    assert exported(add_positions)[1].peek("backbone.exported_channels") == [4]


def test_its_memory_is_measured():
    _, settings = exported(torch.sigmoid, channels=512)
    output = 512 / 2**2
    assert output <= settings.peek("backbone.exported_activations_per_pixel") <= 5 * output


def test_the_estimate_follows_the_measurement_or_else_is_the_largest():
    old = BackboneSpec(trunk="exported", stride_in_1x1=False, exported_strides=(4,))
    assert activations_per_pixel(old) > max(one.activations_per_pixel for one in TRUNKS.values())
    measured = old.model_copy(update={"exported_activations_per_pixel": 5000})
    assert activations_per_pixel(measured) > 5000


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("backbone=dict(type='HRNet')", "backbone.type is 'HRNet'.* pass --source-python"),
        ("backbone=dict(novelty=1)", "backbone.novelty is 1.* pass --source-python"),
        ("neck=dict(type='FPG')", "neck.type is 'FPG'.* pass --source-python"),
        ("neck=dict(type='FPG'), roi_head=dict(type='Mine')", "'Mine'.* change it in a copy"),
    ],
)
def test_without_the_sources_python_the_refusal_names_the_part(tmp_path, model, message):
    (tmp_path / "x.py").write_text(f"model = dict({model})")
    with pytest.raises(ModelError, match=message):
        import_saved(tmp_path, state_dict("mmdetection"), tmp_path / "x.py")


@pytest.mark.parametrize(
    ("source", "key", "message"),
    [
        ("mmdetection", "backbone.context_block.weight", "attention.* Name its configuration"),
        ("mmdetection", "semantic_head.weight", "semantic segmentation.* on its own framework"),
        ("mmdetection", "roi_head.extra.weight", "that we lack.* Check that the checkpoint"),
        ("torchvision", "backbone.extra.weight", "that we lack.* roiserve.import_torchvision"),
    ],
)
def test_each_refusal_has_a_next_step(tmp_path, source, key, message):
    with pytest.raises(ModelError, match=message):
        import_saved(tmp_path, state_dict(source) | {key: torch.ones(1)})
