"""A PDF's pages, from Python and from `roiserve detect`."""

import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from roiserve.comparison.recordings import read_recording
from roiserve.core.errors import DataError
from roiserve_client import draw
from testing.pdfs import LOCKED, detect_ink, ink_model, pdf, pdf_page, sheet
from testing.server_thread import fails, scene

REPORT = pdf(pdf_page(ink=""), pdf_page())
INK = (72, 576, 288, 648)
"""Where `pdf_page` puts it, in points from the top left corner."""


def in_points(result):
    (found,) = result.detections
    box = [edge * result.points_per_pixel for edge in found.box]
    return pytest.approx(box, abs=2 * result.points_per_pixel)


@pytest.mark.parametrize(
    ("more", "shown", "box"),
    [
        ("", (612, 792), INK),
        ("/Rotate 90", (792, 612), (144, 72, 216, 288)),
        ("/Rotate 180", (612, 792), (324, 144, 540, 216)),
        ("/Rotate -90", (792, 612), (576, 324, 648, 540)),
        ("/CropBox [50 100 450 400]", (400, 300), (22, 184, 238, 256)),
    ],
)
def test_boxes_scale_to_points_of_the_page_as_it_is_shown(more, shown, box):
    result = ink_model().detect(pdf(pdf_page(more=more)))
    assert (result.page, in_points(result)) == (1, box)
    size = [side * result.points_per_pixel for side in (result.width, result.height)]
    assert size == pytest.approx(shown, abs=result.points_per_pixel)


@pytest.mark.parametrize(
    ("points", "tile", "pixels"),
    [
        ((612, 792), None, (1031, 1333)),
        ((200, 800), None, (800, 3200)),
        ((14400, 14400), None, (1333, 1333)),
        ((612, 792), 800, (1700, 2200)),
        ((14400, 14400), 800, (4473, 4473)),
        ((14400, 3), None, (30000, 7)),
    ],
)
def test_a_page_has_the_pixels_that_the_model_sees_within_a_limit(points, tile, pixels):
    result = ink_model().detect(pdf(pdf_page(ink="", size=points)), tile=tile)
    assert (result.width, result.height) == pixels


def test_a_filled_in_form_is_rendered():
    field = (
        "/Subtype /Widget /FT /Tx /T (a) /V (MMM) /F 4 /Rect [72 144 288 216] /DA (/F 40 Tf 0 g)"
    )
    font = "/DR << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    form = pdf(
        pdf_page(ink="", more=f"/Annots [<< {field} >>]"),
        catalog=f"/AcroForm << /Fields [] /NeedAppearances true {font} >>",
    )
    result = ink_model().detect(form)
    x1, y1, x2, y2 = (edge * result.points_per_pixel for edge in result.detections[0].box)
    assert INK[0] <= x1 < x2 <= INK[2]
    assert INK[1] <= y1 < y2 <= INK[3]


@pytest.mark.slow
def test_both_clients_read_the_page_that_is_named(either_client, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf(pdf_page(), pdf_page(size=(256, 128))))
    with scene(open_gate=True) as s, either_client(s.server.address) as client:
        for file in (path, str(path), path.read_bytes()):
            result = client.detect(file, page=2)
            assert (result.page, result.width, result.points_per_pixel) == (2, 1024, 0.25)
        with fails("INVALID_ARGUMENT", "has 2 pages; set `page`"):
            client.detect(path)
        with fails("INVALID_ARGUMENT", "has 2 pages, and so no page 3"):
            client.detect(path, page=3)
        assert "pass its path to `detect`" in str(client.detect_batch([path], page=1)[0])


def test_threads_may_render_at_once():
    document = pdf(*(pdf_page(f"{10 * n} 0 50 50 re f", size=(200, 120)) for n in range(12)))
    with ThreadPoolExecutor(6) as threads:
        results = threads.map(lambda n: ink_model().detect(document, page=n + 1), range(12))
    assert list(map(in_points, results)) == [(10 * n, 70, 10 * n + 50, 120) for n in range(12)]


