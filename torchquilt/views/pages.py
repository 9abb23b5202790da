"""The page, and the records, of each of our types."""

import inspect
from collections.abc import Sequence
from typing import Any

from torchquilt.regions.display import Table
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.runners.capture import Capture
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.transforms.runner import CUDAGraphRunner
from torchquilt.transforms.toolkit.naming import code_of
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Transform, options_of
from torchquilt.views import gather, listing, sections
from torchquilt.views.document import Block, Code, Facts, Grid, Page, Paragraph, Section
from torchquilt.views.picture import Picture
from torchquilt.views.region_page import capture_page, capture_ports, port_records, region_page
from torchquilt.views.replays import Replays, capture_data
from torchquilt.views.schema import RegionData
from torchquilt.views.wording import clipped, counted, place, size

Records = list[dict[str, Any]]


def page(value: object) -> Page:
    """The display of ``value``."""
    match value:
        case Region():
            return region_page(value)
        case Capture():
            return capture_page(value)
        case Program():
            return _program(value)
        case Table():
            return _table(value)
        case Pipeline():
            rows = [list(record.values()) for record in records(value)]
            grid = Grid(["stage", "pass", "what it does"], rows)
            return Page(f"Pipeline of {counted(len(rows), 'pass')}", [grid])
        case Transform():
            return _transform(value)
    return Page(object.__repr__(value), [])


def records(value: object) -> Records:
    """The table of ``value``, with nothing folded or left out."""
    match value:
        case Region():
            return port_records(value)
        case Capture():
            return list(map(dict, capture_ports(value)))
        case Program():
            return records(value.regions)
        case CUDAGraphRunner():
            return records(value.regions)
        case Table():
            return _table_records(dict(value.items()))
    return _entries(value)


def _entries(entry: object) -> Records:
    """A record per pass. One that is still only a name has no stage yet."""
    if isinstance(entry, Pipeline):
        return [record for each in entry.transforms for record in _entries(each)]
    stage = getattr(getattr(entry, "stage", None), "name", None)
    return [{"stage": stage, "pass": code_of(entry), "summary": stage and _purpose(entry)}]


def _purpose(transform: Any) -> str:
    """The first line of the author's docstring, which a dataclass would invent."""
    author = transform.author()
    first = inspect.cleandoc(author.__doc__ or "").partition("\n")[0]
    return "" if first.startswith(f"{getattr(author, '__name__', None)}(") else first


def _transform(transform: Transform) -> Page:
    options = [(name, code_of(value)) for name, value in options_of(transform).items()]
    stage = getattr(getattr(transform, "stage", None), "name", None)
    blocks: list[Block] = [Paragraph(_purpose(transform)), Facts([("stage", stage), *options])]
    if isinstance(transform, CUDAGraphRunner):
        tables = (transform.cache, transform.static_masks, transform.regions)
        pages = [_table(table) for table in tables if isinstance(table, Table)]
        blocks += [Section(each.title, each.blocks, i > 0) for i, each in enumerate(pages)]
        blocks.append(Paragraph("runner.callables[name] runs a region; clear() frees captures."))
    return Page(str(transform.name), blocks)


def _program(program: Program) -> Page:
    replays = Replays(program.scope.state.get(ModelCaptures))
    regions = gather.describe(list(program.regions.values()), replays)
    blocks = [
        *_region_blocks(regions),
        Section("Passes", sections.passes(gather.passes([program])), folded=True),
        Section("Graph", [Code(listing.of_program(program))], folded=bool(regions)),
    ]
    nodes = counted(len(program.graph_module.graph.nodes), "node")
    return Page(f"Program {program.name}: {nodes}, {counted(len(regions), 'region')}", blocks)


def _region_blocks(regions: Sequence[RegionData]) -> list[Block]:
    codes = sections.letters(gather.sharing(regions))
    return [
        sections.regions_grid(regions, codes),
        Section("Picture", [Picture(regions, codes)], True),
    ]


def _described(regions: Sequence[Region]) -> list[RegionData]:
    return gather.describe(regions, Replays.around(*regions))


def _table(table: Table[Any, Any]) -> Page:
    rows = dict(table.items())
    values = list(rows.values())
    blocks: list[Block]
    match values[:1]:
        case []:
            blocks = [Paragraph("Empty. It fills as the model is called.")]
        case [Region()]:
            blocks = _region_blocks(_described(values))
        case [Capture()]:
            total = Paragraph(f"Together they take {size(sum(each.bytes for each in values))}.")
            blocks = [sections.captures_grid(list(map(capture_data, values))), total]
        case [tuple()]:
            masks = [
                [name, sum(mask), len(mask) - sum(mask), "".join("□■"[each] for each in mask)]
                for name, mask in rows.items()
            ]
            blocks = [Grid(["region", "static", "copied", "mask (■ static, □ copied)"], masks)]
        case _:
            shown = [[key, clipped(repr(value), 160)] for key, value in rows.items()]
            blocks = [Grid(["name", "value"], shown)]
    return Page(f"{table.title.removeprefix('the ')}: {len(rows):,}", blocks)


def _table_records(rows: dict[Any, Any]) -> Records:
    values = list(rows.values())
    match values[:1]:
        case [Region()]:
            return [{**each, "source": place(each["source"])} for each in _described(values)]
        case [Capture()]:
            return [{**capture_data(each), "copied_bytes": each.copied_bytes} for each in values]
        case [tuple()]:
            return [{"region": name, "mask": list(mask)} for name, mask in rows.items()]
    return [{"name": str(key), "value": repr(value)} for key, value in rows.items()]
