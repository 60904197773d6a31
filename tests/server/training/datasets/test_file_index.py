import pytest

from roiserve.training.datasets import file_index, read_dataset
from testing.label_files import BOX, IMAGE, YOLO, coco, labels_by_image, voc, write


def test_a_whole_path_outranks_a_guessed_split(tmp_path):
    names = ["crash_test/f1.jpg", "highway/f1.jpg"]
    write(tmp_path, {"instances_default.json": coco(*names), **dict.fromkeys(names, IMAGE)})
    assert labels_by_image(tmp_path) == {"crash_test/f1.jpg": ("café cat",)}


def test_only_labelmes_own_drawings_are_passed_over(tmp_path):
    write(tmp_path, {"FlowVisualization/a.jpg": IMAGE, "FlowVisualization/a.xml": voc(BOX)})
    assert list(labels_by_image(tmp_path)) == ["FlowVisualization/a.jpg"]


@pytest.mark.parametrize("layout", ["coco", "voc", "voc by clip", "yolo"])
def test_repeated_names_take_no_more_work_than_their_number(tmp_path, monkeypatch, layout):
    clips = [f"clip{index}" for index in range(150)]
    images = [
        f"{clip}/images/f.jpg" if "clip" in layout else f"images/{clip}/f.jpg" for clip in clips
    ]
    files = {
        "coco": {"all.json": coco(*(f"{clip}/f.jpg" for clip in clips))},
        "voc": {f"Annotations/{clip}/f.xml": voc(BOX) for clip in clips},
        "voc by clip": {f"{clip}/Annotations/f.xml": voc(BOX) for clip in clips},
        "yolo": {f"labels/{clip}/f.txt": YOLO for clip in clips}
        | {f"labels/{clip}/classes.txt": f"no\n{clip}" for clip in clips}
        | {"train.txt": "\n".join(images)},
    }[layout]
    calls = []
    for name in ("_normalise", "_part"):
        real = getattr(file_index, name)
        monkeypatch.setattr(
            file_index, name, lambda *given, real=real: calls.append(1) or real(*given)
        )
    data = read_dataset(write(tmp_path, files | dict.fromkeys(images, IMAGE)))
    assert len(data.train) == len(clips)
    assert layout != "yolo" or all(one.labels == (one.path.parent.name,) for one in data.train)
    assert len(clips) < len(calls) < 30 * len(clips)