def test_a_result_is_drawn_on_its_own_page():
    result = ink_model().detect(REPORT, page=2)
    drawn = draw(REPORT, result)
    x1, y1, x2, y2 = result.detections[0].box
    assert drawn.size == (result.width, result.height)
    assert max(drawn.getpixel(((x1 + x2) // 2, (y1 + y2) // 2))) < 128
    with fails("INVALID_ARGUMENT", "needs the whole `Result`"):
        draw(REPORT, result.detections)


def test_a_folder_gives_an_entry_for_each_page_and_for_each_fault(tmp_path, capsys):
    files = {
        "a.pdf": REPORT,
        "b.PDF": pdf(pdf_page(), trailer=LOCKED),
        "c.pdf": b"%PDF-1.4\n" + bytes(99),
        "d.pdf": pdf(None, pdf_page()),
        "e.pdf": REPORT[: REPORT.index(b"6 0 obj")] + b"trailer\n<< /Root 1 0 R >>\n",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    sheet((1, 2, 3, 4)).save(tmp_path / "f.png")
    assert detect_ink(tmp_path, "--json") == 1
    printed = capsys.readouterr()
    blank, inked, locked, junk, lost, kept, cut, photo = json.loads(printed.out)
    assert [(one["page"], len(one["detections"])) for one in (blank, inked)] == [(1, 0), (2, 1)]
    box = np.array(inked["detections"][0]["box"]) * inked["points_per_pixel"]
    assert box == pytest.approx(INK, abs=1)
    assert "is encrypted" in locked["error"]
    assert "is damaged" in junk["error"]
    assert (lost["page"], kept["page"], len(kept["detections"])) == (1, 2, 1)
    assert "d.pdf: page 1: the PDF is damaged" in printed.err
    assert "is cut short" in cut["error"]
    assert not {"page", "points_per_pixel"} & photo.keys()


def test_a_pdf_that_needs_repair_is_read_with_a_warning(caplog):
    shifted = REPORT.replace(b"\n", b"\n% a careless edit\n", 1)
    assert in_points(ink_model().detect(shifted, page=2)) == INK
    assert "has a damaged index" in caplog.text


def test_the_table_has_the_pages_of_standard_input(monkeypatch, capsys):
    for flags, pages in (([], ["1", "2"]), (["--page=2"], ["2"])):
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(REPORT)))
        assert detect_ink("-", *flags) == 0
        assert [row.split()[1] for row in capsys.readouterr().out.splitlines()] == ["page", *pages]


def test_each_page_has_its_own_drawing_and_coco_id(tmp_path):
    (tmp_path / "a.pdf").write_bytes(REPORT)
    out, results = tmp_path / "out", tmp_path / "r.json"
    assert detect_ink(tmp_path / "a.pdf", "--draw", out, "--coco", results) == 0
    drawings = sorted(out.iterdir())
    assert [one.name for one in drawings] == ["a-page-001.png", "a-page-002.png"]
    assert [Image.open(one).convert("L").getextrema()[0] < 255 for one in drawings] == [False, True]
    assert [row["image_id"] for row in json.loads(results.read_text())] == ["a-page-002"]


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with fails("INVALID_ARGUMENT", r"needs the extra \[pdf\]"):
        ink_model().detect(REPORT, page=1)


def test_compare_refuses_pages_but_reads_the_photos_beside_them(tmp_path, capsys):
    (document := tmp_path / "a.pdf").write_bytes(REPORT)
    sheet((1, 2, 3, 4)).save(photo := tmp_path / "b.png")
    detect_ink(tmp_path, "--json")
    (recorded := tmp_path / "r.json").write_text(capsys.readouterr().out)
    assert list(read_recording(recorded, [photo], None).answers) == [photo]
    with pytest.raises(DataError, match=r"has the pages of .*a\.pdf"):
        read_recording(recorded, [document, photo], None)
