"""`roiserve batch` on one machine: its inputs, its rows, and resuming."""

import errno
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import av
import duckdb
import pandas as pd
import pytest
from botocore.exceptions import ParamValidationError

from roiserve_client import Error
from roiserve_client.cli.batch import formats, object_stores, report, rows, worker
from roiserve_common.proto import messages
from testing.batch_jobs import (
    INK_BATCH,
    batch_ink,
    boxes_in,
    ink_with,
    read_rows,
    write_sheets,
)
from testing.environment import ROOT
from testing.pdfs import detect_ink, ink_model, pdf, pdf_page, save_scan, sheet
from testing.server_process import PATIENCE, wait_until

either_format = pytest.mark.parametrize("format", ["jsonl", "parquet"])


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_clip(path, frames):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 10, width=120, height=80, pix_fmt="bgr0")
        for x in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_image(sheet((x, 0, x + 5, 5)))))
        container.mux(stream.encode())


@pytest.fixture
def mixed(tmp_path):
    """An image, a bad one, a PDF, a scan and a clip."""
    write_sheets(folder := tmp_path / "in", 1)
    (folder / "bad.pdf").write_bytes(b"%PDF-1.4 and no more")
    (folder / "report.pdf").write_bytes(pdf(pdf_page(), pdf_page("")))
    save_scan(folder / "scan.tif", [sheet((1, 2, 3, 4)), sheet(), sheet((5, 6, 7, 8))])
    write_clip(tmp_path / "clip.mkv", 12)
    return folder, tmp_path / "clip.mkv"


@either_format
def test_a_row_is_an_entry_of_detect(mixed, format, capsys, monkeypatch):
    monkeypatch.setattr(rows, "_MAX_BYTES_IN_MEMORY", 1000)  # as for a long clip
    monkeypatch.setattr(formats, "_BATCH_BYTES", 1000)
    monkeypatch.setattr(formats, "_BATCHES_PER_ROW_GROUP", 2)
    assert detect_ink(*mixed, "--json") == 1
    entries = json.loads(capsys.readouterr().out)
    assert batch_ink(*mixed, "--out=out", "--format", format) == 1
    found = read_rows("out")
    assert len(found) == 1 + 1 + 2 + 3 + 12
    for row, entry in zip(found, sorted(entries, key=lambda entry: entry["file"]), strict=True):
        assert row == {name: entry.get(name) for name in row} | {"model_version": ""}
        assert entry.keys() <= set(rows.COLUMNS)
    summary = capsys.readouterr().err
    assert f"error: {mixed[0]}/bad.pdf: the PDF is damaged" in summary
    assert "Wrote the rows of 5 files to out" in summary
    assert "Files that failed: 1" in summary


def test_a_map_is_read_in_windows(tmp_path, capsys):
    sheet((100, 40, 400, 60), size=(600, 300)).save(scene := tmp_path / "scene.jp2")
    detect_ink(scene, "--tile=256", "--json")
    (entry,), calls = json.loads(capsys.readouterr().out), []
    assert batch_ink(scene, "--tile=256", "--out=out", load=ink_with(calls.append)) == 0
    assert [row["detections"] for row in read_rows("out")] == [entry["detections"]]
    assert entry["detections"][0]["box"] == [100, 40, 400, 60]
    assert len(calls) > 2


def test_a_store_that_is_away_is_waited_for(monkeypatch, caplog):
    faults = [ConnectionResetError("gone")] * 2

    def get_file(url, path):
        if faults:
            raise faults.pop()
        sheet((1, 2, 3, 4)).save(path)

    monkeypatch.setattr(object_stores, "_store", lambda _: SimpleNamespace(get_file=get_file))
    monkeypatch.setattr(object_stores, "_PAUSE_SECONDS", 0)
    Path("list.txt").write_text("s3://bucket/a.png")
    assert batch_ink("list.txt", "--out=out") == 0
    assert boxes_in("out") == {"s3://bucket/a.png": [1, 2, 3, 4]}
    assert caplog.text.count("waiting, since we cannot reach s3://bucket/a.png: gone") == 1


def test_a_name_that_no_bucket_can_have_is_not_waited_for(monkeypatch):
    def info(_):
        raise ParamValidationError(report="Invalid bucket name")

    monkeypatch.setattr(object_stores, "_store", lambda _: SimpleNamespace(info=info))
    monkeypatch.setattr(object_stores, "_PATIENCE_SECONDS", 0)
    with pytest.raises(OSError, match="Invalid bucket name"):
        batch_ink("s3://my bucket/in", "--out=out")


