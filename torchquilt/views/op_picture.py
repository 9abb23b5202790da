"""One region's ops as SVG."""

import operator
from dataclasses import dataclass

from torch.fx import Node

from torchquilt.regions.effects import viewed_by, written_by
from torchquilt.regions.layout import layered
from torchquilt.regions.region import Region
from torchquilt.views.document import Paragraph, escaped
from torchquilt.views.listing import op_name, type_of
from torchquilt.views.picture import svg
from torchquilt.views.wording import clipped, counted, printable

MAX_OPS = 300
_WIDTH, _HEIGHT, _LANE, _ROW, _LANES = 152, 32, 164, 50, 5


@dataclass
class OpPicture:
    """A block that draws the ops that do work. Views and inputs are left to the listing."""

    region: Region

    def text(self) -> str:
        return ""

    def html(self) -> str:
        nodes = [node for node in self.region.nodes if _works(node)] or list(self.region.nodes)
        if len(nodes) > MAX_OPS:
            return Paragraph(f"{counted(len(nodes), 'op')} are too many to draw.").html()
        index = {node: i for i, node in enumerate(nodes)}
        makers: dict[Node, set[int]] = {}
        edges: set[tuple[int, int]] = set()
        for node in self.region.nodes:
            makers[node] = {i for arg in node.all_input_nodes for i in makers.get(arg, ())}
            if node in index:
                edges.update((maker, index[node]) for maker in makers[node])
                makers[node] = {index[node]}
        layout = layered(len(nodes), edges, _LANES)
        width = _LANE * max(map(len, layout.rows)) + 60
        at = {
            i: (round(width / 2 + layout.lanes[i] * _LANE), 4 + depth * _ROW)
            for depth, row in enumerate(layout.rows)
            for i in row
        }
        reach = [len(row) * _LANE // 2 for row in layout.rows]
        parts = [_edge(at[first], at[then], width // 2, reach) for first, then in sorted(edges)]
        parts += [_box(node, *at[i]) for node, i in index.items()]
        picture = svg(width, len(layout.rows) * _ROW - 10, counted(len(nodes), "op"), parts)
        return f'<div class="tq-scroll">{picture}</div>'


def _works(node: Node) -> bool:
    if node.op == "get_attr" or node.target is operator.getitem:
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


def _box(node: Node, x: int, y: int) -> str:
    op, kind = (escaped(clipped(printable(words), 22)) for words in (op_name(node), type_of(node)))
    return (
        f'<g transform="translate({x} {y})" text-anchor="middle" font-size="10.5">'
        f"<title>{escaped(node.name)}</title>"
        f'<rect x="{-_WIDTH // 2}" width="{_WIDTH}" height="{_HEIGHT}" rx="4" fill="#4c8dda" '
        'fill-opacity=".14" stroke="#4c8dda"/>'
        f'<text y="14" font-weight="700">{op}</text><text y="26" opacity=".8">{kind}</text></g>'
    )
