"""`summary.md`: the results that fit on a screen or two. `results.jsonl` has them all."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from benchmarks.gpu_check.results import DEVICE, out_folder, read_tables

Row = dict[str, Any]
_ONE_WRITER = threading.Lock()
_TITLES = {
    "cpu": "# A rehearsal: nothing here ran on a GPU",
    "mock": "# Counts over a mock of CUDA: nothing here ran on a GPU, and no value was computed",
}


def write_summary() -> None:
    with _ONE_WRITER:
        tables = read_tables()
        if operators := tables.get("Operators"):
            tables["Operators"] = list(_by_variant(operators))
        if engines := tables.get("Engines"):
            tables["Engines"] = _by_plan(engines)
        title = _TITLES.get(DEVICE, "# The GPU check")
        sections = (f"## {name}\n\n{_markdown(rows)}" for name, rows in tables.items())
        (out_folder() / "summary.md").write_text("\n\n".join([title, *sections]) + "\n")


def _by_variant(rows: Sequence[Row]) -> Iterator[Row]:
    """Speeds over torchvision's, in the geometric mean. Above 1, ours is the faster."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["kernel"], row["direction"], row["precision"], row["variant"]].append(row)
    for (kernel, direction, precision, variant), cases in groups.items():
        worst = min(cases, key=lambda case: case["speed"])
        yield {
            "kernel": f"{kernel}, {direction}, {precision}",
            "variant": variant,
            "cases": len(cases),
            **{
                name: round(geometric_mean(case[name] for case in cases), 2)
                for name in ("speed", "device_speed", "host_speed")
            },
            "worst": f"{worst['speed']:.2f}: {worst['case']}",
        }


def _by_plan(rows: Sequence[Row]) -> list[Row]:
    plans: dict[tuple[str, str], Row] = {}
    for row in rows:
        model, plan = row["model"], row["plan"]
        times = plans.setdefault((model, plan), {"model": model, "plan": plan})
        times[f"ms for {row['batch']}"] = row["ms"]
    return list(plans.values())


def _markdown(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = ([str(row.get(name, "")).replace("|", "/") for name in columns] for row in rows)
    lines = [[name.replace("_", " ") for name in columns], ["---"] * len(columns), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
