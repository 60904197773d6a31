import numpy as np
import pytest
from PIL import Image

from testing.label_files import decode_masks, numbered_pixels, only_image, voc
from testing.seeded import encode


def png(pixels, palette=None):
    image = Image.fromarray(pixels)
    if palette:
        image.putpalette(palette)
    return encode(image, "PNG")


def test_vocs_masks_go_to_the_boxes_that_they_fill(tmp_path, caplog):
    pixels = numbered_pixels()
    pixels[0, :] = 255
    files = {
        "Annotations/a.xml": voc([21, 11, 40, 30], [61, 26, 100, 50]),
        "SegmentationObject/a.png": png(pixels, list(range(256)) * 3),
    }
    np.testing.assert_array_equal(
        decode_masks(only_image(tmp_path, files)), [pixels == 2, pixels == 1]
    )
    assert "warning" not in caplog.text


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_penn_fudans_masks_need_no_boxes(tmp_path, dtype):
    image = only_image(tmp_path, {"PedMasks/a_mask.png": png(numbered_pixels().astype(dtype))})
    assert image.labels == ("person", "person")
    assert image.boxes.tolist() == [[60, 25, 100, 50], [20, 10, 40, 30]]
    np.testing.assert_array_equal(
        decode_masks(image), [numbered_pixels() == 1, numbered_pixels() == 2]
    )


@pytest.mark.parametrize("tool", ["cvat", "labelme"])
def test_masks_alone_take_their_classes_from_the_class_images(tmp_path, tool):
    colours = np.uint8([[0, 0, 0], [0, 0, 255], [9, 200, 9]])
    if tool == "cvat":
        names = {
            "labelmap.txt": "# label:color_rgb\nbackground:0,0,0::\ncat:9,200,9::\ndog:0,0,255::"
        }
        picture = png(colours[numbered_pixels()])
    else:
        names = {"class_names.txt": "_background_\ndog\ncat"}
        picture = png(numbered_pixels(), colours.ravel().tolist())
    files = dict.fromkeys(["SegmentationObject/a.png", "SegmentationClass/a.png"], picture)
    image = only_image(tmp_path, names | files)
    assert dict(zip(image.labels, image.boxes[:, 0], strict=True)) == {"cat": 20, "dog": 60}


@pytest.mark.parametrize("form", ["grey", "rgb", "one bit", "zero and one", "palette", "soft"])
def test_each_blob_of_a_binary_mask_is_an_object(tmp_path, form):
    inside = numbered_pixels() > 0
    soft = np.uint8(255 * inside)
    soft[10, 20:40], soft[9, 20:40] = np.arange(200, 220), np.arange(40, 60)
    picture = {
        "grey": png(np.uint8(255 * inside)),
        "rgb": png(np.uint8(255 * inside)[..., None].repeat(3, 2)),
        "one bit": png(inside),
        "zero and one": png(np.uint8(inside)),
        "palette": png(np.uint8(inside), [0, 0, 0, 255, 0, 0]),
        "soft": png(soft),
    }[form]
    image = only_image(tmp_path, {"a_mask.png": picture})
    assert image.boxes.tolist() == [[20, 10, 40, 30], [60, 25, 100, 50]]


def test_a_void_outline_is_no_object(tmp_path):
    pixels = numbered_pixels()
    pixels[5:8, :] = 255
    assert len(only_image(tmp_path, {"a_mask.png": png(pixels)}).labels) == 2
