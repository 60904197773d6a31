"""TIFFs as GDAL writes them, against what GDAL reads from them; and pages, bands and range."""

import io
import json

import numpy as np
import pytest
import tifffile
from PIL import Image

import roiserve
from roiserve.core.errors import ImageError
from roiserve.core.images import DecodeOptions, RawImage, Size
from roiserve.images.decoder import decode_full_size
from roiserve_client import Error
from roiserve_common.tiff_pages import tiff_pages
from testing.peers import seeding
from testing.seeded import encode
from testing.server_process import http_client
from testing.server_thread import fails, scene

PIXELS = seeding.photo(70, 90).copy()
PIXELS[0, :2] = [[0], [255]]
TILES = {"tiled": True, "blockxsize": 32, "blockysize": 48}
LAYOUTS = {
    "strips": {"blockysize": 16},
    "tiles": TILES,
    "planes": {"interleave": "band", "blockysize": 16},
    "big-endian BigTIFF": {"interleave": "band", "bigtiff": "yes", "endianness": "big", **TILES},
}
LOSSLESS = [
    "none",
    "packbits",
    "lzw",
    "deflate",
    "lzma",
    "zstd",
    "lerc",
    "lerc_deflate",
    "lerc_zstd",
]
# Each with the value of black, and of a step towards white.
SAMPLE_TYPES = [
    ("uint8", 0, 1),
    ("int8", -128, 1),
    ("uint16", 100, 9),
    ("int16", -900, 9),
    ("uint32", 0, 70_000),
    ("int32", -(10**6), 9000),
    ("float32", -1, 1 / 64),
    ("float64", 0, 1e-9),
]


def rgb(data, **options):
    return np.asarray(decode_full_size(data, DecodeOptions(**options))).astype(int)


@pytest.fixture
def gdal(tmp_path):
    """Writes samples [height, width, bands] as a GeoTIFF. Gives its bytes, and what GDAL reads."""
    import rasterio  # which `make gpu-check` does without

    def write(samples, dtype="uint8", then=lambda file: None, **settings):
        height, width, count = samples.shape
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 4e5, 0, -0.5, 5e6)}
        settings = {"driver": "GTiff", "dtype": dtype, **place, **settings}
        path = tmp_path / "scene.tif"
        with rasterio.open(path, "w", width=width, height=height, count=count, **settings) as file:
            file.write(samples.transpose(2, 0, 1).astype(dtype))
            then(file)
        with rasterio.open(path) as file:
            return path.read_bytes(), file.read().transpose(1, 2, 0)

    return write


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("compress", LOSSLESS)
def test_every_lossless_compression_layout_and_type(gdal, compress, layout):
    """Each compression meets every type, and so does each layout."""
    first = (LOSSLESS.index(compress) + list(LAYOUTS).index(layout)) % len(LAYOUTS)
    for dtype, black, step in SAMPLE_TYPES[first :: len(LAYOUTS)]:
        predictors = (
            [1, 3 if "float" in dtype else 2] if compress in ("lzw", "deflate", "zstd") else [1]
        )
        for predictor in predictors:
            settings = {"compress": compress, "predictor": predictor, **LAYOUTS[layout]}
            data, _ = gdal(black + step * PIXELS.astype(float), dtype, **settings)
            found = rgb(data, range=(black, black + 255 * step))
            assert np.array_equal(found, PIXELS), (dtype, predictor)


@pytest.mark.parametrize("layout", ["strips", "tiles"])
@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (1, {"compress": "jpeg"}),
        (3, {"compress": "jpeg"}),
        (3, {"compress": "jpeg", "interleave": "band"}),
        (3, {"compress": "jpeg", "photometric": "ycbcr"}),
        (3, {"compress": "jpeg", "photometric": "ycbcr", "jpegtablesmode": 0}),
        (3, {"compress": "jpeg", "photometric": "minisblack"}),
        (4, {"compress": "jpeg"}),
        (3, {"compress": "webp"}),
        (4, {"compress": "webp", "webp_lossless": True}),
        (4, {"compress": "lerc", "max_z_error": 2}),
    ],
    ids=str,
)
def test_lossy_compressions_give_what_gdal_reads(gdal, count, settings, layout):
    samples = np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255)])[..., :count]
    data, expected = gdal(samples, **settings, **LAYOUTS[layout])
    if settings.get("photometric") == "ycbcr":  # GDAL's libjpeg enlarges chroma in its own way
        expected = np.asarray(Image.open(io.BytesIO(data)))
    assert np.abs(rgb(data) - expected[..., :3]).max() <= 1


