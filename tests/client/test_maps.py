"""`roiserve detect` on maps: windows, their merge, and GeoJSON as GDAL reads it back."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from rasterio import features, warp
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine
from scipy import ndimage

from roiserve.core.images import DecodeOptions
from roiserve.images.decoder import decode_full_size
from roiserve_client import Mask
from roiserve_client._maps.masks import union
from roiserve_client._rasters.gdal import open_dataset
from roiserve_client._rasters.raster import Raster, Window
from roiserve_client.cli import map_files, run_command
from roiserve_client.local import LocalClient
from roiserve_common.proto import messages
from testing.pdfs import detect_ink
from testing.seeded import photo
from testing.server_process import PATIENCE, assert_same_detections
from testing.server_thread import fails

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

UTM, NORTH_UP = "EPSG:32633", Affine(0.5, 0, 500_000, 0, -0.5, 5_800_000)
PLACES = {
    "projected": (UTM, NORTH_UP),
    "rotated": (UTM, Affine(0.4, 0.3, 500_000, 0.3, -0.4, 5_800_000)),
    "south up": (UTM, Affine(0.5, 0, 500_000, 0, 0.5, 5_800_000)),
    "in feet": ("EPSG:2263", Affine(1, 0, 990_000, 0, -1, 200_000)),
    "in degrees": ("EPSG:4326", Affine(1e-5, 0, -58.4, 0, -1e-5, -34.6)),
}


class Blobs:
    """A model that finds each bright patch. It keeps the images that it was sent."""

    def __init__(self, fails_after=None):
        self.seen, self._fails_after = [], fails_after

    def detect(self, request, timeout, headers):
        raw = request.raw_image
        pixels = np.frombuffer(raw.data, np.uint8).reshape(raw.height, raw.width, 3)
        if len(self.seen) == self._fails_after:
            return messages.DetectResult(error={"code": 13, "message": "the model broke"})
        self.seen.append(pixels)
        response = messages.DetectResponse(width=raw.width, height=raw.height)
        patches, _ = ndimage.label(pixels[..., 0] > 128, np.ones((3, 3)))
        for number, (rows, columns) in enumerate(ndimage.find_objects(patches), 1):
            box = {"x1": columns.start, "y1": rows.start, "x2": columns.stop, "y2": rows.stop}
            one = response.detections.add(label="pond", class_id=0, score=0.75, box=box)
            if not request.boxes_only:
                one.mask.height, one.mask.width = raw.height, raw.width
                one.mask.counts = mask_of(patches == number).counts
        return messages.DetectResult(response=response)

    def list_models(self):
        model = {"name": "blobs", "labels": ["pond"], "input_width": 128, "input_height": 96}
        return messages.ListModelsResponse(models=[model | {"category_ids": [1]}])

    def close(self):
        pass


def detect(*arguments, model=None):
    """`roiserve detect`, in this process. Returns its status."""
    arguments = ["--local=blobs", *map(str, arguments)]
    return run_command("roiserve", "detect", arguments, lambda _: LocalClient(model or Blobs()))


def mask_of(pixels):
    rle = coco_masks.encode(np.asfortranarray(pixels, np.uint8))
    return Mask(pixels.shape, rle["counts"].decode())


def write(path, samples, crs=UTM, transform=NORTH_UP, **options):
    bands = samples.reshape(-1, *samples.shape[-2:])
    count, height, width = bands.shape
    options = {"driver": "GTiff", "crs": crs, "transform": transform, **options}
    with rasterio.open(
        path, "w", width=width, height=height, count=count, dtype=bands.dtype, **options
    ) as file:
        file.write(bands)
    return path


def ponds():
    """A ring that is larger than a window, a thin slanted line, and a small square."""
    image = Image.new("L", (500, 400))
    pen = ImageDraw.Draw(image)
    pen.ellipse((30, 20, 200, 160), 255)
    pen.ellipse((100, 80, 125, 100), 0)
    pen.line((150, 380, 480, 130), 255, width=3)
    pen.rectangle((400, 20, 409, 29), 255)
    return np.asarray(image)


def read_back(path):
    """The shapes and the properties, by GDAL's own reader."""
    meta, _, shapes, columns = pyogrio.raw.read(path)
    assert meta["crs"] == "EPSG:4326"
    shapes = shapely.from_wkb(shapes)
    assert shapely.is_valid(shapes).all()
    for polygon in shapely.get_parts(shapes):
        assert polygon.exterior.is_ccw
        assert not any(hole.is_ccw for hole in polygon.interiors)
    return shapes, dict(zip(meta["fields"], columns, strict=True))


