"""One region's ops as SVG, between its inputs and its outputs."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from torchquilt.regions.effects import viewed_by, written_by
from torchquilt.regions.layout import layered
from torchquilt.regions.port import Origin, Port
from torchquilt.regions.region import Region
from torchquilt.views.document import Paragraph, escaped
from torchquilt.views.listing import op_name, type_of
from torchquilt.views.picture import svg
from torchquilt.views.wording import clipped, counted, grouped, printable

MAX_OPS = 300
_WIDTH, _HEIGHT, _LANE, _ROW, _LANES = 152, 32, 164, 50, 5
_WEIGHTS = (Origin.PARAMETER, Origin.BUFFER)
#: The colour and the corners' radius of each kind of box.
_LOOKS = {
    "op": ("#4c8dda", 4),
    "in": ("#2da44e", 14),
    "weight": ("#888", 14),
    "out": ("#8250df", 14),
}


class _Box(NamedTuple):
    kind: str
    name: str
    #: The second line.
    detail: str


@dataclass
class OpPicture:
    """A block that draws the tensors that go in and out, and the ops that do work on them."""

    region: Region

    def text(self) -> str:
        return ""

    def html(self) -> str:
        boxes, edges = _graph(self.region)
        if (ops := sum(box.kind == "op" for box in boxes)) > MAX_OPS:
            return Paragraph(f"{counted(ops, 'op')} are too many to draw.").html()
        if not boxes:
            return ""
        inputs = [i for i, box in enumerate(boxes) if box.kind in ("in", "weight")]
        layout = layered(len(boxes), edges, _LANES, late=inputs)
        width = _LANE * max(map(len, layout.rows)) + 60
        at = {
            i: (round(width / 2 + layout.lanes[i] * _LANE), 4 + depth * _ROW)
            for depth, row in enumerate(layout.rows)
            for i in row
        }
        reach = [len(row) * _LANE // 2 for row in layout.rows]
        parts = [_edge(at[first], at[then], width // 2, reach) for first, then in sorted(edges)]
        parts += [_drawn(box, *at[i]) for i, box in enumerate(boxes)]
        picture = svg(width, len(layout.rows) * _ROW - 10, counted(ops, "op"), parts)
        key = Paragraph("Rounded: inputs in green, weights in grey, outputs in purple.")
        return f'{key.html()}<div class="tq-picture">{picture}</div>'


def _graph(region: Region) -> tuple[list[_Box], set[tuple[int, int]]]:
    """The boxes in order, and the edges between them. An edge passes through views."""
    boxes: list[_Box] = []
    edges: set[tuple[int, int]] = set()
    makers: dict[Node, set[int]] = {}

    def add(kind: str, name: str, *nodes: Node, detail: str = "") -> None:
        edges.update((maker, len(boxes)) for maker in makers.get(nodes[0], ()))
        if kind != "out":
            makers.update((node, {len(boxes)}) for node in nodes)
        boxes.append(_Box(kind, name, detail or type_of(nodes[0])))

    for group in grouped(_tensors(region.inputs), lambda pair: _owner(pair[0]) or pair[0]):
        (port, node), *others = group
        if others:
            own = ", ".join(each.name.rpartition(".")[2] for each, _ in group)
            add("weight", _owner(port), *(node for _, node in group), detail=own)
        else:
            add("weight" if port.origin in _WEIGHTS else "in", port.name, node)
    working = set(filter(_works, region.nodes)) or set(region.nodes)
    for node in region.nodes:
        makers[node] = {i for arg in node.all_input_nodes for i in makers.get(arg, ())}
        if node in working:
            add("op", op_name(node), node)
    for port, node in _tensors(region.outputs):
        add("out", port.name, node)
    return boxes, edges


def _tensors(ports: Sequence[Port]) -> list[tuple[Port, Node]]:
    return [(port, port.node) for port in ports if port.node and port.is_tensor]


def _owner(port: Port) -> str:
    """For a weight, the path of its module, whose weights share a box."""
    return port.name.rpartition(".")[0] if port.origin in _WEIGHTS else ""


def _works(node: Node) -> bool:
    if node.op == "get_attr" or op_name(node) == "scalar_tensor" or node.target is operator.getitem:
        return False
    return viewed_by(node) is None or bool(written_by(node))


def _edge(start: tuple[int, int], end: tuple[int, int], middle: int, reach: list[int]) -> str:
    (x0, y0), (x1, y1) = start, end
    if y1 - y0 <= _ROW:
        path = f"M{x0} {y0 + _HEIGHT}C{x0} {y1 - 6} {x1} {y1 - 12} {x1} {y1}"
    else:  # around the rows in between; the longer the edge, the farther out
        passed = reach[y0 // _ROW + 1 : y1 // _ROW]
        side = (max(passed) + min(3 * len(passed), 27)) * (1 if x0 + x1 >= 2 * middle else -1)
        path = f"M{x0} {y0 + _HEIGHT}v5H{middle + side}V{y1 - 5}H{x1}v5"
    return f'<path d="{path}" fill="none" stroke="#888" stroke-opacity=".7"/>'


def _drawn(box: _Box, x: int, y: int) -> str:
    colour, radius = _LOOKS[box.kind]
    name = escaped(clipped(printable(box.name), 22, keep_end=box.kind != "op"))
    return (
        f'<g class="tq-{box.kind}" transform="translate({x} {y})" text-anchor="middle" '
        f'font-size="10.5"><title>{escaped(box.name)}</title>'
        f'<rect x="{-_WIDTH // 2}" width="{_WIDTH}" height="{_HEIGHT}" rx="{radius}" '
        f'fill="{colour}" fill-opacity=".14" stroke="{colour}"/>'
        f'<text y="14" font-weight="700">{name}</text>'
        f'<text y="26" opacity=".8">{escaped(clipped(printable(box.detail), 22))}</text></g>'
    )