@either_format
def test_duckdb_and_pandas_read_the_folder(mixed, format):
    batch_ink(mixed[0] / "0000.png", "--out=out", "--format", format)  # a part with no pages
    batch_ink(*mixed, "--out=out", "--format", format)
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    counts = "count(*), count(DISTINCT file), count(error), max(page), sum(len(detections))"
    assert database.sql(f"SELECT {counts} FROM 'out/*.{format}'").fetchall() == [(19, 5, 1, 3, 16)]
    query = f"SELECT detections[1].box FROM 'out/*.{format}' WHERE page = 3"
    assert database.sql(query).fetchall() == [([5, 6, 7, 8],)]
    if format == "parquet":
        table = pd.read_parquet("out")
    else:
        table = pd.concat(pd.read_json(part, lines=True) for part in Path("out").glob("*.jsonl"))
    assert (len(table), table["file"].nunique(), table["error"].count()) == (19, 5, 1)


@either_format
def test_a_later_run_does_only_the_new_files_by_whatever_path(tmp_path, format, capsys):
    boxes, calls = write_sheets(tmp_path / "in", 5), []
    assert batch_ink("in", "--out=in/out", "--format", format) == 0
    boxes |= write_sheets(tmp_path / "in/more", 3, first=5)
    Path("link").symlink_to("in")
    again = "link/", tmp_path / "in", "./in/more/../0001.png", "--out=in/out", "--format", format
    assert batch_ink(*again, load=ink_with(calls.append)) == 0
    assert (boxes_in("in/out"), len(calls)) == (boxes, 3)
    assert "Files that were done before: 5" in capsys.readouterr().err


@either_format
def test_awkward_names_each_keep_one_row(tmp_path, format):
    names = [b"two\nlines", b'"quoted" \\', b"caf\xc3\xa9", b"cafe\xcc\x81", b"caf\xe9", b"caf%E9"]
    names += [b"caf\\xe9", b"[*]?", b" space ", "\u2028\U0001f600".encode()]
    Path("in").mkdir()
    for name in names:
        sheet().save(os.fsdecode(b"in/" + name + b".png"))
    Path(os.fsdecode(b"in/bad\xff.pdf")).write_bytes(b"%PDF-")
    Path("list.txt").write_bytes(b"".join(b"in/" + name + b".png\0" for name in names))
    statuses = [batch_ink(one, "--out=out", "--format", format) for one in ("in", "in", "list.txt")]
    assert statuses == [1, 0, 0]
    files = [file for (file,) in duckdb.sql(f"SELECT file FROM 'out/*.{format}'").fetchall()]
    assert len(files) == len(set(files)) == len(names) + 1
    assert {f"file://{tmp_path}/in/caf%E9.png", f"{tmp_path}/in/two\nlines.png"} < set(files)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_list_may_come_from_windows_and_name_what_is_no_image(tmp_path, encoding):
    boxes = write_sheets(tmp_path / "in", 2)
    os.mkfifo("pipe.png")
    lines = ["in/0000.png", "", "gone.png", "pipe.png", "in/0000.png", f"{tmp_path}/in/0001.png"]
    Path("list.txt").write_text("\ufeff" + "\r\n".join(lines), encoding)
    assert batch_ink("list.txt", "--out=out") == 1
    assert boxes.items() < boxes_in("out").items()
    errors = {Path(row["file"]).name: row["error"] for row in read_rows("out") if row["error"]}
    assert errors == {"gone.png": "it does not exist", "pipe.png": "it is not a regular file"}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_a_wide_list_is_not_read_as_a_file_for_each_letter(encoding, caplog):
    Path("list.txt").write_text("a.png\nb.png\n", encoding)
    assert batch_ink("list.txt", "--out=out") == 1
    assert "save it as UTF-8" in caplog.text
    assert not read_rows("out")


def test_a_pipe_is_a_list(tmp_path):
    boxes = write_sheets(tmp_path / "in", 2)
    with subprocess.Popen(["find", "in", "-type", "f"], stdout=subprocess.PIPE) as find:
        assert batch_ink(f"/dev/fd/{find.stdout.fileno()}", "--out=out") == 0
    assert boxes_in("out") == boxes