@pytest.mark.parametrize("layout", ["strips", "tiles", "planes"])
@pytest.mark.parametrize("bits", [1, 2, 4, 7, 10, 12, 15])
def test_packed_bits_span_their_own_range(gdal, bits, layout):
    white = (1 << bits) - 1
    samples = np.rint(PIXELS[:, :89] / 255 * white)
    data, _ = gdal(samples, "uint8" if bits < 8 else "uint16", nbits=bits, **LAYOUTS[layout])
    assert np.array_equal(rgb(data), np.rint(samples * 255 / white))


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("compress", ["ccittrle", "ccittfax3", "ccittfax4"])
def test_faxes(gdal, compress, photometric):
    is_set = PIXELS[..., :1] > 128
    data, _ = gdal(is_set, nbits=1, compress=compress, photometric=photometric)
    assert (rgb(data) == 255 * (is_set == (photometric == "minisblack"))).all()


def test_a_jpeg_of_twelve_bits(gdal):
    data, expected = gdal(16 * PIXELS.astype(int), "uint16", compress="jpeg", nbits=12)
    assert np.abs(rgb(data) - expected / 4095 * 255).max() <= 1


def test_jpeg_xl():
    """rasterio's GDAL cannot write it."""
    tifffile.imwrite(file := io.BytesIO(), PIXELS, compression="jpegxl", tile=(32, 48))
    assert np.array_equal(rgb(file.getvalue()), PIXELS)


def test_half_floats_and_a_palette(gdal):
    data, _ = gdal(PIXELS / 256, "float32", nbits=16)
    assert np.array_equal(rgb(data, range=(0, 255 / 256)), PIXELS)
    palette = np.random.default_rng(0).integers(256, size=(256, 3))
    colours = dict(enumerate(map(tuple, palette)))
    data, _ = gdal(
        PIXELS[..., :1], photometric="palette", then=lambda f: f.write_colormap(1, colours)
    )
    assert np.array_equal(rgb(data), palette[PIXELS[..., 0]])


