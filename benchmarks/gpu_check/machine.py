"""The versions, and the two floors under every timing: a large copy and an empty launch."""

import os
import platform

import torch

from benchmarks.gpu_check.results import DEVICE, record
from benchmarks.timing import copy_bandwidth, describe_machine, median_milliseconds

_LAUNCHES = 1000


def main() -> None:
    device = torch.device(DEVICE)
    scalar = torch.zeros(1, device=device)
    (launches,) = median_milliseconds(
        [lambda: [scalar.zero_() for _ in range(_LAUNCHES)]], device, 5
    )
    record(
        "Machine",
        hardware=describe_machine(device),
        cores=len(os.sched_getaffinity(0)),
        python=platform.python_version(),
        cuda=torch.version.cuda,
        cudnn=torch.backends.cudnn.version(),
        copy_gb_per_second=copy_bandwidth(device) / 1e6,
        launch_microseconds=1000 * launches / _LAUNCHES,
    )


if __name__ == "__main__":
    main()
