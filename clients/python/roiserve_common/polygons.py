"""Traces a mask's outlines along the edges of its pixels, from its run lengths alone.

The runs are cut into rectangles, and those that share a side are grouped into parts. The tops and
bottoms of a part's rectangles are the level edges of its outlines, and sorting their ends gives the
upright edges between them. No step visits a pixel.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Point = tuple[int, int]
Ring = list[Point]
Polygon = list[Ring]


class _Rectangle(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


class _Edge(NamedTuple):
    """A level edge. It runs to the right along a top, and to the left along a bottom."""

    start: Point
    end: Point


def trace_polygons(runs: Iterable[int], height: int) -> list[Polygon]:
    """The polygons of runs of background and of object in turn, column by column."""
    rectangles = [rectangle for span in _spans(runs) for rectangle in _rectangles(*span, height)]
    return [_rings(_level_edges(part)) for part in _connected_parts(rectangles)]


def _spans(runs: Iterable[int]) -> list[tuple[int, int]]:
    """Where each stretch of object starts and ends. An empty run of background splits none."""
    spans: list[tuple[int, int]] = []
    end = 0
    for index, length in enumerate(runs):
        start, end = end, end + length
        if index % 2 and length:
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            spans.append((start, end))
    return spans


def _rectangles(start: int, end: int, height: int) -> Iterator[_Rectangle]:
    """A span as up to three rectangles: a column's foot, whole columns, and a column's head."""
    (left, top), (right, bottom) = divmod(start, height), divmod(end, height)
    if top and left < right:
        yield _Rectangle(left, top, left + 1, height)
        left, top = left + 1, 0
    if left < right:
        yield _Rectangle(left, 0, right, height)
    if top < bottom:
        yield _Rectangle(right, top, right + 1, bottom)


def _connected_parts(rectangles: list[_Rectangle]) -> Iterable[list[_Rectangle]]:
    """Groups rectangles that share a side, by union-find. They come and stay in column order."""
    parents = list(range(len(rectangles)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first = 0  # those before it end too far left, or too high, to touch any that is to come
    for index, (left, top, _, bottom) in enumerate(rectangles):
        while (rectangles[first].right, rectangles[first].bottom) <= (left, top):
            first += 1
        neighbour = first
        while (rectangles[neighbour].right, rectangles[neighbour].top) < (left, bottom):
            parents[root(index)] = root(neighbour)
            neighbour += 1

    parts = defaultdict(list)
    for index, rectangle in enumerate(rectangles):
        parts[root(index)].append(rectangle)
    return parts.values()


def _level_edges(part: list[_Rectangle]) -> list[_Edge]:
    """A part's tops and then its bottoms, each joined to those that continue it."""
    tops: dict[Point, Point] = {}  # from an edge's right end to its left
    bottoms: dict[Point, Point] = {}
    for left, top, right, bottom in part:
        tops[right, top] = tops.pop((left, top), (left, top))
        bottoms[right, bottom] = bottoms.pop((left, bottom), (left, bottom))
    return [
        *(_Edge(left, right) for right, left in tops.items()),
        *(_Edge(right, left) for right, left in bottoms.items()),
    ]


def _rings(edges: list[_Edge]) -> Polygon:
    """Links one part's level edges into rings. The first has its leftmost corner, so it is outer.

    An upright edge joins one level edge's end to another's start, and no two overlap. So, in the
    order of x and then y, the nth end leads to the nth start. Two tie where the part touches itself
    at a corner. The top stays first there, which keeps each ring from touching itself.
    """
    by_start = sorted(edges, key=lambda edge: edge.start)
    by_end = sorted(edges, key=lambda edge: edge.end)
    successors = dict(zip(by_end, by_start))
    rings = []
    for first in by_start:
        ring: Ring = []
        edge = first
        while edge in successors:
            ring += edge
            edge = successors.pop(edge)
        if ring:
            rings.append(ring)
    return rings