def test_an_empty_folder_or_a_bad_line_does_not_hold_up_the_rest(tmp_path, caplog, capsys):
    boxes = write_sheets(tmp_path / "in", 2) | write_sheets(tmp_path / "more", 1)
    Path("empty").mkdir()
    Path("list.txt").write_text("https://me:secret@localhost/a.png\nmore/0000.png")
    assert batch_ink("empty", "list.txt", "in", "--out=out") == 1
    assert boxes_in("out") == boxes
    assert "empty holds no images" in caplog.text
    assert "https://***@localhost/a.png is in no object store" in caplog.text
    assert "Inputs that could not be listed: 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in", "--out=out", "--min-score=0.7"], "min_score is {.*0.7} and {}"),
        (["in", "--out=out", "--format=parquet"], 'format is "parquet" and "jsonl"'),
        (["in", "--out=out", "--tile=256"], "tile is 256 and null"),
        (["in", "--out=in"], "holds 0000.png, and no job"),
        (["in", "--out=in/0000.png"], "is a file"),
        (["in", "typo", "--out=new"], "typo does not exist"),
        (["https://me:secret@localhost/a.png", "--out=new"], r"\*\*\*@localhost/a.png is in no"),
        (["s3://me:sec/ret@bucket/in", "--out=new"], r"^s3://\*\*\*@bucket/in has a key"),
        (["in", "--out=s3://me:secret@bucket"], r"^s3://\*\*\*@bucket has a key"),
        (["in", "--out=new", "--cluster=local"], "ray start"),
    ],
)
def test_refusals_name_their_cause_and_write_nothing(tmp_path, arguments, message):
    boxes = write_sheets(tmp_path / "in", 1)
    batch_ink("in", "--out=out")
    write_sheets(tmp_path / "in", 1, first=1)
    with pytest.raises(Error, match=message):
        batch_ink(*arguments)
    assert boxes_in("out") == boxes
    assert not list(Path().glob("new/*"))


@either_format
def test_a_damaged_part_is_named_and_a_deleted_one_is_done_again(tmp_path, format):
    boxes = write_sheets(tmp_path / "in", 4)
    batch_ink("in", "--out=out", "--format", format)
    part = Path(f"out/part-00000000.{format}")
    part.write_bytes(part.read_bytes()[:-3])
    with pytest.raises(Error, match=f"{part.name} in out is damaged. Delete it"):
        batch_ink("in", "--out=out", "--format", format)
    part.unlink()
    assert batch_ink("in", "--out=out", "--format", format) == 0
    assert boxes_in("out") == boxes


@pytest.mark.parametrize("fault", [errno.EIO, errno.EACCES, errno.ENOENT])
def test_a_fault_of_the_machine_leaves_a_file_for_the_next_run(mixed, fault, monkeypatch, capsys):
    def fail(_):
        raise OSError(fault, os.strerror(fault))

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pypdfium2", None)
        patch.setattr(Path, "read_bytes", fail)
        assert batch_ink(mixed[0], "--out=out") == 1
    assert {Path(row["file"]).name for row in read_rows("out")} == {"scan.tif"}
    assert "report.pdf is left for the next run: a PDF needs the extra" in capsys.readouterr().err
    batch_ink(mixed[0], "--out=out")
    assert [bool(row["error"]) for row in read_rows("out")] == [False, True, *[False] * 5]


@pytest.mark.parametrize("mount_point", ["in", "."])
def test_listed_files_on_an_unmounted_disk_are_left_for_the_next_run(tmp_path, mount_point):
    boxes = write_sheets(tmp_path / "in", 3)
    Path("list.txt").write_text("\n".join(boxes))
    Path("in").rename("away")
    Path(mount_point).mkdir(exist_ok=True)
    assert batch_ink("list.txt", "--out=out") == 1
    Path("away").rename("in")
    assert batch_ink("list.txt", "--out=out") == 0
    assert boxes_in("out") == boxes


