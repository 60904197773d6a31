"""Latency against throughput: python -m benchmarks.compare.chart RESULTS.json CHART.svg

Run it with the Python of `make build/peers`.
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

pyplot.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
figure, axes = pyplot.subplots(figsize=(9, 4), layout="constrained")
for name, result in json.loads(Path(sys.argv[1]).read_text()).items():
    rates, medians, slowest = zip(*result["loads"], strict=True)
    ours = name.startswith("roiserve")
    (line,) = axes.plot(rates, medians, "o-" if ours else "s--", label=name, markersize=4)
    axes.fill_between(rates, medians, slowest, color=line.get_color(), alpha=0.12, linewidth=0)
axes.set(xlabel="Images a second, arriving at random", ylabel="Seconds: p50, shaded up to p99")
axes.set(title="Faster R-CNN R50-FPN on a CPU", xlim=(0, None), ylim=(0, None))
figure.legend(loc="outside right center", frameon=False, fontsize="small")
figure.savefig(sys.argv[2])
