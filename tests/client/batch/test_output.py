"""The protocol that writes parts, under every order of kills and rival runs that a seed gives."""

import os
import pickle
from contextlib import suppress
from pathlib import Path
from random import Random

import duckdb
import pandas as pd
import pytest

from roiserve_client import Box, Detection, Error, Result
from roiserve_client.cli.batch import parts
from roiserve_client.cli.batch.output import Output
from roiserve_client.cli.batch.rows import FileRows
from roiserve_client.cli.entries import Entry
from roiserve_common.errors import invalid
from testing.batch_jobs import read_rows

SETTINGS = {"model": None, "labels": None}
NOTHING = Result(1, 1, [], "model", 1)
A_CAT = Result(1, 1, [Detection("cat", 0.5, Box(0, 0, 1, 1))], "model", 1)


def document(number, version="1"):
    rows = FileRows(f"/{number:02}.pdf", version)
    outcomes = NOTHING, A_CAT, invalid("it is damaged")
    for page in 1, 2:
        rows.add(Entry(Path(rows.name), outcomes[number % 3], page))
    return rows


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(10))
def test_each_file_has_its_rows_once(tmp_path, seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(parts, "_SAMPLED_PARTS", seed)

    def start():
        output = Output(str(tmp_path), "jsonl", SETTINGS)
        create = output._folder.create

        def unreliable(name, write):
            fate = random.choice(["works"] * 4 + ["dies before", "dies after", "loses the reply"])
            if fate == "dies before":
                raise Killed
            is_new = create(name, write)
            if fate == "dies after":
                raise Killed
            return is_new and fate == "works"  # a store's client tries again, and finds it there

        output._folder.create = unreliable
        return output

    runs = [start() for _ in range(3)]
    while len(read_rows(tmp_path)) < 60:
        run = runs[place := random.randrange(3)]
        for number in random.sample(range(30), 3):
            run.add(document(number))
        try:
            run.close()
        except Killed:
            if random.random() < 0.5:  # it was Ctrl-C, after which the rows in hand are written
                with suppress(Killed):
                    run.close()
            runs[place] = start()
    expected = [(f"/{number:02}.pdf", page) for number in range(30) for page in (1, 2)]
    assert [(row["file"], row["page"]) for row in read_rows(tmp_path)] == expected


def test_duckdb_sees_the_columns_that_only_late_rows_fill(tmp_path):
    def run(*files):
        output = Output(str(tmp_path), "jsonl", SETTINGS)
        for rows in files:
            output.add(rows)
        output.close()

    for number in range(40):
        blank = FileRows(f"/{number}.png", "1")
        blank.add(Entry(Path(blank.name), NOTHING))
        run(blank)
    for number in range(0, 90, 3):
        run(*map(document, range(number, number + 3)))

    columns = "count(*), count(error), max(page), max(detections[1].label)"
    assert duckdb.sql(f"SELECT {columns} FROM '{tmp_path}/*.jsonl'").fetchall() == [
        (220, 60, 2, "cat")
    ]
    table = pd.concat(pd.read_json(part, lines=True) for part in tmp_path.glob("*.jsonl"))
    assert (len(table), table["error"].count()) == (220, 60)
    assert len(list(tmp_path.glob("part-0-*"))) == 3  # a page, a detection and an error


def test_duckdb_sees_the_error_that_ends_a_long_file(tmp_path):
    rows, output = FileRows("/long.tif", "1"), Output(str(tmp_path), "jsonl", SETTINGS)
    for page, outcome in enumerate([*[NOTHING] * 25_000, invalid("it is cut short")], 1):
        rows.add(Entry(Path(rows.name), outcome, page))
    output.add(pickle.loads(pickle.dumps(rows)))  # as from a cluster's worker
    output.close()
    query = f"SELECT count(*), max(error) FROM '{tmp_path}/*.jsonl'"
    assert duckdb.sql(query).fetchall() == [(25_001, "it is cut short")]


def test_of_two_runs_that_start_together_the_second_may_not_differ(tmp_path):
    first, second = (Output(str(tmp_path), "jsonl", SETTINGS) for _ in range(2))
    first.add(document(1, version="old"))
    second.add(document(2, version="new"))
    first.close()
    with pytest.raises(Error, match='model_version is "new" and "old"'):
        second.close()
    assert {row["model_version"] for row in read_rows(tmp_path)} == {"old"}


def test_a_disk_with_no_links_works_and_old_partial_files_go(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    for name in "old", "recent":
        (tmp_path / f".part.{name}.partial").touch()
    os.utime(tmp_path / ".part.old.partial", (0, 0))
    for output in [Output(str(tmp_path), "jsonl", SETTINGS) for _ in range(2)]:
        output.add(document(1))
        output.close()
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == [".part.recent.partial", "_roiserve", "part-00000000.jsonl"]


def test_a_store_that_would_replace_a_part_is_warned_of(tmp_path, caplog):
    output = Output(str(tmp_path), "jsonl", SETTINGS)
    create = output._folder.create
    output._folder.create = lambda *arguments: create(*arguments) or True
    output.add(document(1))
    output.close()
    assert "start only one run at a time" in caplog.text