@pytest.mark.parametrize("mode", ["1", "LA", "P", "PA", "CMYK", "YCbCr", "LAB"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_other_colour_spaces_give_pillow_s_colours(mode, compression):
    stored = Image.fromarray(PIXELS).convert(mode)
    found = rgb(encode(stored, "TIFF", compression=compression))
    assert np.array_equal(found, np.asarray(stored.convert("RGB")))


@pytest.mark.parametrize("compress", ["none", "deflate", "lerc"])
@pytest.mark.parametrize(
    ("dtype", "no_data", "step"),
    [
        ("uint8", None, 1),
        ("uint16", 65535, 8),
        ("int16", -9999, 8),
        ("float32", np.nan, 1),
        ("float32", -3.4e38, 1),
    ],
)
def test_sparse_tiles_and_no_data_are_black(gdal, compress, dtype, no_data, step):
    samples, expected = step * PIXELS.astype(float), PIXELS.copy()
    samples[40:], expected[40:] = no_data or 0, 0
    data, _ = gdal(samples, dtype, nodata=no_data, sparse_ok=True, compress=compress, **TILES)
    assert 0 in tifffile.TiffFile(io.BytesIO(data)).pages[0].databytecounts
    assert np.array_equal(rgb(data, range=None if dtype[0] == "u" else (0, 255 * step)), expected)


@pytest.mark.parametrize("compress", ["deflate", "lerc", "webp"])
def test_a_map_s_transparency_is_white_but_its_infrared_is_a_band(gdal, compress):
    is_opaque, settings = PIXELS[..., :1] > 99, {"compress": compress, "webp_lossless": True}
    data, _ = gdal(np.dstack([PIXELS, 255 * is_opaque]), **settings)
    assert np.array_equal(rgb(data), np.where(is_opaque, PIXELS, 255))
    infrared = PIXELS[::-1, :, :1].clip(1, 254)
    data, _ = gdal(np.dstack([PIXELS, infrared]), **settings)
    assert tifffile.TiffFile(io.BytesIO(data)).pages[0].extrasamples == (2,)
    assert np.array_equal(rgb(data), PIXELS)
    assert np.array_equal(rgb(data, bands=(4, 1, 2)), np.dstack([infrared, PIXELS[..., :2]]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bands_are_picked_by_number_or_by_gdal_s_names(gdal, layout):
    from rasterio.enums import ColorInterp

    def name_bands(file):
        names = ("undefined", "blue", "green", "red", "undefined", "undefined")
        file.colorinterp = [ColorInterp[name] for name in names]

    samples = 8 * np.dstack([PIXELS[::-1, :, :1], PIXELS[..., ::-1], PIXELS[::-1, :, 1:]]).astype(
        int
    )
    data, _ = gdal(samples, "uint16", **LAYOUTS[layout])
    assert np.array_equal(rgb(data, bands=(4, 3, 2)), PIXELS)
    assert (rgb(data, bands=(3,)) == PIXELS[..., 1:2]).all()
    with pytest.raises(ImageError, match="6 bands, and so no band 7"):
        rgb(data, bands=(7, 1, 2))
    data, _ = gdal(samples, "uint16", then=name_bands, **LAYOUTS[layout])
    assert np.array_equal(rgb(data), PIXELS)


def test_a_range_is_the_same_for_every_part_of_a_scene(gdal):
    dim = PIXELS // 4
    data, _ = gdal(8 * dim.astype(int), "uint16")
    assert rgb(data).max() == 255
    assert np.array_equal(rgb(data, range=(0, 8 * 255)), dim)
    assert np.array_equal(rgb(data, range=(80, 80 + 8 * 51)), (5 * (dim - 10.0)).clip(0, 255))


def test_bands_and_range_apply_to_any_format_that_they_suit():
    for source in (encode(Image.fromarray(PIXELS)), RawImage(PIXELS.tobytes(), Size(70, 90))):
        found = rgb(source, bands=(3, 2, 1), range=(0, 85))
        assert np.array_equal(found, (3.0 * PIXELS[..., ::-1]).clip(0, 255))
        for unsuited in ((0, 3000), (0, 0.3)):
            with pytest.raises(ImageError, match=r"8-bit unsigned samples.*`range` to 0,255"):
                rgb(source, range=unsuited)


def test_overviews_and_masks_are_not_pages(gdal):
    def add_both(file):
        file.write_mask(PIXELS[..., 0] > 9)
        file.build_overviews([2, 4])

    for settings in ({"then": add_both}, {"driver": "COG", "blocksize": 16, "overview_count": 2}):
        data, _ = gdal(PIXELS, **settings)
        assert len(tifffile.TiffFile(io.BytesIO(data)).pages) > 2
        assert np.array_equal(rgb(data), PIXELS)


def scan(*directories, **settings):
    """A TIFF of (width, its own settings) directories, each of one grey that is its place."""
    with tifffile.TiffWriter(file := io.BytesIO(), **settings) as writer:
        for index, (width, own) in enumerate(directories):
            writer.write(np.full((width // 2, width), index, np.uint8), metadata=None, **own)
    return file.getvalue()


@pytest.mark.parametrize("settings", [{}, {"bigtiff": True, "byteorder": ">"}])
@pytest.mark.parametrize(
    ("directories", "pages"),
    [
        ([(600, {}), (600, {}), (300, {})], [0, 1, 2]),
        ([(64, {"subfiletype": 1}), (600, {}), (400, {"subfiletype": 1}), (600, {})], [1, 3]),
        ([(600, {}), (64, {}), (600, {"subfiletype": 2})], [0, 2]),
        ([(640, {"tile": (64, 64)}), (300, {}), (320, {"tile": (64, 64)})], [0]),
    ],
    ids=["two resolutions", "marked thumbnails", "unmarked thumbnail", "a slide's pyramid"],
)
def test_which_directories_are_pages(directories, pages, settings):
    data = scan(*directories, **settings)
    assert tiff_pages(io.BytesIO(data)) == pages
    assert [rgb(data, page=number + 1)[0, 0, 0] for number in range(len(pages))] == pages


def test_a_scan_that_was_cut_short_does_not_pass_for_one_page():
    data = scan((64, {}), (64, {}))
    data = data[: tifffile.TiffFile(io.BytesIO(data)).pages[1].offset + 10]
    with pytest.raises(ImageError, match="cut off after page 1"):
        rgb(data)
    assert rgb(data, page=1).shape == (32, 64, 3)
    with pytest.raises(ImageError, match="truncated"):
        rgb(data, page=2)


@pytest.mark.slow
def test_a_call_names_its_page_bands_and_range():
    pages, floats = scan((130, {}), (140, {})), encode(Image.new("F", (150, 100)), "TIFF")
    with scene(open_gate=True) as s, http_client(s.server.http_url) as http:
        assert s.client.detect(pages, page=2).width == 140
        assert s.client.detect(pages, page=2, tile=64).width == 140
        assert s.client.detect(floats, bands=[1], range=(0, 1)).width == 150
        assert http.post("/v1/detect?page=2", content=pages).json()["width"] == 140
        assert http.post("/v1/detect?bands=1,1,1&range=-1,1", content=floats).json()["width"] == 150
        for image, options, cause in [
            (pages, {}, "the file has 2 pages; set `page`"),
            (pages, {"tile": 64}, "the file has 2 pages"),
            (pages, {"page": 3}, "no page 3"),
            (encode(Image.new("RGB", (9, 9))), {"page": 2}, "1 page, and so no page 2"),
            (floats, {"bands": [1, 2]}, "bands must be three numbers"),
            (floats, {"range": (1, 1)}, "range must be"),
        ]:
            with fails("INVALID_ARGUMENT", cause):
                s.client.detect(image, **options)
        for query in (
            "page=0",
            "bands=0",
            "bands=1,1,1,1",
            "bands=red",
            "range=1",
            "range=0,inf",
            "range=2,1",
        ):
            refusal = http.post(f"/v1/detect?{query}", content=floats)
            assert (refusal.status_code, refusal.json()["error"][:4]) == (400, query[:4])


def test_a_model_s_folder_gives_the_defaults(spot, tmp_path):
    spec = json.loads((spot / "model.json").read_text())
    (spot / "model.json").write_text(json.dumps(spec | {"bands": [5], "range": [0, 0.25]}))
    samples = np.zeros((64, 64, 5), np.float32)
    samples[16:32, 32:48, 4] = samples[:16, :16, 0] = 0.25
    tifffile.imwrite(
        path := tmp_path / "a.tif", samples, photometric="minisblack", planarconfig="contig"
    )
    with roiserve.load(spot) as model:
        assert [(one.bands, one.range) for one in model.list_models()] == [([5], [0, 0.25])]
        for options, box in (({}, (32, 16, 48, 32)), ({"bands": [1]}, (0, 0, 16, 16))):
            (found,) = model.detect(path, **options).detections
            assert found.box == pytest.approx(box, abs=0.01)
        assert not model.detect(path, range=(0, 100)).detections


def test_the_shared_rasters_give_their_box(shared, spot):
    usual, in_sparse = (32, 16, 48, 32), (128, 64, 192, 128)
    with roiserve.load(spot) as model:
        for name, options, box in [
            ("rasters/two-pages", {"page": 2}, usual),
            ("rasters/infrared", {}, usual),
            ("rasters/nodata-rgb", {}, usual),
            ("rasters/nodata-grey-by-band", {}, usual),
            ("rasters/sparse", {}, in_sparse),
            ("rasters/sparse-deflate", {}, in_sparse),
            ("images/float-rgb", {"range": (0, 1)}, usual),
        ]:
            found = model.detect(shared / f"inputs/{name}.tif", **options).detections
            assert [one.box for one in found] == [pytest.approx(box, abs=0.01)], name
        with pytest.raises(Error, match="2 pages"):
            model.detect(shared / "inputs/rasters/two-pages.tif")


def by_pillow(**settings):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "TIFF", **settings)
    return file.getvalue()


def with_tag(data, name, value):
    with tifffile.TiffFile(file := io.BytesIO(data)) as tiff:
        tiff.pages[0].tags[name].overwrite(value)
    return file.getvalue()


@pytest.mark.parametrize("compression", ["raw", "packbits"])
def test_a_predictor_that_a_converter_left_behind_is_ignored(compression):
    data = by_pillow(compression=compression, tiffinfo={317: 2})
    np.testing.assert_array_equal(rgb(data), PIXELS)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_strip_with_a_byte_count_of_zero_is_not_empty(compression):
    data = with_tag(by_pillow(compression=compression), "StripByteCounts", 0)
    np.testing.assert_array_equal(rgb(data), PIXELS)


def test_xmp_can_turn_a_tiff():
    data = by_pillow(tiffinfo={700: b'<x tiff:Orientation="6"/>'})
    np.testing.assert_array_equal(rgb(data), np.rot90(PIXELS, -1))


def test_a_smaller_page_that_is_marked_as_one_is_no_overview():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for side in (128, 64):
            writer.write(np.zeros((side, side), "u1"), tile=(32, 32), subfiletype=2, metadata=None)
    assert tiff_pages(file) == [0, 1]


def test_jpegs_in_a_tiff_share_one_limit():
    jpeg = encode(Image.new("L", (16, 16)), "JPEG")
    padded = jpeg[:2] + b"\xff\xfe\0\2" * 1000 + jpeg[2:]
    layout = {"shape": (160, 160), "dtype": "u1", "tile": (16, 16), "compression": "jpeg"}
    tifffile.imwrite(file := io.BytesIO(), iter([padded] * 100), **layout)
    with pytest.raises(ImageError, match="more than 48 segments"):
        rgb(file.getvalue())
    tifffile.imwrite(file := io.BytesIO(), iter([jpeg] * 100), jpegtables=bytes(5000), **layout)
    with pytest.raises(ImageError, match="JPEG tables"):
        rgb(file.getvalue())
