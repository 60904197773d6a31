"""However a training script has wrapped the weights, they give the same folder."""

import argparse
import enum
import functools
import json
import pickle
import shutil
from collections import defaultdict

import pytest
import torch

from roiserve.convert.importers.rcnn.from_file import find_checkpoint
from roiserve.convert.importers.rcnn.sources.state_dict import find_state_dict
from roiserve.core.errors import ModelError
from testing.checkpoints import DETECTRON2, changed, state_dict
from testing.seeded import torchvision_whole
from testing.server_process import roiserve_here as roiserve


class Colour(enum.Enum):
    RED = 1


class Mine:
    class Nested:
        def __init__(self):
            self.sizes = [range(3), {4}, 5j, int, str]

    def __setstate__(self, state):
        raise AssertionError("the file's code ran")


@pytest.fixture(scope="module")
def weights():
    return torchvision_whole().state_dict()


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """Imports a checkpoint. Returns the folder's files, and what was printed."""

    def run(checkpoint, *flags, save=torch.save):
        folder = tmp_path_factory.mktemp("import")
        save(checkpoint, folder / "x.pth")
        printed = roiserve("import", folder / "x.pth", "--out", folder / "out", *flags)
        files = {file.name: hash(file.read_bytes()) for file in (folder / "out").iterdir()}
        shutil.rmtree(folder)
        return files, printed

    return run


@pytest.fixture(scope="module")
def plain(imported, weights):
    return imported(weights)[0]


def renamed(weights, old, new):
    return {key.replace(old, new, 1): value for key, value in weights.items()}


def other(weights):
    return {key: value + 1 for key, value in weights.items()}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["_orig_mod", "module", "module._orig_mod"])
def test_a_wrapped_backbone(imported, weights, plain, wrapper):
    assert imported(renamed(weights, "backbone.", f"backbone.{wrapper}."))[0] == plain


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_plain_pickle_of_tensors(imported, weights, plain, protocol):
    def save(checkpoint, path):
        path.write_bytes(pickle.dumps(checkpoint, protocol))

    assert imported({"model": weights}, save=save)[0] == plain


@pytest.mark.slow
def test_boxes_only_leaves_out_masks_and_keypoints(imported, weights):
    boxes = {key: x for key, x in weights.items() if "mask" not in key and "keypoint" not in key}
    odd = weights | {"roi_heads.mask_head.0.0.weight": torch.ones(32, 256, 5, 5)}
    with pytest.raises(ModelError, match=r"has the shape .* Pass --boxes-only"):
        imported(odd)
    assert imported(odd, "--boxes-only")[0] == imported(boxes)[0]


def test_detectron2s_output_folder(tmp_path):
    (output := tmp_path / "output").mkdir()
    torch.save({"model": state_dict("detectron2", 80)}, output / "model_final.pth")
    (output / "model_0000999.pth").touch()
    config = changed(DETECTRON2, "TEST.DETECTIONS_PER_IMAGE", 7)
    (output / "config.yaml").write_text(json.dumps(config))
    assert "model_final.pth" in roiserve("import", output, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/model.json").read_text())["thresholds"]["max_boxes"] == 7


@pytest.mark.parametrize("note", ["b.pth", "/elsewhere/work/b.pth\n", "C:\\work\\b.pth"])
def test_a_trainers_last_checkpoint(tmp_path, note):
    with pytest.raises(ModelError, match="neither a checkpoint nor"):
        find_checkpoint(tmp_path)
    (tmp_path / "a.pth").touch()
    assert find_checkpoint(tmp_path).name == "a.pth"
    (tmp_path / "b.pth").touch()
    with pytest.raises(ModelError, match=r"such as 'a.pth', 'b.pth'. Name one"):
        find_checkpoint(tmp_path)
    (tmp_path / "last_checkpoint").write_text(note)
    assert find_checkpoint(tmp_path) == tmp_path / "b.pth"


def test_objects_beside_the_weights_are_inert(imported, weights, plain, caplog):
    mine = Mine()
    mine.part = Mine.Nested()
    hyperparameters = {
        "loss": torch.nn.L1Loss(),
        "optimiser": functools.partial(torch.optim.SGD, lr=1),
        "colour": Colour.RED,
        "more": [mine, defaultdict(list), Mine.Nested()],
        "anchor_sizes": (8, 16, 32),
    }
    checkpoint = {"state_dict": weights, "hyper_parameters": hyperparameters}
    files, printed = imported(checkpoint | {"args": argparse.Namespace(min_size=600)})
    assert files == plain
    assert "guessed  --anchor-sizes" in printed
    assert "settings:\n  guessed  --short-side 800\n" in printed
    assert "Check --short-side and --long-side first" in printed
    assert "'hyper_parameters.anchor_sizes' is (8, 16, 32)" in caplog.text
    assert "'args.min_size' is 600" in caplog.text


@pytest.mark.slow
def test_the_moving_average_is_taken_and_named(imported, weights, plain):
    files, printed = imported(
        {"model": other(weights), "model_ema": renamed(weights, "", "module.")}
    )
    assert files == plain
    assert "This is 'model_ema', and --weights takes another." in printed

    both = renamed(weights, "", "net.") | renamed(other(weights), "", "ema.")
    assert imported({"state_dict": both}, "--weights=state_dict.net")[0] == plain
    with pytest.raises(ModelError, match=r"must be one of 'state_dict.net', 'state_dict.ema'"):
        imported({"state_dict": both}, "--weights=net")


def test_mmdetection_keeps_its_average_in_the_usual_place():
    one, two = ({"rpn_head.rpn_cls.weight": torch.tensor(value)} for value in (1, 2))
    found = find_state_dict({"ema_state_dict": renamed(one, "", "module."), "state_dict": two})
    assert found.weights.tensors == {"proposals.objectness.weight": 2}
