"""The quilt: the region graph as SVG, coloured by state and by shared code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torchquilt.views import arrangement
from torchquilt.views.arrangement import BOX_HEIGHT, BOX_WIDTH, FRAME, GAP, STACK_GAP, Column, Patch
from torchquilt.views.document import escaped
from torchquilt.views.folding import Fold, folded, labels, names
from torchquilt.views.schema import RegionData
from torchquilt.views.wording import clipped, counted, duration, printable

#: The most boxes that a picture holds, after folding.
MAX_BOXES = 600

_STATES = {"captured": "#2da44e", "pending": "#4c8dda", "plain": "#e08600"}
_PLANNED = {"pending": "#2da44e", "plain": "#e08600"}
_CODES = ("#8250df", "#0b7f8f", "#c2397f", "#2f62d0", "#8a6500", "#b8432f", "#4f7a1e", "#66707b")
_HOT = "#e5534b"
_MARGIN = 24
#: A file has no page to take its colours from, so it brings its own.
PAPER = (
    "<style>svg{color:#1f2328}@media(prefers-color-scheme:dark){svg{color:#e6edf3}"
    '.paper{fill:#0d1117}}</style><rect class="paper" width="100%" height="100%" '
    'rx="6" fill="#fff"/>'
)


def state_word(state: str, planned: bool) -> str:
    """What to call a region's state. In a plan nothing has run."""
    if state == "pending":
        return "capturable" if planned else "not captured yet"
    return state


@dataclass
class Picture:
    """A block that draws ``regions``. ``codes`` gives a letter to each code that is shared."""

    regions: Sequence[RegionData]
    codes: Mapping[str, str]
    planned: bool = False
    #: What each graph takes.
    takes: Mapping[str, str] = field(default_factory=dict)
    #: Each region's seconds and share of a call. If given, they choose the colours.
    times: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def text(self) -> str:
        return ""

    def html(self) -> str:
        return f'<div class="tq-picture">{self._svg("")}</div>' if self.regions else ""

    def standalone(self) -> str:
        """An SVG file."""
        return self._svg(PAPER)

    def _svg(self, paper: str) -> str:
        graphs, left_out = _within_limit(folded(self.regions))
        slots = (slot for folds in graphs.values() for fold in folds for slot in fold.slots)
        hottest = max((self._time(slot)[1] for slot in slots), default=0.0)
        legend, width = self._legend()
        parts, top = [legend], 56.0
        for name, folds in graphs.items():
            stem, _, direction = name.rpartition(".")
            if direction == "bwd" and f"{stem}.fwd" in graphs:
                continue
            behind = graphs.get(f"{stem}.bwd") if direction == "fwd" else None
            first = arrangement.column(name, folds, _MARGIN, 1 if behind else 2, upwards=False)
            second = None
            if behind:
                second = arrangement.column(f"{stem}.bwd", behind, _MARGIN + first.width, 1, True)
            bottom = arrangement.stack(first, second, top + (26 if self.takes else 12))
            if second:
                pairs = arrangement.partners(first, second).items()
                parts += [_pairing(forward, backward) for backward, forward in pairs]
            for each in filter(None, (first, second)):
                parts += self._column(each, top, hottest)
                width = max(width, each.x + each.width)
            top = bottom + 16
        if left_out:
            parts.append(_words(_MARGIN, top, f"… and {counted(left_out, 'more region')}"))
            top += 32
        return svg(width, top - 20, counted(len(self.regions), "region"), [paper, *parts])

    def _colour(self, state: str) -> str:
        return (_PLANNED if self.planned else _STATES).get(state, _STATES[state])

    def _legend(self) -> tuple[str, float]:
        present = {region["state"] for region in self.regions}
        keys = [
            (_tinted(self._colour(state), state), state_word(state, self.planned))
            for state in _STATES
            if state in present
        ]
        if self.times:
            keys = [(_heated(0), "little time"), (_heated(1), "the most time")]
        if any(region["code"] in self.codes for region in self.regions):
            keys.append((f'fill="{_CODES[0]}"', "same letter, same code"))
        parts, x = [], _MARGIN
        for paint, words in keys:
            parts.append(f'<rect x="{x}" y="14" width="14" height="14" rx="3" {paint}/>')
            parts.append(_words(x + 20, 25, words))
            x += 36 + 7 * len(words)
        return "".join(parts), x

    def _time(self, slot: Sequence[RegionData]) -> tuple[float, float]:
        """The seconds and the share of the regions in one box."""
        each = [self.times.get(region["name"], (0.0, 0.0)) for region in slot]
        return sum(seconds for seconds, _ in each), sum(share for _, share in each)

    def _column(self, column: Column, top: float, hottest: float) -> Iterator[str]:
        title = clipped(printable(column.name), 24) + "  (runs upwards)" * column.upwards
        yield _words(column.x, top, title, ' font-weight="700"')
        if takes := printable(self.takes.get(column.name, "")):
            room = int((column.width - GAP) / 6.7)
            yield _words(column.x, top + 15, clipped(f"takes {takes}", room), ' opacity=".8"')
        for first, then in column.edges:
            yield _arrow(first, then, column)
        for patch in column.patches:
            if patch.margin:
                yield (
                    f'<rect x="{patch.x - FRAME}" y="{patch.y}" width="{BOX_WIDTH + 2 * FRAME}" '
                    f'height="{patch.height}" rx="9" fill="none" stroke="#888"/>'
                )
                x, y = patch.x + BOX_WIDTH + FRAME + 5, patch.y + patch.height / 2 - 5
                yield _words(x, y, f"× {patch.fold.times}", ' font-size="13" font-weight="700"')
            for index, slot in enumerate(patch.fold.slots[:: -1 if column.upwards else 1]):
                y = patch.y + patch.margin + index * (BOX_HEIGHT + STACK_GAP)
                yield self._box(slot, patch.x, y, hottest)

    def _box(self, slot: Sequence[RegionData], x: float, y: float, hottest: float) -> str:
        region, name, label = slot[0], printable(names(slot)), printable(labels(slot))
        letter, ops = self.codes.get(region["code"]), counted(region["ops"], "op")
        hints = [f"{name}: {label}", state_word(region["state"], self.planned), region["reason"]]
        hint = "\n".join(escaped(clipped(line, 160)) for line in [*hints, region["cut"]] if line)
        paint = _tinted(self._colour(region["state"]), region["state"])
        if self.times:
            seconds, share = self._time(slot)
            paint, ops = _heated(hottest and share / hottest), f"{duration(seconds)}, {share:.0%}"
        badge, left = "", 9
        if letter:
            colour, left = _CODES[(ord(letter[-1]) - ord("A")) % len(_CODES)], 33
            badge = f'<rect x="4" y="4" width="22" height="32" rx="3" fill="{colour}"/>'
            badge += _words(15, 24, letter, ' fill="#fff" font-weight="700" text-anchor="middle"')
        room = int((BOX_WIDTH - left - 8) / 6.7)
        return (
            f'<g transform="translate({x:g} {y:g})"><title>{hint}</title>'
            f'<rect width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="5" {paint}/>{badge}'
            + _words(left, 17, clipped(label, room, keep_end=True), ' font-weight="700"')
            + _words(left, 32, clipped(name, max(room - len(ops) - 1, 2)), ' opacity=".8"')
            + _words(BOX_WIDTH - 8, 32, ops, ' opacity=".8" text-anchor="end"')
            + "</g>"
        )


