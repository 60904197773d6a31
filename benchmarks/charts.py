"""Draws the chart in docs/benchmarks.md from its measured figures: python -m benchmarks.charts"""

from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

_IMAGES = Path(__file__).parents[1] / "docs/images"
# The background is clear, so each colour has to show on both white and black.
_INK, _BAR = "#747d88", "#3987e5"
_WIDTH, _TOP, _ROW = 860, 60, 26
_BARS_LEFT, _BARS_WIDTH = 385, 300


class Speedup(NamedTuple):
    """Our throughput over a rival's in the median, lowest and highest rounds, and both times."""

    rival: str
    model: str
    median: float
    lowest: float
    highest: float
    rival_seconds: float
    our_seconds: float


# From `benchmarks.frameworks` on Zen 3, with a photo of 768 by 576 pixels.
FRAMEWORKS = (
    Speedup("Detectron2", "RetinaNet", 3.23, 2.88, 4.72, 5.27, 1.58),
    Speedup("Detectron2", "DC5", 2.15, 1.87, 2.50, 7.36, 3.43),
    Speedup("Detectron2", "C4", 1.84, 1.68, 2.03, 13.29, 7.13),
    Speedup("MMDetection", "Seesaw, 1,203 classes and masks", 5.16, 4.27, 5.52, 14.79, 2.93),
    Speedup("MMDetection", "Cascade, deformable convolution", 4.17, 4.15, 4.19, 7.99, 1.91),
    Speedup("MMDetection", "Modulated deformable convolution", 3.72, 3.65, 3.73, 5.79, 1.55),
    Speedup("MMDetection", "Swin-T, with masks", 2.75, 2.55, 3.45, 6.39, 2.33),
    Speedup("MMDetection", "ConvNeXt-T, with masks", 2.69, 2.58, 2.70, 5.33, 1.97),
    Speedup("MMDetection", "Sigmoid scores, 80 classes", 2.36, 2.21, 2.99, 4.10, 1.74),
    Speedup("MMDetection", "Mask Scoring", 2.32, 2.31, 2.41, 5.31, 2.29),
    Speedup("MMDetection", "Soft-NMS", 2.31, 2.08, 2.36, 4.21, 1.82),
    Speedup("MMDetection", "PAFPN", 2.25, 2.25, 2.41, 3.44, 1.52),
)


def _text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    style = f'text-anchor="{anchor}" font-weight="{weight}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def bar_chart(title: str, rows: Sequence[Speedup]) -> Iterator[str]:
    """The lines of an SVG, with a bar for each row and a dashed line at the rival's speed."""
    scale = _BARS_WIDTH / max(row.highest for row in rows)
    bottom, parity = _TOP + _ROW * len(rows), _BARS_LEFT + scale
    size = f'width="{_WIDTH}" height="{bottom + 24}" viewBox="0 0 {_WIDTH} {bottom + 24}"'
    font = f'font-family="sans-serif" font-size="14" fill="{_INK}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    yield _text(0, 18, title, weight="bold")
    yield _text(_BARS_LEFT, _TOP - 10, "Median round, with the lowest and highest")
    yield _text(_WIDTH - 60, _TOP - 10, "Its seconds", "end")
    yield _text(_WIDTH - 4, _TOP - 10, "Ours", "end")
    for index, row in enumerate(rows):
        middle = _TOP + _ROW * index + _ROW // 2
        baseline = middle + 5
        low, high = (_BARS_LEFT + scale * ratio for ratio in (row.lowest, row.highest))
        if index == 0 or row.rival != rows[index - 1].rival:
            yield _text(0, baseline, row.rival, weight="bold")
        yield _text(_BARS_LEFT - 10, baseline, row.model, "end")
        bar = f"M{_BARS_LEFT} {middle - 9}h{scale * row.median:.1f}v18H{_BARS_LEFT}z"
        whisker = f"M{low:.1f} {middle - 4}v8m0-4H{high:.1f}m0-4v8"
        yield f'<path d="{bar}" fill="{_BAR}" opacity=".45"/>'
        yield f'<path d="{whisker}" fill="none" stroke="{_INK}" stroke-width="1.5"/>'
        yield _text(high + 6, baseline, f"{row.median:.2f}x", weight="bold")
        yield _text(_WIDTH - 60, baseline, f"{row.rival_seconds:.2f}", "end")
        yield _text(_WIDTH - 4, baseline, f"{row.our_seconds:.2f}", "end")
    yield f'<path d="M{parity:.1f} {_TOP}V{bottom}" stroke="{_INK}" stroke-dasharray="3"/>'
    yield _text(parity, bottom + 16, "1x", "middle")
    yield "</svg>"


if __name__ == "__main__":
    lines = bar_chart("roiserve's throughput over that of the model's own framework", FRAMEWORKS)
    (_IMAGES / "frameworks.svg").write_text("\n".join(lines) + "\n")
