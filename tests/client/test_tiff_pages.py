"""A TIFF's pages, which the client cuts out and sends one at a time."""

import io
import json
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from roiserve.core.images import DecodeOptions
from roiserve.images.decoder import decode_full_size
from roiserve_client import _tiff, draw
from roiserve_client._tiff import Tiff
from testing.pdfs import detect_ink, ink_model, save_scan, sheet
from testing.server_process import roiserve_here
from testing.server_thread import fails, scene

BOX = (32, 16, 48, 32)


def noise(seed, shape=(40, 50, 3), dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, 255, shape).astype(dtype)


def written(pages, file_options=(), **options):
    with tifffile.TiffWriter(file := io.BytesIO(), **dict(file_options)) as writer:
        for page in pages:
            writer.write(page, **{"photometric": "rgb"} | options)
    return file.getvalue()


@pytest.mark.parametrize("file_options", [{}, {"byteorder": ">"}, {"bigtiff": True}])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.uint8, {}),
        (np.uint8, {"compression": "jpeg"}),
        (np.uint16, {"compression": "lzw", "predictor": True, "rowsperstrip": 7}),
        (np.float32, {"tile": (16, 16), "extratags": [(42113, "s", 0, "-9999")]}),
    ],
)
def test_a_page_keeps_its_samples_and_tags(file_options, dtype, options):
    data = written([noise(seed, dtype=dtype) for seed in range(3)], file_options, **options)
    for number, original in enumerate(tifffile.TiffFile(io.BytesIO(data)).pages, 1):
        (page,) = tifffile.TiffFile(io.BytesIO(cut := Tiff(data).page(number))).pages
        assert np.array_equal(page.asarray(), original.asarray())
        assert len(cut) < len(data) / 2
        tags = [
            {t.name: t.value for t in one.tags if "Offsets" not in t.name}
            for one in (page, original)
        ]
        assert tags[0] == tags[1]


@pytest.mark.parametrize(
    ("mode", "compression"), [("1", "group4"), ("P", "packbits"), ("L", "jpeg")]
)
def test_libtiff_reads_the_pages_of_its_own_scan(mode, compression, tmp_path):
    pictures = [Image.fromarray(noise(seed)).convert(mode) for seed in range(2)]
    with Image.open(save_scan(tmp_path / "a.tif", pictures, compression=compression)) as scan:
        scan.seek(1)
        page = Image.open(io.BytesIO(Tiff(tmp_path / "a.tif").page(2)))
        assert (page.n_frames, page.convert("RGB").tobytes()) == (1, scan.convert("RGB").tobytes())


def test_a_page_in_old_jpeg_keeps_every_offset():
    file = io.BytesIO(written([noise(0), noise(1), noise(2)]))
    original = tifffile.TiffFile(file).pages[1]
    original.tags["Compression"].overwrite(6)
    (page,) = tifffile.TiffFile(io.BytesIO(Tiff(file.getvalue()).page(2))).pages
    assert page.dataoffsets == original.dataoffsets


def test_a_scan_over_the_limit_on_bytes_is_read(monkeypatch):
    monkeypatch.setattr(_tiff, "MAX_IMAGE_BYTES", 10_000)
    monkeypatch.setattr(_tiff, "_CHUNK_BYTES", 1000)
    plain = np.asarray(sheet(BOX))  # 28,800 bytes, until it is compressed
    scan = written([plain, noise(0), noise(1, (80, 120, 3)), plain])
    for data, page in ((scan, 4), (written([plain]), None)):
        assert ink_model().detect(data, page=page).detections[0].box == BOX
    assert np.array_equal(tifffile.imread(io.BytesIO(Tiff(scan).page(2))), noise(0))
    with fails("RESOURCE_EXHAUSTED", "the page needs more than 10,000 bytes"):
        ink_model().detect(scan, page=3)


@pytest.mark.slow
def test_the_server_reads_each_page(either_client, tmp_path):
    scan = save_scan(tmp_path / "a.tif", [sheet(size=(130, 80)), sheet(size=(140, 90))])
    with scene(open_gate=True) as s, either_client(s.server.address) as client:
        results = [client.detect(scan, page=number) for number in (1, 2)]
        assert [(one.page, one.width) for one in results] == [(1, 130), (2, 140)]
        for second in (
            *client.detect_batch([scan], page=2),
            *client.detect_stream([scan], page=2),
            client.detect_folder(tmp_path, page=2)[scan],
        ):
            assert (second.page, second.width, draw(scan, second).width) == (2, 140, 140)
        assert "has 2 pages" in str(client.detect_folder(tmp_path)[scan])
    assert draw(scan, results[1]).size == (140, 90)