def test_the_files_of_a_disk_that_goes_away_are_left_for_the_next_run(tmp_path, monkeypatch):
    boxes, process = write_sheets(tmp_path / "in", 3), worker.Worker.process

    def unmount_first(*arguments):
        with suppress(FileNotFoundError):
            Path("in").rename("away")
        return process(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(worker.Worker, "process", unmount_first)
        assert batch_ink("in", "--out=out") == 1
    Path("away").rename("in")
    assert batch_ink("in", "--out=out") == 0
    assert boxes_in("out") == boxes


def test_a_file_that_only_its_worker_cannot_see_gets_no_row(tmp_path, monkeypatch, capsys):
    Path("list.txt").write_text("\n".join(write_sheets(tmp_path / "in", 2)))
    monkeypatch.setattr(worker, "path_of", lambda _: tmp_path / "not mounted on this node")
    assert batch_ink("list.txt", "--out=out") == 1
    assert not read_rows("out")
    assert "Files that are left for the next run: 2" in capsys.readouterr().err


def test_a_broken_link_gets_a_row(tmp_path):
    boxes = write_sheets(tmp_path / "in", 2)
    for name, target in {"gone": "nowhere", "loop": "loop.png", "long": "x" * 300}.items():
        (link := tmp_path / f"in/{name}.png").symlink_to(target)
        boxes[str(link)] = None
    assert batch_ink("in", "--out=out") == 1
    assert boxes_in("out") == boxes


def test_a_clip_that_is_cut_short_gets_a_row(tmp_path):
    write_clip(whole := tmp_path / "whole.mkv", 1)
    (cut := tmp_path / "cut.webm").write_bytes(whole.read_bytes()[:100])
    assert batch_ink(cut, "--out=out") == 1
    assert [row["code"] for row in read_rows("out")] == ["INVALID_ARGUMENT"]


@pytest.mark.parametrize("name", ["huge.png", "huge.dat"])
def test_a_huge_file_gets_its_row_without_being_read(name, tmp_path, monkeypatch):
    sheet().save(name, "PNG")
    os.truncate(name, 1 << 30)
    monkeypatch.setattr(Path, "read_bytes", lambda _: pytest.fail("it was read"))
    assert batch_ink(name, "--out=out") == 1
    monkeypatch.undo()
    assert [row["code"] for row in read_rows(tmp_path / "out")] == ["RESOURCE_EXHAUSTED"]


def test_a_failed_device_stops_the_job_and_fails_no_file(tmp_path):
    write_sheets(tmp_path / "in", 3)
    broken = messages.DetectResult(error={"code": 13, "message": "it broke"})
    with pytest.raises(Error, match=r"fails even on a blank image: it broke.* at /.*\.png"):
        batch_ink("in", "--out=out", load=ink_with(lambda _: broken))
    assert not read_rows("out")


def test_a_refusal_by_another_version_of_the_model_fails_no_file(tmp_path):
    write_sheets(tmp_path / "in", 3)
    Path("list.txt").write_text("gone.png\nin/0000.png\nin/0001.png\nin/0002.png")
    calls, models = [], ink_model()._backend.list_models()

    def replace_the_model(request):
        calls.append(request)
        if len(calls) > 2:  # after the check of the options, and one image
            models.models[0].version = "new"
            return messages.DetectResult(error={"code": 3, "message": "no such label"})
        return None

    client = ink_with(replace_the_model)("ink")
    client._backend.list_models = lambda: models
    with pytest.raises(Error, match="a server has version new"):
        batch_ink("list.txt", "--out=out", "--concurrency=1", load=lambda _: client)
    assert [row["error"] for row in read_rows("out")] == ["it does not exist", None]


def test_it_shows_its_rate_and_the_time_left(tmp_path, monkeypatch, capsys):
    write_sheets(tmp_path / "in", 3)
    monkeypatch.setattr(report, "_SECONDS_IN_A_LOG", 1e-9)
    batch_ink("in", "--out=out")
    progress, summary = capsys.readouterr().err.splitlines()[-2:]
    assert progress.startswith("3 of 3 files, ")
    assert progress.endswith(" a second, 0:00:00 left")
    assert summary.startswith("Wrote the rows of 3 files to out in ")


def test_work_starts_while_the_list_is_still_coming(tmp_path):
    first, second = boxes = write_sheets(tmp_path / "in", 2)
    command = [*INK_BATCH, "-", f"--out={tmp_path}/out"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, text=True) as job:
        print(first, file=job.stdin, flush=True)
        wait_until(lambda: read_rows("out"))
        job.communicate(second, PATIENCE)
    assert (job.returncode, boxes_in("out")) == (0, boxes)


@pytest.mark.slow
def test_killed_and_overlapping_runs_give_the_rows_of_an_unbroken_one(mixed, tmp_path):
    write_sheets(mixed[0], 200)
    batch_ink(*mixed, "--out=unbroken")
    command = [*INK_BATCH, *mixed[::-1], f"--out={tmp_path}/out", "--concurrency=1"]
    # The clip comes first, so the first kill falls among its frames.
    for stop, call in (signal.SIGKILL, 6), (signal.SIGKILL, 40), (signal.SIGINT, 40):
        variables = {"HANG": tmp_path / f"hung-{stop}-{call}", "HANG_AT": str(call)}
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables) as job:
            wait_until(variables["HANG"].exists)
            job.send_signal(stop)
            if stop == signal.SIGINT:
                assert job.wait(PATIENCE) == 130
        assert (call == 6) == (not read_rows("out"))
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(subprocess.Popen(command, cwd=ROOT))
    assert read_rows("out") == read_rows("unbroken")