def burnt(shapes, source):
    """The raster's pixels that GDAL finds under the shapes."""
    with rasterio.open(source) as file:
        moved = warp.transform_geom(
            "EPSG:4326", file.crs, [one.__geo_interface__ for one in shapes]
        )
        return features.rasterize(moved, file.shape, transform=file.transform) > 0


@pytest.fixture
def scene(tmp_path):
    return write(tmp_path / "scene.tif", ponds())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.geojson"


@pytest.mark.parametrize("place", PLACES)
def test_geojson_covers_exactly_the_objects_pixels(place, tmp_path, out):
    source = write(tmp_path / "a.tif", ponds(), *PLACES[place])
    assert detect(source, "--geojson", out) == 0
    shapes, properties = read_back(out)
    assert sorted(shapely.get_num_interior_rings(shapes)) == [0, 0, 1]
    assert (burnt(shapes, source) == (ponds() > 0)).all()
    assert list(properties["label"]) == ["pond"] * 3
    assert list(properties["score"]) == [0.75] * 3
    assert set(properties["file"]) == {str(source)}
    assert "crs" not in json.loads(out.read_text())


def test_a_box_turns_with_its_raster_and_lies_at_its_known_place(tmp_path, out):
    pixels = np.zeros((100, 100), np.uint8)
    pixels[:40, :20] = 255
    on_the_equator = Affine(0, -1, 500_000, -1, 0, 0)  # rows go west, and columns south
    source = write(tmp_path / "a.tif", pixels, UTM, on_the_equator)
    assert detect(source, "--boxes-only", "--geojson", out) == 0
    (box,), _ = read_back(out)
    # The zone's meridian is at 15 degrees, where its scale is 0.9996.
    west, south = 15 - 40 / 0.9996 / 111_319.49, -20 / 0.9996 / 110_574.27
    assert box.bounds == pytest.approx((west, south, 15, 0), abs=1e-8)
    assert len(box.exterior.coords) == 5


def test_an_object_is_cut_at_the_antimeridian(tmp_path, out):
    (x,), (y,) = warp.transform("EPSG:4326", "EPSG:32760", [180], [-17])
    source = write(tmp_path / "a.tif", ponds(), "EPSG:32760", Affine(1, 0, x - 110, 0, -1, y))
    assert detect(source, "--geojson", out) == 0
    shapes, _ = read_back(out)
    assert all(part.bounds[2] - part.bounds[0] < 1 for part in shapely.get_parts(shapes))
    assert (burnt(shapes, source) == (ponds() > 0)).all()


def test_longitudes_past_180_are_wrapped(tmp_path, out):
    source = write(tmp_path / "a.tif", ponds(), "EPSG:4326", Affine(0.01, 0, 179, 0, -0.01, 10))
    assert detect(source, "--geojson", out) == 0
    shapes, _ = read_back(out)
    assert shapely.total_bounds(shapes)[::2] == pytest.approx((-180, 180))
    assert shapely.area(shapes).sum() == pytest.approx(0.01**2 * np.count_nonzero(ponds()))


def test_long_edges_follow_the_projection(tmp_path, out):
    pixels = np.zeros((90, 120), np.uint8)
    pixels[5:85, 5:115] = 255
    source = write(tmp_path / "a.tif", pixels, "EPSG:3413", Affine(5e3, 0, 0, 0, -5e3, -1e6))
    assert detect(source, "--geojson", out) == 0
    shapes, _ = read_back(out)
    assert (burnt(shapely.segmentize(shapes, 0.05), source) == (pixels > 0)).all()