def test_a_thumbnail_is_no_page_and_a_lost_page_is_an_error(tmp_path, capsys):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(np.asarray(sheet(size=(30, 20))), subfiletype=1)
        writer.write(np.asarray(sheet(BOX)))
    whole = save_scan(tmp_path / "b.tif", [sheet(), sheet(BOX), sheet(BOX)]).read_bytes()
    (tmp_path / "b.tif").write_bytes(whole[:-1000])
    assert detect_ink(tmp_path, "--json", "--draw", tmp_path / "out") == 1
    single, *pages, lost = json.loads(capsys.readouterr().out)
    assert "page" not in single
    assert Image.open(tmp_path / "out/a.png").size == (120, 80)
    assert [[one["box"] for one in page["detections"]] for page in pages] == [[], [list(BOX)]]
    assert (lost["page"], "ends before this page does" in lost["error"]) == (3, True)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "bands", "tones"),
    [
        ((3,), np.uint16, {"photometric": "rgb"}, (), None),
        ((3,), np.uint8, {"photometric": "rgb", "planarconfig": "separate"}, (), None),
        ((5,), np.uint8, {"planarconfig": "contig"}, (4, 2, 1), None),
        ((), np.float32, {"extratags": [(274, "H", 1, 6)]}, (), (50, 200)),
        ((), np.uint16, {}, (), (50, 200)),
    ],
)
def test_a_page_is_drawn_and_cropped_as_the_server_sees_it(shape, dtype, options, bands, tones):
    samples = noise(0, (40, 130, *shape), dtype)
    if options.get("planarconfig") == "separate":
        samples = np.moveaxis(samples, 2, 0)
    data = written([samples], **{"photometric": "minisblack"} | options)
    seen = decode_full_size(data, DecodeOptions(bands=bands, range=tones))
    assert draw(data, [], bands=bands, range=tones).tobytes() == seen.convert("RGB").tobytes()


@pytest.mark.parametrize("name", ["infrared", "sparse", "nodata-rgb"])
def test_the_shared_rasters_are_drawn_as_the_server_sees_them(shared, name):
    path = shared / f"inputs/rasters/{name}.tif"
    seen = decode_full_size(path.read_bytes(), DecodeOptions())
    assert draw(path, []).tobytes() == seen.convert("RGB").tobytes()


def test_a_band_with_no_mark_is_not_drawn_as_transparency():
    file = io.BytesIO(written([samples := noise(0, (40, 50, 4))]))
    entry = tifffile.TiffFile(file).pages[0].tags["ExtraSamples"].offset
    file.getbuffer()[entry : entry + 2] = b"\xff\xff"  # now a tag that nobody knows
    assert draw(file.getvalue(), []).tobytes() == samples[..., :3].tobytes()


def test_the_command_crops_by_its_range(tmp_path):
    sheet(BOX).convert("L").point(lambda tone: max(tone, 100)).save(scan := tmp_path / "a.tif")
    assert detect_ink(scan, "--range=50,150", "--crops", tmp_path / "out") == 0
    assert Image.open(tmp_path / "out/a/001-_ink.png").getcolors() == [(256, (128, 128, 128))]


def test_one_page_of_each_file_has_the_files_own_id(tmp_path):
    def ids(*flags):
        assert detect_ink(folder, "--page=1", "--coco", tmp_path / "r.json", *flags) == 0
        return [row["image_id"] for row in json.loads((tmp_path / "r.json").read_text())]

    (folder := tmp_path / "in").mkdir()
    sheet(BOX).save(folder / "1.tif")
    save_scan(folder / "2.tif", [sheet(BOX), sheet()])
    assert ids() == [1, 2]
    for name in ("2.tif", "pages/2-page-001.tif"):
        images = [{"id": 10, "file_name": "1.tif"}, {"id": 20, "file_name": name}]
        truth = {"images": images, "categories": [{"id": 1, "name": "../ink"}]}
        (tmp_path / "truth.json").write_text(json.dumps(truth))
        assert ids("--annotations", tmp_path / "truth.json") == [10, 20]


def test_a_tiff_that_pillow_would_misread_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert draw(written([noise(0)]), []).tobytes() == noise(0).tobytes()
    with fails("INVALID_ARGUMENT", r"needs the extra \[geo\]"):
        draw(written([noise(0, dtype=np.uint16)]), [])


def test_the_shared_scan_has_its_box_on_page_two(shared, spot):
    scan = shared / "inputs/rasters/two-pages.tif"
    entries = json.loads(roiserve_here("detect", scan, "--json", "--local", spot))
    boxes = {one["page"]: [found["box"] for found in one["detections"]] for one in entries}
    assert boxes == {1: [], 2: [pytest.approx(BOX)]}
