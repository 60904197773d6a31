"""The Python client, installed alone. `make package-check` does the same for the server."""

import json
import os
import subprocess
import sys

import pytest

from testing.batch_jobs import read_rows
from testing.pdfs import pdf, pdf_page, save_scan
from testing.seeded import photo
from testing.server_process import ROOT

OLDEST_PYTHON = ROOT / "build/tools/bin/python3.9"  # one on PATH may be an unusable pyenv shim
IMPORT_ALL = """
import importlib, pkgutil, roiserve_client, roiserve_common
for package in roiserve_client, roiserve_common:
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            assert error.name in ("numpy", "pyarrow", "rasterio", "ray"), error
"""


@pytest.mark.slow
def test_the_client_alone_detects_and_draws(server, client, tmp_path):
    site = tmp_path / "site"
    python = OLDEST_PYTHON if os.environ.get("CI") or OLDEST_PYTHON.exists() else sys.executable
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--target", site]
    subprocess.run([*install, f"{ROOT}/clients/python[pdf]"], check=True, capture_output=True)
    assert not any((site / name).exists() for name in ("torch", "numpy", "roiserve", "typer"))
    photo(200, 150).save(tmp_path / "a.png")
    (tmp_path / "b.pdf").write_bytes(pdf(pdf_page()))
    save_scan(tmp_path / "c.tif", [photo(200, 150)] * 2)
    command = [python, "-S", site / "bin" / "roiserve-client", "detect", "--json"]
    command += ["a.png", "b.pdf", "c.tif", "--crops=crops", "--coco-dataset=labels.json"]
    printed = subprocess.check_output(
        [*command, "--draw=out", f"--server={server.address}"],
        cwd=tmp_path,
        env={"PYTHONPATH": site},
    )
    expected = client.detect(tmp_path / "a.png").detections
    assert [one["label"] for one in json.loads(printed)[0]["detections"]] == [
        d.label for d in expected
    ]
    assert (tmp_path / "out" / "a.png").exists()
    assert [entry.get("page") for entry in json.loads(printed)] == [None, 1, 1, 2]
    job = [*command[:3], "batch", "a.png", "b.pdf", "c.tif", f"--server={server.address}"]
    subprocess.run([*job, "--out=rows"], cwd=tmp_path, env={"PYTHONPATH": site}, check=True)
    assert [row["page"] for row in read_rows(tmp_path / "rows")] == [None, 1, 1, 2]
    subprocess.run([python, "-S", "-c", IMPORT_ALL], env={"PYTHONPATH": site}, check=True)
