"""A run's folders, and its file of results. Every step appends to that, a line at a time."""

import json
import os
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build" / "gpu-check"
MODELS = WORK / "models"
IMAGES = MODELS / "photos"
DEVICE = os.environ.get("DEVICE") or "cuda"
IS_REHEARSAL = DEVICE == "cpu"
IS_OVER_MOCK = DEVICE == "mock"
PASSED, FAILED, TIMED_OUT, NOT_RUN = "passed", "failed", "timed out", "not run"


def out_folder() -> Path:
    return Path(os.environ.get("OUT") or WORK / "out").absolute()


def record(table: str, **fields: object) -> None:
    """Adds a row to a table at once, so that it outlives a step that is cut off."""
    row = {name: _round(value) for name, value in fields.items()}
    with (out_folder() / "results.jsonl").open("a") as file:
        file.write(json.dumps({"table": table, **row}) + "\n")


def read_tables() -> dict[str, list[dict[str, Any]]]:
    tables: dict[str, list[dict[str, Any]]] = {}
    for line in (out_folder() / "results.jsonl").read_text().splitlines():
        row = json.loads(line)
        tables.setdefault(row.pop("table"), []).append(row)
    return tables


def _round(value: object) -> object:
    return float(f"{value:.4g}") if isinstance(value, float) else value