@pytest.mark.slow
def test_windows_give_the_servers_tiled_answer(server, client, tmp_path, out, capsys):
    source = write(tmp_path / "a.tif", np.moveaxis(np.asarray(photo(420, 300)), -1, 0))
    flags = ["--server", server.address, "--min-score=0.01", "--tile=160", "--json"]
    assert run_command("roiserve", "detect", [str(source), *flags, f"--geojson={out}"], None) == 0
    (entry,) = json.loads(capsys.readouterr().out)
    expected = client.detect(source, min_score=0.01, tile=160).detections
    assert len(entry["detections"]) == len(expected) == len(read_back(out)[0]) > 100
    assert_same_detections(
        [SimpleNamespace(**one) for one in entry["detections"][:5]], expected[:5]
    )


def test_a_large_file_is_read_in_windows_unasked(scene, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(map_files, "MAX_IMAGE_BYTES", 100_000)
    assert detect(scene, "--json", "--crops", tmp_path / "crops", "--draw", tmp_path / "drawn") == 0
    printed = capsys.readouterr()
    (entry,) = json.loads(printed.out)
    masks = [Mask(**one["mask"]).to_array() for one in entry["detections"]]
    assert (np.sum(masks, 0) == (ponds() > 0)).all()
    assert (10, 10) in [Image.open(one).size for one in (tmp_path / "crops/scene").iterdir()]
    assert Image.open(tmp_path / "drawn/scene.png").size == (500, 400)
    assert "note" not in printed.err


def test_thresholds_and_the_cap_hold_for_the_whole_map(scene, out):
    assert detect(scene, "--max-boxes=2", "--geojson", out) == 0
    assert len(read_back(out)[0]) == 2
    assert detect(scene, "--min-score=pond:0.8", "--geojson", out) == 0
    assert json.loads(out.read_text()) == {"type": "FeatureCollection", "features": []}


def test_with_no_tiles_a_shrunk_raster_gives_masks_at_full_size(tmp_path, out):
    pixels = np.zeros((200, 4096), np.uint8)
    pixels[50:120, 1000:3000] = 255
    source, model = write(tmp_path / "a.tif", pixels), Blobs()
    assert detect(source, "--tile=0", "--geojson", out, model=model) == 0
    assert [one.shape for one in model.seen] == [(100, 2048, 3)]
    assert (burnt(read_back(out)[0], source) == (pixels > 0)).all()


@pytest.mark.parametrize(
    ("dtype", "blank", "options"),
    [("uint8", 0, {}), ("uint16", 65535, {"nodata": 65535}), ("float32", np.nan, {})],
)
def test_empty_windows_are_skipped(dtype, blank, options, tmp_path, out):
    samples = np.full((400, 500), blank, dtype)
    samples[10:20, 10:20] = 200
    source, model = write(tmp_path / "a.tif", samples, **options), Blobs()
    assert detect(source, "--range=0,255", "--geojson", out, model=model) == 0
    assert [one.shape[:2] for one in model.seen] == [(96, 128), (400, 500)]
    assert len(read_back(out)[0]) == 1


@pytest.mark.parametrize(
    ("bands", "options"),
    [
        (lambda mask: [mask * 255], {"nodata": 255}),
        (lambda mask: [mask * 255] * 3, {"nodata": 255}),
        (lambda mask: [1 - mask], {"nodata": 1, "nbits": 1, "photometric": "MINISWHITE"}),
        (lambda mask: [mask * 0] * 3 + [255 - mask * 255], {"alpha": "YES", "photometric": "RGB"}),
    ],
    ids=["grey", "rgb", "inverted", "ink"],
)
def test_a_picture_of_zeros_and_no_data_is_not_empty(bands, options, tmp_path, out):
    mask = ponds() // 255
    source = write(tmp_path / "a.tif", np.stack(bands(mask)), **options)
    assert detect(source, "--geojson", out) == 0
    assert (burnt(read_back(out)[0], source) == mask).all()


def test_jpeg_2000_and_erdas_files_are_maps(tmp_path, out, capsys):
    write(tmp_path / "a.img", ponds(), driver="HFA")
    write(tmp_path / "b.jp2", ponds(), driver="JP2OpenJPEG", reversible="YES", quality=100)
    for flags in ([], ["--geojson", out]):
        assert detect(tmp_path, "--json", *flags) == 0
        assert [len(one["detections"]) for one in json.loads(capsys.readouterr().out)] == [3, 3]
    assert len(read_back(out)[0]) == 6


def test_all_windows_share_one_range(tmp_path, out):
    samples = np.full((100, 2500), 1000, np.uint16)
    samples[10:20, 10:20], samples[10:20, 2400:2410] = 1100, 3000  # alone, each would be white
    source = write(tmp_path / "a.tif", samples)
    assert detect(source, "--geojson", out) == 0
    assert (burnt(read_back(out)[0], source) == (samples == 3000)).all()


def noise(bands, top, dtype):
    return np.random.default_rng(0).integers(top // 8, top, (bands, 40, 60)).astype(dtype)


@pytest.mark.parametrize(
    ("samples", "options", "asked"),
    [
        (noise(3, 256, "uint8"), {}, {}),
        (noise(4, 256, "uint8"), {}, {}),
        (noise(4, 256, "uint8") // 128 * 255, {"alpha": "YES", "photometric": "RGB"}, {}),
        (noise(4, 4000, "uint16"), {"nodata": 500}, {}),
        (noise(1, 4000, "uint16"), {"nbits": 12}, {}),
        (noise(1, 2, "uint8"), {"nbits": 1}, {}),
        (noise(1, 256, "uint8"), {"photometric": "MINISWHITE"}, {}),
        (noise(6, 900, "int16"), {}, {"bands": (5, 3, 1), "range": (-50, 700)}),
    ],
    ids=["rgb", "infrared", "alpha", "deep", "12 bits", "1 bit", "inverted", "bands"],
)
def test_a_window_looks_as_it_does_to_the_server(samples, options, asked, tmp_path):
    source, decoding = write(tmp_path / "a.tif", samples, **options), DecodeOptions(**asked)
    window = Window(10, 5, 50, 30)
    with open_dataset(source) as dataset:
        raster = Raster(dataset, decoding.bands, decoding.range, lambda windows, _: windows)
        image, _ = raster.read(window)
    assert image.tobytes() == decode_full_size(source.read_bytes(), decoding).crop(window).tobytes()


def test_the_union_of_masks_is_that_of_their_pixels():
    random = np.random.default_rng(0)
    windows = [Window(0, 0, 12, 20), Window(8, 4, 30, 14), Window(18, 0, 30, 20)]
    for density in (0, 0.1, 0.9, 1):
        expected, parts = np.zeros((20, 30), bool), []
        for window in windows:
            pixels = random.random((window.size[1] // 2, window.size[0] // 2)) < density
            expected[window.y1 : window.y2, window.x1 : window.x2] |= pixels.repeat(2, 0).repeat(
                2, 1
            )
            parts.append((mask_of(pixels), window))
        assert union(parts, (20, 30)) == mask_of(expected)


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ({"crs": None, "transform": None}, "it has no coordinate system"),
        ({"transform": None}, "no position in its coordinate system"),
        ({"crs": 'LOCAL_CS["site",UNIT["metre",1]]'}, "do not convert to WGS 84"),
        ({"crs": "EPSG:4326"}, "do not convert to WGS 84"),
        ({"transform": None, "gcps": [GroundControlPoint(0, 0, 5e5, 0)]}, "control points"),
    ],
)
def test_a_file_with_no_place_is_refused_before_any_work(place, cause, tmp_path, out):
    source, model = write(tmp_path / "a.tif", ponds(), **place), Blobs()
    with fails("INVALID_ARGUMENT", f"a.tif: .*{cause}"):
        detect(source, "--geojson", out, model=model)
    assert not model.seen
    assert not out.exists()


def test_a_map_with_a_gap_fails_and_leaves_the_earlier_file(scene, tmp_path, out, capsys):
    out.write_text("earlier")
    assert detect(scene, "--geojson", out, model=Blobs(fails_after=3)) == 1
    (cut := tmp_path / "cut.tif").write_bytes(scene.read_bytes()[:100_000])
    assert detect(cut, "--geojson", out) == 1
    errors = capsys.readouterr().err
    assert "scene.tif: the model broke" in errors
    assert "cut.tif: it is damaged near" in errors
    assert out.read_text() == "earlier"


def test_a_layer_that_lacks_a_map_goes_beside_the_earlier_one(scene, tmp_path, out):
    out.write_text("earlier")
    (cut := tmp_path / "cut.tif").write_bytes(scene.read_bytes()[:100_000])
    assert detect(scene, cut, "--geojson", out) == 1
    assert out.read_text() == "earlier"
    assert len(read_back(tmp_path / "out.geojson.new")[0]) == 3


def test_geojson_replaces_no_map_and_loses_no_page(scene, tmp_path, out):
    with fails("INVALID_ARGUMENT", "would overwrite"):
        detect(scene, "--geojson", scene)
    page = Image.fromarray(ponds())
    page.save(tmp_path / "two.tif", save_all=True, append_images=[page])
    with fails("INVALID_ARGUMENT", "two.tif has several"):
        detect(tmp_path / "two.tif", "--geojson", out)


def test_the_missing_extra_is_named(scene, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with fails("INVALID_ARGUMENT", r"needs the extra \[geo\]"):
        detect(scene, "--geojson", out)


def test_a_map_that_lacks_the_extra_costs_no_other_file(scene, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    monkeypatch.setattr(map_files, "MAX_IMAGE_BYTES", 100_000)
    photo(64, 48).save(tmp_path / "z.png")
    assert detect_ink(tmp_path, "--json") == 1
    still, large = json.loads(capsys.readouterr().out)
    assert (still["width"], large["file"]) == (64, str(scene))
    assert "needs the extra [geo]" in large["error"]


@pytest.mark.slow
def test_gdal_and_proj_never_reach_the_network(server, tmp_path, out):
    """Every address in these files is a listener of the test's own, which must hear nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        vrt = (
            '<VRTDataset rasterXSize="60" rasterYSize="40"><VRTRasterBand dataType="Byte" band="1">'
            f"<SimpleSource><SourceFilename>{url}/a.tif</SourceFilename></SimpleSource>"
            "</VRTRasterBand></VRTDataset>"
        )
        in_britain = "EPSG:27700", Affine(1, 0, 400_000, 0, -1, 300_000)  # its best shift is a grid
        for name in ("sidecars", "noted"):
            write(tmp_path / f"{name}.tif", noise(1, 256, "uint8"), *in_britain)
        with rasterio.open(tmp_path / "noted.tif", "r+") as noted:
            noted.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=f"{url}/overviews.tif")
        for name in ("disguised.tif", "sidecars.tif.ovr", "sidecars.tif.msk"):
            (tmp_path / name).write_text(vrt)

        def run(*names):
            program = [sys.executable, "-c", "from roiserve_client.cli import main; main()"]
            flags = [f"--server={server.address}", "--min-score=0.01", f"--geojson={out}"]
            online = {"PROJ_NETWORK": "ON", "PROJ_NETWORK_ENDPOINT": url, "no_proxy": "*"}
            return subprocess.run(
                [*program, "detect", *names, *flags],
                cwd=tmp_path,
                env=os.environ | online,
                capture_output=True,
                text=True,
                timeout=PATIENCE,
            )

        assert run("sidecars.tif", "noted.tif").returncode == 0
        assert len(read_back(out)[0])
        assert "such as a VRT" in run("disguised.tif").stderr
        assert "does not exist" in run(f"/vsicurl/{url}/a.tif").stderr
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
