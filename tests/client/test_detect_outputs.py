"""The files that `roiserve detect` writes: crops, a COCO data set, and each of them whole."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

from roiserve.training.datasets.loader import read_dataset
from roiserve_client import Box, Detection, Keypoint, Mask
from roiserve_client._coco_annotations import annotation_fields
from roiserve_client.cli.coco_dataset import CocoDataset
from roiserve_client.cli.provenance import save_with_mark
from roiserve_common.files import atomic_write
from testing.pdfs import detect_ink, pdf, pdf_page, save_scan, sheet
from testing.server_process import PATIENCE, ROOT
from testing.server_thread import fails

BOX = (32, 16, 48, 40)


def names_in(folder):
    return sorted(str(one.relative_to(folder)) for one in folder.rglob("*") if one.is_file())


@pytest.fixture
def inputs(tmp_path):
    """A photo whose object has a hole, a PDF, and a scan."""
    (folder := tmp_path / "in").mkdir()
    ring = sheet(BOX)
    ring.paste("white", (36, 20, 40, 30))
    ring.save(folder / "ring.png")
    (folder / "report.pdf").write_bytes(pdf(pdf_page(), pdf_page(ink="")))
    save_scan(folder / "scan.tif", [sheet(), sheet(BOX)])
    return folder


def test_a_crop_has_a_photos_own_pixels_and_a_pdfs_at_300_dpi(inputs, tmp_path):
    out = tmp_path / "out"
    assert detect_ink(inputs, "--crops", out) == 0
    report, ring, scan = names_in(out)
    assert [report, ring, scan] == [
        f"{name}/001-_ink.png" for name in ("report-page-001", "ring", "scan-page-002")
    ]
    assert Image.open(out / ring).tobytes() == Image.open(inputs / "ring.png").crop(BOX).tobytes()
    assert Image.open(out / scan).tobytes() == bytes(16 * 24 * 3)
    table = np.asarray(Image.open(out / report))
    assert table.shape[:2] == pytest.approx((300, 900), abs=6)  # an inch by three
    assert not table[5:-5, 5:-5].any()


def test_crops_replace_only_earlier_crops(tmp_path):
    sheet(BOX).save(photo := tmp_path / "a.png")
    out = tmp_path / "out"
    for _ in range(2):  # the second run must not take the first one's crops for photos
        assert detect_ink(tmp_path, "--crops", out) == 0
    assert names_in(out) == ["a/001-_ink.png"]
    (out / "a/001-_ink.txt").write_text("what OCR read")
    sheet().save(photo)
    detect_ink(photo, "--crops", out)
    assert names_in(out) == ["a/001-_ink.txt"]
    sheet().save(out / "a/001-mine.png")
    with fails("INVALID_ARGUMENT", "--crops would overwrite .*001-mine.png"):
        detect_ink(photo, "--crops", out)


@pytest.mark.parametrize(
    ("flag", "names"),
    [("--crops", ["x/001-_ink.png", "x-2/001-_ink.png"]), ("--draw", ["x.png", "x-2.png"])],
)
def test_sources_of_one_name_keep_their_own_files_across_runs(tmp_path, flag, names):
    def widths(root):
        assert names_in(root / "out") == sorted(names)
        return [Image.open(root / "out" / name).width for name in names]

    def save(path, width):
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet((0, 0, width, 9), (width, 20)).save(path)
        return path

    root = tmp_path / "here"
    for folder, width in (("a", 30), ("b", 40)):
        assert detect_ink(save(root / folder / "x.png", width), flag, root / "out") == 0
    assert widths(root) == [30, 40]
    root = shutil.move(root, tmp_path / "moved")
    again = save(root / "b/x.png", 60), save(root / "a/x.png", 50)
    assert detect_ink(*again, flag, root / "out") == 0
    assert widths(root) == [50, 60]


def test_a_drawing_of_the_first_release_is_replaced(tmp_path):
    sheet(BOX).save(photo := tmp_path / "a.png")
    (out := tmp_path / "out").mkdir()
    save_with_mark(sheet(size=(9, 9)), out / "a.png", "Drawn by roiserve detect")
    assert detect_ink(photo, "--draw", out) == 0
    assert (names_in(out), Image.open(out / "a.png").width) == (["a.png"], 120)


@pytest.mark.parametrize("folder", ["in", "elsewhere"])
def test_training_and_cocos_tools_read_the_data_set_back(inputs, tmp_path, capsys, folder):
    root = tmp_path / folder
    for _ in range(2):  # the second run must not take the saved pages for photos
        capsys.readouterr()
        assert detect_ink(inputs, "--json", "--coco-dataset", root / "labels.json") == 0
    entries, coco = json.loads(capsys.readouterr().out), COCO(root / "labels.json")
    assert [one["file_name"] for one in coco.imgs.values()] == [
        *(f"labels-images/report-page-00{number}.png" for number in (1, 2)),
        "ring.png" if folder == "in" else "labels-images/ring.png",
        *(f"labels-images/scan-page-00{number}.tif" for number in (1, 2)),
    ]
    assert {one["id"]: one["name"] for one in coco.cats.values()} == {3: "stamp", 7: "../ink"}
    photos = {one.path: one for one in read_dataset(root).train}
    for entry, image in zip(entries, coco.imgs.values(), strict=True):
        photo, found = photos[root / image["file_name"]], entry["detections"]
        assert photo.boxes.tolist() == [one["box"] for one in found]
        assert photo.labels == ("../ink",) * len(found)
        ink = np.asarray(Image.open(photo.path).convert("L")) < 128
        assert ink.any() == bool(found)
        for annotation, outline in zip(
            coco.imgToAnns[image["id"]], photo.segmentations, strict=True
        ):
            assert np.array_equal(coco.annToMask(annotation), ink)
            assert np.array_equal(coco_masks.decode(outline.rle(photo.size)), ink)
            assert annotation["area"] == ink.sum()


@pytest.mark.slow
def test_supervision_loads_the_data_set(inputs, tmp_path):
    if not (package := ROOT / "build/supervision").is_dir():
        pytest.skip("needs `make build/supervision`")
    labels = tmp_path / "set/labels.json"
    assert detect_ink(inputs, "--coco-dataset", labels) == 0
    command = [sys.executable, "-S", ROOT / "testing/peers/supervision_reader.py", labels]
    variables = {"PYTHONPATH": str(package), "MPLCONFIGDIR": str(tmp_path)}
    images = json.loads(subprocess.check_output(command, env=variables, timeout=PATIENCE))
    assert [len(one["boxes"]) for one in images] == [1, 0, 1, 0, 1]
    ring = images[2]
    assert (ring["shape"], ring["labels"], ring["boxes"]) == ([80, 120, 3], ["../ink"], [[*BOX]])
    # It fills a polygon's edge too, which adds a row and a column, and takes them from a hole.
    ink = np.asarray(Image.open(inputs / "ring.png").convert("L")) < 128
    (mask,) = np.array(ring["masks"])
    assert mask[ink].all()
    assert not mask[21:30, 37:40].any()
    assert mask.sum() == mask[16:41, 32:49].sum()


def test_a_data_set_may_have_cocos_usual_layout(inputs, tmp_path):
    labels = tmp_path / "set/annotations/instances_val.json"
    assert detect_ink(inputs, "--coco-dataset", labels) == 0
    named = [tmp_path / "set/images/val" / one["file_name"] for one in COCO(labels).imgs.values()]
    assert [photo.path for photo in read_dataset(tmp_path / "set").val] == named


def test_results_take_a_pages_id_from_its_data_set(inputs, tmp_path):
    detect_ink(inputs, "--coco-dataset", labels := tmp_path / "labels.json")
    detect_ink(inputs, "--coco", tmp_path / "r.json", "--annotations", labels)
    rows = json.loads((tmp_path / "r.json").read_text())
    assert [(row["image_id"], row["category_id"]) for row in rows] == [(1, 7), (3, 7), (5, 7)]


def test_a_data_set_replaces_no_image_and_no_other_labels(inputs, tmp_path):
    root = tmp_path / "set"
    detect_ink(inputs, "--coco-dataset", labels := root / "labels.json")
    before = (root / "labels-images/ring.png").read_bytes()
    sheet(BOX).save(inputs / "ring.png")
    assert detect_ink(inputs, "--coco-dataset", labels) == 1
    assert (root / "labels-images/ring.png").read_bytes() == before
    assert "ring.png" not in (root / "labels.json.new").read_text()
    with fails("INVALID_ARGUMENT", "each need a file of their own"):
        detect_ink(inputs, "--coco-dataset", labels, "--coco", labels)
    labels.write_text('{"info": {}, "images": []}')
    with fails("INVALID_ARGUMENT", "which it did not write"):
        detect_ink(inputs, "--coco-dataset", labels)


@pytest.mark.parametrize("part", ["images", "categories", "annotations"])
def test_corrected_labels_are_never_replaced(tmp_path, part):
    sheet(BOX).save(photo := tmp_path / "a.png")
    detect_ink(photo, "--coco-dataset", labels := tmp_path / "labels.json")
    document = json.loads(labels.read_text())
    labels.write_text(json.dumps(document, indent=2, sort_keys=True))  # no correction
    assert detect_ink(photo, "--coco-dataset", labels) == 0
    document[part][0]["id"] += 1
    labels.write_text(corrected := json.dumps(document))
    with fails("INVALID_ARGUMENT", "whose labels were changed since"):
        detect_ink(photo, "--coco-dataset", labels)
    assert labels.read_text() == corrected


def test_labels_that_are_saved_during_a_run_are_kept(tmp_path, monkeypatch):
    sheet(BOX).save(photo := tmp_path / "a.png")
    labels = tmp_path / "labels.json"
    monkeypatch.setattr(CocoDataset, "save", lambda *_: labels.write_text("corrected"))
    detect_ink(photo, "--coco-dataset", labels)
    assert labels.read_text() == "corrected"
    assert len(COCO(tmp_path / "labels.json.new").anns) == 1


@pytest.mark.parametrize("flag", ["--coco", "--coco-dataset"])
def test_a_run_with_a_failure_writes_beside_an_earlier_file(tmp_path, flag, caplog):
    for name in "ab":
        sheet(BOX).save(tmp_path / f"{name}.png")
    out = tmp_path / "out.json"
    assert detect_ink(tmp_path, flag, out) == 0
    whole = out.read_text()
    (tmp_path / "b.png").write_bytes(b"%PDF-1.4 is no image")
    for path in (out, out, first := tmp_path / "first.json"):
        assert detect_ink(tmp_path, flag, path) == 1
    assert out.read_text() == whole != first.read_text()
    for name in ("out.json.new", "out.json.2.new"):
        assert (tmp_path / name).read_text() == first.read_text()
        assert f"since 1 of 2 images failed; this run goes to {tmp_path / name}" in caplog.text
    assert "left out" not in caplog.text


@pytest.mark.parametrize("share", [0.3, 0.6, 0.8, 0.95])
def test_polygons_fill_to_the_very_mask_whatever_its_holes(share):
    for seed in range(10):
        pixels = np.random.default_rng(seed).random((23, 31)) < share
        rle = coco_masks.encode(np.asfortranarray(pixels, np.uint8))
        mask = Mask(pixels.shape, rle["counts"].decode())
        polygons = annotation_fields(Detection("a", 1, Box(0, 0, 31, 23), 0, mask))["segmentation"]
        filled = coco_masks.merge(coco_masks.frPyObjects(polygons, *pixels.shape))
        assert np.array_equal(coco_masks.decode(filled), pixels)


def test_an_object_with_no_mask_has_its_box_and_keypoints():
    found = Detection("a", 0.5, Box(1, 2, 4, 6), keypoints=(Keypoint(2, 3, -1.5),))
    assert annotation_fields(found) == {
        **{"bbox": [1, 2, 3, 4], "area": 12, "segmentation": [], "iscrowd": 0, "score": 0.5},
        **{"keypoints": [2, 3, 2], "num_keypoints": 1},
    }


@pytest.mark.parametrize("flag", ["--coco", "--coco-dataset", "--draw"])
def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch, flag):
    def fill_up(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def contents():
        return {name: (tmp_path / name).read_bytes() for name in names_in(tmp_path)}

    sheet(BOX).save(photo := tmp_path / "a.png")
    detect_ink(photo, flag, tmp_path / "out")
    sheet((1, 2, 3, 4)).save(photo)
    before = contents()
    monkeypatch.setattr(os, "fsync", fill_up)
    if flag == "--draw":
        assert detect_ink(photo, flag, tmp_path / "out") == 1
    else:
        with pytest.raises(OSError, match=r"No space left on device: '.*/out'"):
            detect_ink(photo, flag, tmp_path / "out")
    assert contents() == before


def test_a_write_keeps_a_link_and_the_permissions(tmp_path):
    (target := tmp_path / "target").touch(mode=0o600)
    (link := tmp_path / "link").symlink_to(target)
    with atomic_write(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), target.read_bytes()) == (True, b"new")
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with atomic_write(pipe) as file:
            file.write(b"new")
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)
