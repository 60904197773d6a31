"""Models that are exported at their load."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from roiserve.engines import graph_cache
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.store.folder import open_folder
from testing import darknet, seeded, source_models
from testing.server_process import roiserve_here


def test_an_export_at_load_is_kept_until_the_model_changes(folder_of, tmp_path, monkeypatch):
    def export(folder):
        exports.append(folder.name)
        return b"graph %d" % len(exports)

    exports, folder = [], shutil.copytree(folder_of("yolo"), tmp_path / "it")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(graph_cache, "export_in_subprocess", export)

    def graph():
        return graph_cache.load_or_export_graph(open_folder(str(folder)))

    assert graph() == graph() == b"graph 1"
    (kept,) = (tmp_path / "cache/roiserve/graphs").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    assert graph() == graph() == b"graph 2"
    for number, file in enumerate(("weights.safetensors", "model.json"), 3):
        (folder / file).write_bytes((folder / file).read_bytes().replace(b"0.45", b"0.4") + b" ")
        assert graph() == b"graph %d" % number
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "model.json"))  # where nothing can be kept
    assert graph() == b"graph 5"


@pytest.mark.slow
def test_exporting_at_a_load_leaves_other_models_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # so that it does export
    roiserve_here("import", *darknet.write_small(tmp_path), "--out", tmp_path / "it")
    other, image = (
        open_engine(str(tmp_path / "it"), "cpu", PlanOptions("torch", "fp32")),
        seeded.photo(50, 40),
    )
    expected = list(*source_models.answers_of(other, image))
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(open_engine, str(tmp_path / "it"), "cpu")
        while not wait([loading], timeout=0.05).done:
            assert list(*source_models.answers_of(other, image)) == expected
    assert (loading.result().plan.engine, loading.result().digest) == ("onnxruntime", other.digest)
