"""Files that cannot be imported get a reason, and leave nothing behind."""

import io
import pickle
from pathlib import Path

import onnx
import pytest
import torch
import torchvision
import typer

from roiserve.core.errors import RoiserveError
from testing.server_process import roiserve, roiserve_here


@pytest.fixture(scope="module")
def weights():
    build = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn
    return build(weights_backbone=None, num_classes=3).state_dict()


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def assert_refused(folder, data, message, *flags):
    (folder / "x.pth").write_bytes(data)
    before = set(folder.iterdir())
    with pytest.raises(RoiserveError, match=message):
        roiserve_here("import", folder / "x.pth", "--out", folder / "out", *flags)
    assert set(folder.iterdir()) == before


def inside_a_tensor(value):
    """A plain pickle has each tensor's values as the bytes of one of PyTorch's files."""

    class Storage:
        def __reduce__(self):
            data = saved(value, _use_new_zipfile_serialization=False)
            return torch.storage._load_from_bytes, (data,)

    return pickle.dumps(Storage())


@pytest.mark.parametrize(
    "save",
    [
        saved,
        pickle.dumps,
        lambda value: saved(value, _use_new_zipfile_serialization=False),
        inside_a_tensor,
    ],
)
def test_code_in_a_file_does_not_run(tmp_path, save):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert_refused(
        tmp_path,
        save({"model": Touches()}),
        r"objects such as '_?io\.open', whose code is never run",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: b"", "not a checkpoint"),
        (lambda w: b"version https://git-lfs.github.com/spec/v1", "not a checkpoint"),
        (lambda w: saved(w)[:-5000], "truncated or damaged"),
        (lambda w: saved(w, _use_new_zipfile_serialization=False)[:-5000], "truncated or damaged"),
        (lambda w: saved(torch.nn.Linear(2, 2)), r"torch\.nn.*state_dict\(\)"),
        (lambda w: saved({"conv1.weight": torch.zeros(3)}), "not a Faster R-CNN or"),
        (lambda w: saved([1, 2]), "not a Faster R-CNN or"),
        (lambda w: saved({k: v for k, v in w.items() if "fpn" not in k}), "no feature pyramid"),
        (lambda w: saved({k: v for k, v in w.items() if "5.block" not in k}), "incomplete"),
        (lambda w: saved(w | {"backbone.extra.weight": torch.ones(1)}), "such as 'backbone.extra"),
        (
            lambda w: saved(w | {"rpn.head.bbox_pred.bias": torch.ones(7)}),
            r"bbox_pred.bias' has the shape \[7\]",
        ),
        (
            lambda w: saved(w | {"rpn.head.cls_logits.weight": torch.ones(())}),
            r"cls_logits.weight' has the shape \[\]",
        ),
        (
            lambda w: saved(w | {"backbone.body.0.1.running_var": torch.ones(2, 2)}),
            "0.1.running_var' has the shape",
        ),
        (
            lambda w: saved(w | {"backbone.body.3.context_block.bias": torch.ones(1)}),
            "has attention blocks",
        ),
        (
            lambda w: saved(w | {"roi_heads.mask_head.attention.weight": torch.ones(1)}),
            r"masks cannot be imported.*mask_head.attention.* Pass --boxes-only",
        ),
        (lambda w: saved({"head.regression_head.bbox_ctrness.weight": torch.ones(1)}), "is FCOS"),
        (
            lambda w: onnx.helper.make_model(
                onnx.helper.make_graph([], "x", [], [])
            ).SerializeToString(),
            "a plain ONNX graph",
        ),
        (lambda w: saved(w | {"rpn.head.bbox_pred.bias": torch.ones(60) / 0}), "NaN or infinity"),
    ],
)
def test_other_files(tmp_path, weights, make, message):
    assert_refused(tmp_path, make(weights), message)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript(tmp_path):
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), buffer)
    assert_refused(tmp_path, buffer.getvalue(), "TorchScript, which is code")


@pytest.mark.parametrize(
    ("labels", "message"),
    [("a", "1 labels were given"), ("a\nb\nc", "named background")],
)
def test_labels_that_do_not_fit(tmp_path, weights, labels, message):
    (tmp_path / "labels").write_text(labels)
    assert_refused(tmp_path, saved(weights), message, "--labels", tmp_path / "labels")


def test_torchvisions_scale_for_the_mean_is_not_taken_for_ours(tmp_path):
    with pytest.raises(typer.BadParameter, match="multiply yours by 255"):
        roiserve_here("import", "x", "--out", tmp_path, "--mean=0.485,0.456,0.406")


@pytest.mark.slow
def test_a_failed_check_leaves_no_folder(tmp_path, weights):
    (tmp_path / "photo.jpg").write_text("not one")
    flags = ("--check", tmp_path / "photo.jpg")
    assert_refused(tmp_path, saved(weights), "photo.jpg: the data is not an image", *flags)


@pytest.mark.slow
def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    result = roiserve("import", Path(__file__), "--out", tmp_path)
    assert result.stderr.startswith(f"error: {tmp_path} already exists")
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
