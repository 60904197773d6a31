import pytest

from roiserve.training.datasets import read_dataset
from testing.label_files import (
    BOX,
    IMAGE,
    labels_by_image,
    only_image,
    voc,
    write,
)


def test_whole_voc_pixels_count_from_one(tmp_path):
    (image,) = read_dataset(write(tmp_path, {"a.jpg": IMAGE, "a.xml": voc([1, 1, 100, 50])})).train
    assert image.boxes.tolist() == [[0, 0, 100, 50]]


def test_entities_absurd_sizes_and_looping_links_cost_only_their_images(tmp_path, caplog):
    files = {f"{name}.jpg": IMAGE for name in "abc"} | {"a.xml": voc(BOX), "d.xml": voc(BOX)}
    files["b.xml"] = '<!DOCTYPE a [<!ENTITY e "<b/>">]><annotation>&e;</annotation>'
    write(tmp_path, files | {"c.xml": voc(BOX, size=(1e30, 5e29))})
    (tmp_path / "d.jpg").symlink_to("d.jpg")
    assert list(labels_by_image(tmp_path)) == ["a.jpg"]
    for cause in ("XML entities", "no photo has the size", "cannot be opened"):
        assert cause in caplog.text


@pytest.mark.parametrize(
    ("encoding", "name"), [("GB2312", "头盔"), ("Shift_JIS", "猫"), ("EUC-KR", "개")]
)
def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path, encoding, name):
    text = (
        voc([2, 2, 20, 20])[1:]
        .replace("café cat", name)
        .replace("?>", f' encoding="{encoding}"?><!-- a -->')
    )
    assert only_image(tmp_path, {"a.xml": text.encode(encoding)}).labels == (name,)
