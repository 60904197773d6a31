"""python -m benchmarks.gpu_check [STEP...]

Results go to the folder $OUT. DEVICE=cpu rehearses the run without a GPU, and DEVICE=mock counts
what the engine asks of a mock one. This module and the driver use the standard library alone, since
the first step builds the rest.
"""

import argparse
import os
import sys
from dataclasses import replace

from benchmarks.gpu_check.driver import Driver, Step
from benchmarks.gpu_check.results import IS_OVER_MOCK, IS_REHEARSAL, MODELS, WORK, out_folder

_TOTAL_SECONDS = 590 if IS_REHEARSAL else 470
_REHEARSAL_SLOWDOWN = 3
_GPU_ONLY = "it needs a GPU" if IS_REHEARSAL else ""


def _module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.gpu_check.{name}", *arguments]


def _sanitizer(tool: str) -> Step:
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=roiserve"]
    command = ["compute-sanitizer", *options, *_module("gpu_tests", tool)]
    return Step(tool, command, 90, ["build"], unavailable=_GPU_ONLY)


def _counters() -> Step:
    first_launches = ["--kernel-name-base", "mangled", "--kernel-id", "::regex:.*roiserve.*:1"]
    options = ["--clock-control", "none", "--log-file", str(out_folder() / "ncu.txt")]
    command = ["ncu", *options, *first_launches, *_module("profiler", "--once")]
    return Step("counters", command, 45, ["models"], alone=True, unavailable=_GPU_ONLY)


# The limits add up to more than the whole, so the steps that matter most come first.
_STEPS_ON_A_GPU = [
    Step("machine", _module("machine"), 30),
    Step("build", _module("build"), 120),
    Step("models", [sys.executable, "-m", "testing.seeded", str(MODELS)], 45, ["build"]),
    Step("tests", _module("gpu_tests"), 90, ["build"]),
    *map(_sanitizer, ("memcheck", "racecheck", "synccheck")),
    Step("reload", _module("hot_reload"), 75, ["models"]),
    Step("operators", _module("operators"), 50, ["build"], alone=True),
    Step("torchvision", _module("baseline"), 30, ["models"], alone=True),
    Step("serving", _module("throughput"), 190, ["models"], alone=True),
    Step("profile", _module("profiler"), 30, ["models"], alone=True),
    Step("engines", _module("engines"), 70, ["models"], alone=True),
    _counters(),
]
_OVER_MOCK = [sys.executable, "-m", "testing.mock_cuda"]
_STEPS_OVER_MOCK = [Step("counts", [*_OVER_MOCK, *_module("counts")], _TOTAL_SECONDS)]
STEPS = _STEPS_OVER_MOCK if IS_OVER_MOCK else _STEPS_ON_A_GPU


def _select_steps(names: list[str]) -> list[Step]:
    """Every step stays in the list, so that the summary shows the others as not run."""
    selected = set(names or (step.name for step in STEPS))
    for step in reversed(STEPS):
        if step.name in selected:
            selected.update(step.needs)
    left_out = {"needs": (), "unavailable": "it was not asked for"}
    return [step if step.name in selected else replace(step, **left_out) for step in STEPS]  # type: ignore[arg-type]


def main() -> None:
    known = [step.name for step in STEPS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check")
    parser.add_argument("steps", nargs="*", help=f"Any of {', '.join(known)}. By default, all.")
    names = parser.parse_args().steps
    if unknown := sorted(set(names) - set(known)):
        parser.error(f"there is no step {unknown[0]}")
    steps = _select_steps(names)
    if IS_REHEARSAL:
        steps = [replace(step, seconds=_REHEARSAL_SLOWDOWN * step.seconds) for step in steps]
    os.environ.update(
        OUT=str(out_folder()),
        PYTHONPATH=str(WORK / "site"),
        PYTHONUNBUFFERED="1",
        HF_HUB_CACHE=str(MODELS / "hub"),
        XDG_CACHE_HOME=str(MODELS / "cache"),
    )
    nothing_failed = Driver(_TOTAL_SECONDS).run(steps)
    print(f"\n{(out_folder() / 'summary.md').read_text()}\nThe rest is in {out_folder()}.")
    sys.exit(not nothing_failed)


if __name__ == "__main__":
    main()
