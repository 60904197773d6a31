"""`roiserve batch` with SeaweedFS as its S3 server, and on a Ray cluster of two nodes."""

import os
import re
import subprocess
from contextlib import ExitStack

import pandas as pd
import pytest

from roiserve import load
from roiserve_client.cli.batch.cluster import Pool, plan_pool
from testing.batch_jobs import INK_BATCH, batch_ink, boxes_in, read_rows, write_sheets
from testing.environment import ROOT
from testing.loopback import RAY_ADDRESS, kill_group, loopback_only
from testing.pdfs import pdf, pdf_page, sheet
from testing.seeded import photo
from testing.server_process import PATIENCE, ROISERVE, find_program, wait_until

NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}
UPLOAD = """
import pathlib, s3fs, sys
store = s3fs.S3FileSystem()
store.makedirs("bucket", exist_ok=True)
for file in pathlib.Path(sys.argv[1]).rglob("*.???"):
    store.pipe_file(f"bucket/{sys.argv[2]}/{file.relative_to(sys.argv[1])}", file.read_bytes())
"""
DOWNLOAD = "import s3fs, sys; s3fs.S3FileSystem().get(*sys.argv[1:], recursive=True)"


@pytest.fixture(scope="module")
def inside():
    """A namespace with an S3 server in it."""
    with ExitStack() as stack:
        try:
            namespace = stack.enter_context(loopback_only())
        except (PermissionError, FileNotFoundError) as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
        namespace.start_s3(find_program("weed"))
        yield namespace


@pytest.fixture(scope="module")
def head(inside, hub_cache, tmp_path_factory):
    """The cluster's first node. Its ink model waits for the file `hung` in this folder."""
    folder = tmp_path_factory.mktemp("signs")
    inside.variables |= {"HF_HUB_CACHE": str(hub_cache), "HF_HUB_OFFLINE": "1"}
    inside.start_ray_node(is_head=True, WAIT=str(folder / "hung"), LOADS=str(folder / "loads"))
    return folder


def rows_at(inside, url, folder, prefix):
    """With the names that they would have on the disk."""
    inside.python(DOWNLOAD, url, folder / "copy", env=NO_METADATA)
    rows = read_rows(folder / "copy")
    return [row | {"file": row["file"].replace(prefix, str(folder / "in"))} for row in rows]


