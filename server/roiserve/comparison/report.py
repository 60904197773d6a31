"""A comparison in words, as JSON, and as images."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size

from roiserve.comparison.outcomes import MISMATCHES, MatchStatus
from roiserve.comparison.side_by_side import IGNORED, RIGHT, WRONG, SideBySide, save_ranked
from roiserve.comparison.summary import Comparison, ImageOutcomes, LargestDifferences
from roiserve.core.images import DecodeOptions
from roiserve_common.drawing import CaptionedBox
from roiserve_common.terminal import printable

_COLUMNS = (MatchStatus.MATCHED, *MISMATCHES, MatchStatus.NEAR_TIE)
_COLOURS = {MatchStatus.MATCHED: RIGHT} | dict.fromkeys(MISMATCHES, WRONG)
_MAX_CLASSES_TO_LIST, _MAX_IMAGES_TO_LIST = 30, 5


def report_json(comparison: Comparison) -> dict[str, Any]:
    def by_name(counts: Counter[MatchStatus]) -> dict[str, int]:
        return {status.value: counts[status] for status in MatchStatus}

    return {
        "agrees": comparison.agrees,
        "photos": comparison.images,
        **by_name(comparison.counts),
        "classes": {
            label: by_name(counts) for label, counts in sorted(comparison.by_class.items())
        },
        "largest_differences": asdict(comparison.largest),
        "worst_photos": [{"file": str(x.image), **by_name(x.counts)} for x in comparison.worst],
        "only_in_a": sorted(comparison.only_expected),
        "only_in_b": sorted(comparison.only_found),
        "unanswered": list(map(str, comparison.unanswered)),
    }


def report_lines(comparison: Comparison) -> Iterator[str]:
    if comparison.objects:
        yield from _table(comparison)
        yield ""
    if comparison.largest.score is not None:
        yield f"Largest differences: {_describe_largest(comparison.largest)}."
    if count := comparison.counts[MatchStatus.AT_THRESHOLD]:
        yield f"Not compared, since they are at the lowest score or the cap on boxes: {count:,}."
    for side, extras in (("A", comparison.only_expected), ("B", comparison.only_found)):
        if extras:
            yield f"Not compared, since only {side} has them: {' and '.join(sorted(extras))}."
    if comparison.has_too_many_ties:
        yield "There are too many near ties for rounding to explain, so they count as differences."
    if comparison.differences:
        yield "Worst photos:"
        for worst in comparison.worst[:_MAX_IMAGES_TO_LIST]:
            yield f"  {worst.image}: {_describe_counts(worst.counts)}"
    yield _conclusion(comparison)


def _table(comparison: Comparison) -> Iterator[str]:
    """A row for each class, those with the most differences first."""

    def unmatched(label: str) -> int:
        return sum(comparison.by_class[label][status] for status in _COLUMNS[1:])

    labels = sorted(comparison.by_class, key=lambda label: (-unmatched(label), label))
    shown, others = labels[:_MAX_CLASSES_TO_LIST], labels[_MAX_CLASSES_TO_LIST:]
    rows = [(printable(label), comparison.by_class[label]) for label in shown]
    if others:
        counts = sum((comparison.by_class[label] for label in others), Counter[MatchStatus]())
        rows.append((f"({len(others)} more)", counts))
    rows.append(("(all)", comparison.counts))
    width = max(cell_len(name) for name, _ in rows)
    yield "class".ljust(width) + "".join(f"{_in_words(status):>10}" for status in _COLUMNS)
    for name, counts in rows:
        yield set_cell_size(name, width) + "".join(f"{counts[status]:>10,}" for status in _COLUMNS)


def _describe_largest(largest: LargestDifferences) -> str:
    parts = [f"{largest.score:.2g} in a score", f"{largest.box_pixels:.3g} pixels in a box"]
    if largest.mask_iou is not None:
        parts.append(f"a mask IoU of {largest.mask_iou:.4f}")
    if largest.keypoint_pixels is not None:
        parts.append(f"{largest.keypoint_pixels:.3g} pixels in a keypoint")
    return ", ".join(parts)


def _describe_counts(counts: Counter[MatchStatus]) -> str:
    return ", ".join(
        f"{counts[status]:,} {_in_words(status)}" for status in _COLUMNS if counts[status]
    )


def _in_words(status: MatchStatus) -> str:
    return status.value.replace("_", " ")


def _conclusion(comparison: Comparison) -> str:
    images = "1 photo" if comparison.images == 1 else f"{comparison.images:,} photos"
    objects = f"{comparison.objects:,} objects in {images}"
    if missed := comparison.unanswered:
        return f"They differ: only one side has an answer for {len(missed):,}, such as {missed[0]}."
    if not comparison.objects:
        return f"Neither side found anything in {images}, which proves nothing."
    if comparison.has_lost_extras:
        return "They differ: B lacks outputs that A has. If that is meant, pass --boxes-only."
    if comparison.agrees:
        return f"They agree: {comparison.counts[MatchStatus.MATCHED]:,} match, of {objects}."
    return f"They differ: {comparison.differences:,} are not the same, of {objects}."


def draw_worst_images(comparison: Comparison, folder: Path, decode_options: DecodeOptions) -> None:
    """Draws the images that differ, with A on the left and B on the right."""
    save_ranked((_side_by_side(worst, decode_options) for worst in comparison.worst), folder)


def _side_by_side(worst: ImageOutcomes, decode_options: DecodeOptions) -> SideBySide:
    panels: list[list[CaptionedBox]] = [[], []]
    for status, expected, found, _ in worst.outcomes:
        for panel, det in zip(panels, (expected, found), strict=True):
            if det:
                caption = f"{det.label} {det.score:.3f}"
                panel.append(CaptionedBox(det.box, caption, _COLOURS.get(status, IGNORED)))
    titles = "A", f"B: {_describe_counts(worst.counts)}"
    return SideBySide(worst.image, dict(zip(titles, panels, strict=True)), decode_options)