def svg(width: float, height: float, subject: str, parts: Sequence[str]) -> str:
    """An SVG element, whose text takes the colour of the page around it."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" role="img" aria-label="A graph of {subject}" '
        'style="max-width:100%;height:auto" fill="currentColor" font-size="11" '
        f'font-family="ui-monospace,Menlo,Consolas,monospace">{"".join(parts)}</svg>'
    )


def _within_limit(graphs: dict[str, list[Fold]]) -> tuple[dict[str, list[Fold]], int]:
    kept: dict[str, list[Fold]] = {}
    boxes = left_out = 0
    for name, folds in graphs.items():
        for fold in folds:
            boxes += fold.period
            if boxes <= MAX_BOXES:
                kept.setdefault(name, []).append(fold)
            else:
                left_out += len(fold.regions)
    return kept, left_out


def _tinted(colour: str, state: str) -> str:
    # Dashes tell plain from captured without colour.
    dashes = ' stroke-dasharray="5 3"' * (state == "plain")
    return f'fill="{colour}" fill-opacity=".16" stroke="{colour}"{dashes}'


def _heated(heat: float) -> str:
    return f'fill="{_HOT}" fill-opacity="{0.04 + 0.46 * heat:.2f}" stroke="{_HOT}"'


def _words(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{attributes}>{escaped(words)}</text>'


def _arrow(first: Patch, then: Patch, column: Column) -> str:
    way = -1 if column.upwards else 1
    x0, x1 = first.x + BOX_WIDTH / 2, then.x + BOX_WIDTH / 2
    y0, y1 = (first.y, then.y + then.height) if way < 0 else (first.y + first.height, then.y)
    low, high = sorted((y0, y1))
    passed = high - low > GAP + BOX_HEIGHT and [p.x for p in column.patches if low < p.y < high]
    if passed:
        gutter, a, b = min(passed) - FRAME - 7, y0 + way * 5, y1 - way * 12
        line = f"V{a:g}H{gutter:g}V{b:g}H{x1:g}V{y1:g}"
    else:
        line = f"V{y1 - way * 12:g}H{x1:g}V{y1:g}"
    head = f"m-3.5 {-5 * way}l3.5 {5 * way}l3.5 {-5 * way}"
    return f'<path d="M{x0:g} {y0:g}{line}{head}" fill="none" stroke="#888" stroke-width="1.3"/>'


def _pairing(forward: Patch, backward: Patch) -> str:
    x0, y0 = forward.x + BOX_WIDTH + forward.margin, forward.y + forward.height / 2
    x1, y1 = backward.x - backward.margin, backward.y + backward.height / 2
    return (
        f'<path class="tq-pair" d="M{x0:g} {y0:g}H{x1 - 24:g}L{x1:g} {y1:g}" fill="none" '
        'stroke="#888" stroke-dasharray="2 3"/>'
    )