@pytest.mark.slow
def test_killed_and_overlapping_runs_in_s3(inside, tmp_path):
    write_sheets(photos := tmp_path / "in", 40)
    write_sheets(photos / ".hidden", 1)
    (photos / "report.pdf").write_bytes(pdf(pdf_page(), pdf_page()))
    (photos / "bad.pdf").write_bytes(b"%PDF-")
    for name in "a [1]*?.png", "100% café+#.png":
        sheet((1, 2, 3, 4)).save(photos / name)
    inside.python(UPLOAD, photos, "photos", env=NO_METADATA)
    batch_ink(photos, "--out", tmp_path / "unbroken")

    command = [*INK_BATCH, "s3://bucket/photos", "--out=s3://bucket/out", "--format=parquet"]
    killed = inside.start(*command, env={"HANG": str(tmp_path / "hung"), "HANG_AT": "10"})
    wait_until((tmp_path / "hung").exists)
    kill_group(killed)
    # Both have read the folder before either may write.
    variables = {"WAIT": str(tmp_path / "go"), "LOADS": str(loads := tmp_path / "loads")}
    rivals = [inside.start(*command, env=variables, stderr=subprocess.PIPE) for _ in range(2)]
    wait_until(lambda: loads.exists() and len(loads.read_text().split()) == 2)
    (tmp_path / "go").touch()
    for rival in rivals:
        printed = rival.communicate(timeout=PATIENCE)[1]
        assert "Wrote the rows" in printed
        assert "warning" not in printed
    found = rows_at(inside, "s3://bucket/out", tmp_path, "s3://bucket/photos")
    assert found == read_rows(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_long_listing_a_list_in_s3_and_no_keys(inside, tmp_path):
    boxes = write_sheets(tmp_path / "in", 5)
    (tmp_path / "in/list.txt").write_text("s3://bucket/few/0003.png\ns3://bucket/few/gone.png")
    inside.python(UPLOAD, tmp_path / "in", "few", env=NO_METADATA)
    in_pages = """
from roiserve_client.cli.batch import object_stores
object_stores._KEYS_PER_PAGE = 2
print(*object_stores.list_below("s3://bucket/few"))
"""
    assert inside.python(in_pages).split() == [*(f"000{n}.png" for n in range(5)), "list.txt"]
    command = [*INK_BATCH, "s3://bucket/few/list.txt", "--out", tmp_path / "out"]
    assert "gone.png: it does not exist" in inside.run(*command).stderr
    assert list(boxes_in(tmp_path / "out").values()) == [list(boxes.values())[3], None]
    refused = inside.run(*command, env={"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""})
    assert "AWS_EC2_METADATA_DISABLED=false to use this machine's role" in refused.stderr


@pytest.mark.slow
def test_a_job_outlives_a_node(inside, head, tmp_path):
    write_sheets(tmp_path / "in", 60)
    (tmp_path / "in/report.pdf").write_bytes(pdf(pdf_page(), pdf_page()))
    inside.python(UPLOAD, tmp_path / "in", "many", env=NO_METADATA)
    batch_ink(tmp_path / "in", "--out", tmp_path / "unbroken")
    doomed = inside.start_ray_node(
        is_head=False, HANG=str(head / "hung"), LOADS=str(head / "loads")
    )
    command = [*INK_BATCH, "s3://bucket/many", "--out=s3://bucket/ray", "--cluster", RAY_ADDRESS]
    job = inside.start(*command, stderr=subprocess.PIPE)
    wait_until(lambda: (head / "hung").exists() or job.poll() is not None)
    wait_until(lambda: len((head / "loads").read_text().split()) == 2)
    kill_group(doomed)
    printed = job.communicate(timeout=PATIENCE)[1]
    assert job.returncode == 0, printed
    assert "a worker was lost" in printed
    loads = (head / "loads").read_text().split()
    assert len(loads) == len(set(loads)) == 3  # the third took over the lost blocks
    found = rows_at(inside, "s3://bucket/ray", tmp_path, "s3://bucket/many")
    assert found == read_rows(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_real_model_by_the_command_and_by_the_manuals_recipe(
    inside, head, model_folder, seeded_hub, tmp_path
):
    (tmp_path / "photos").mkdir()
    (tmp_path / "my-model").symlink_to(model_folder)
    for seed in range(3):
        photo(200, 150, seed).save(tmp_path / f"photos/{seed}.png")
    with load(tmp_path / "my-model", "cpu") as model:
        results = model.detect_folder(tmp_path / "photos").values()
    expected = [[found.label for found in result.detections] for result in results]
    assert all(expected)

    command = ["batch", "photos", "--out=out", "--local=my-model", "--cluster", RAY_ADDRESS]
    done = inside.run(*ROISERVE, *command, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = read_rows(tmp_path / "out")
    assert [[found["label"] for found in row["detections"]] for row in rows] == expected

    recipe = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/batch.md").read_text())[1]
    recipe = recipe.replace("num_gpus=1", "num_cpus=0").replace("size=4", "size=1")
    recipe = recipe.replace('"/shared/', f'"{tmp_path}/')
    inside.python(recipe, env={"RAY_ADDRESS": RAY_ADDRESS, "RAY_USAGE_STATS_ENABLED": "0"})
    table = pd.read_parquet(tmp_path / "labels").sort_values("path")
    assert list(map(list, table["labels"])) == expected


@pytest.mark.parametrize(
    ("nodes", "device", "pool"),
    [
        ([{"CPU": 4}, {"CPU": 32, "GPU": 4}, {"CPU": 12, "GPU": 2}], "auto", Pool(6, 6, 1)),
        ([{"CPU": 16, "GPU": 2}, {"CPU": 8}, {}], "cpu", Pool(3, 8, 0)),
        ([{}], "cuda", Pool(1, 1, 1)),
    ],
)
def test_each_gpu_gets_a_worker(nodes, device, pool):
    assert plan_pool(nodes, device) == pool
