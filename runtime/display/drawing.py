"""Where the boxes and their edges go in the drawing. Rows follow the schedule, so time runs down the page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradfuse.runtime.display.boxes import Box, leaves, summarised
from gradfuse.runtime.display.sources import Sources
from gradfuse.runtime.display.text import shortened

MOST_BOXES = 4000  # past this, a box stands for a source line
_HEIGHT, _LETTER, _PADDING, _GAP, _ROW_GAP, _HEADING = 22, 6.7, 10, 14, 18, 26
_WIDEST_ROW, _MARGIN, _MOST_LETTERS = 760, 90, 28


@dataclass(eq=False)
class Shape:
    box: Box
    title: str
    detail: str
    width: int
    height: int
    children: list[Shape] = field(default_factory=list)
    x: int = 0
    y: int = 0
    keys: str = ""

    @property
    def centre(self) -> int:
        return self.x + self.width // 2


class Edge(NamedTuple):
    path: str
    ends: str  # the positions of its two shapes
    kind: str


class Drawing(NamedTuple):
    width: int
    height: int
    groups: list[Shape]
    shapes: list[Shape]
    edges: list[Edge]
    nodes: int  # that it stands for


def _shape(box: Box) -> Shape:
    title, detail = shortened(box.title, _MOST_LETTERS * (1 + bool(box.children))), shortened(box.detail, _MOST_LETTERS)
    width = int(_LETTER * len(f"{title} {detail}")) + 2 * _PADDING
    if not box.children:
        return Shape(box, title, detail, width, _HEIGHT)
    children, inner, height = _arranged(box.children)
    return Shape(box, title, detail, max(width, inner + 2 * _PADDING), height + _HEADING + _PADDING, children)


def _rows(shapes: list[Shape], feeders: dict[Shape, list[Shape]]) -> list[list[Shape]]:
    """A shape joins the last row unless it reads from it. An input waits, to go just above its first reader."""
    read = {source for sources in feeders.values() for source in sources}
    waiting = {shape for shape in read if not feeders[shape] and not shape.children}
    rows: list[list[Shape]] = [[]]

    def add(shape: Shape) -> None:
        full = sum(other.width + _GAP for other in rows[-1]) + shape.width > _WIDEST_ROW
        if rows[-1] and (full or not set(feeders[shape]).isdisjoint(rows[-1])):
            rows.append([])
        rows[-1].append(shape)

    for shape in [shape for shape in shapes if shape not in waiting]:
        for source in feeders[shape]:
            if source in waiting:
                waiting.remove(source)
                add(source)
        add(shape)
    return rows


def _arranged(boxes: Sequence[Box]) -> tuple[list[Shape], int, int]:
    """Shapes that are placed relative to their group, and the width and height that they take."""
    shapes = list(map(_shape, boxes))
    owner = {leaf: shape for shape in shapes for leaf in leaves([shape.box])}
    feeders = {}
    for shape in shapes:
        sources = (owner.get(source, shape) for leaf in leaves([shape.box]) for source in leaf.inputs)
        feeders[shape] = [source for source in dict.fromkeys(sources) if source is not shape]
    placed: dict[Shape, int] = {}
    y = 0
    for depth, row in enumerate(_rows(shapes, feeders)):
        wanted = {}
        for shape in row:  # under the nearest of what it reads, drawn a little to the middle
            above = [source for source in feeders[shape] if source in placed]
            nearest = max((placed[source] for source in above), default=0)
            centres = [source.centre for source in above if placed[source] == nearest]
            wanted[shape] = 0.8 * sum(centres) / len(centres) if centres else None
        edge = -_WIDEST_ROW
        for shape in sorted(row, key=lambda shape: (wanted[shape] is None, wanted[shape] or 0)):
            shape.x, shape.y = max(int(wanted[shape] or 0) - shape.width // 2, edge), y
            edge = shape.x + shape.width + _GAP
        pushed = [shape.centre - (wanted[shape] or 0) for shape in row]
        for shape in row:
            shape.x -= int(sum(pushed) / len(pushed))
        placed |= dict.fromkeys(row, depth)
        y += max((shape.height for shape in row), default=0) + _ROW_GAP
    left = min((shape.x for shape in shapes), default=0)
    for shape in shapes:
        shape.x -= left
    return list(placed), max((shape.x + shape.width for shape in shapes), default=0), y - _ROW_GAP


def _flattened(shapes: list[Shape], x: int, y: int) -> list[Shape]:
    found = []
    for shape in shapes:
        shape.x, shape.y = shape.x + x, shape.y + y
        found += [shape, *_flattened(shape.children, shape.x + _PADDING, shape.y + _HEADING)]
    return found


def _path(source: Shape, target: Shape, width: int) -> tuple[str, bool]:
    """An edge's curve, and whether it is long. Those swing out to the side, clear of the boxes between."""
    top, drop = source.y + source.height, target.y - source.y - source.height
    if 0 < drop <= 2 * (_HEIGHT + _ROW_GAP):
        middle = top + drop // 2
        return (
            f"M{source.centre} {top}C{source.centre} {middle} {target.centre} {middle} {target.centre} {target.y}",
            False,
        )
    right = source.centre + target.centre >= width
    (x0, y0), (x1, y1) = ((shape.x + shape.width * right, shape.y + _HEIGHT // 2) for shape in (source, target))
    reach = 30 + int(abs(drop) ** 0.5 * 5)
    side = min(max(x0, x1) + reach, width + _MARGIN // 2) if right else max(min(x0, x1) - reach, -_MARGIN // 2)
    return f"M{x0} {y0}C{side} {y0} {side} {y1} {x1} {y1}", True


def draw(boxes: Sequence[Box], sources: Sources) -> Drawing:
    count = sum(1 for _ in leaves(boxes))
    top, width, height = _arranged(summarised(boxes, MOST_BOXES) if count > MOST_BOXES else boxes)
    everything, width = _flattened(top, _MARGIN, _PADDING), width + 2 * _MARGIN
    shapes = [shape for shape in everything if not shape.children]
    position = {shape.box: i for i, shape in enumerate(shapes)}
    edges = []
    for i, shape in enumerate(shapes):
        shape.keys = sources.keys(shape.box.origins)
        for source in filter(position.__contains__, shape.box.inputs):
            path, long = _path(shapes[position[source]], shape, width)
            kind = "kept" if source.kept and shape.box.role != "forward" else "long" if long else "short"
            edges.append(Edge(path, f"{position[source]} {i}", kind))
    groups = [shape for shape in everything if shape.children]
    return Drawing(width, max(height, 0) + 2 * _PADDING, groups, shapes, edges, count)
