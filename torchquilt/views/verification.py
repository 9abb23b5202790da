"""What ``tq.verify`` returns."""

from typing import Any

from torchquilt.views.document import Block, Callout, Facts, Page, Paragraph
from torchquilt.views.records import Shown
from torchquilt.views.schema import Source
from torchquilt.views.wording import counted, place


class Verification(Shown):
    """Whether a call gives eager's result. It is true if ``ok`` is.

    Attributes:
        ok: whether nothing differs by more than rounding explains.
        error: the largest difference from eager, relative to the value and its tensor's scale.
        tolerance: the largest ``error`` that counts as rounding for this model's dtypes.
        difference: the first thing that a caller would find to differ, in words.
        transform: the name of the first pass with which the result differs.
        region, op, module: where the first value that differs is made.
        source: the line of that op, as ``model.py:41``.

    The last six are None where there is no difference, or none could be found.
    """

    def __init__(
        self,
        ok: bool,
        error: float,
        tolerance: float,
        *,
        compared: int = 0,
        difference: str | None = None,
        transform: str | None = None,
        region: str | None = None,
        op: str | None = None,
        module: str | None = None,
        line: Source | None = None,
        note: str = "",
    ) -> None:
        self.ok, self.error, self.tolerance, self.difference = ok, error, tolerance, difference
        self.transform, self.region, self.op, self.module = transform, region, op, module
        self.source = place(line) or None
        self._compared, self._line, self._note = compared, line, note

    def __bool__(self) -> bool:
        return self.ok

    def to_records(self) -> list[dict[str, Any]]:
        """Its attributes as one record."""
        return [{name: value for name, value in vars(self).items() if not name.startswith("_")}]

    def _page(self) -> Page:
        error = f"{self.error:.1e}, where rounding explains up to {self.tolerance:.0e}"
        if self.ok:
            facts = Facts([("compared", counted(self._compared, "value")), ("error", error)])
            return Page("The same as eager", [facts])
        what = f"{self.transform} changed the result" if self.transform else "The result changed"
        what += f", first at {self.op}" * bool(self.op) + f" in {self.module}" * bool(self.module)
        blocks: list[Block] = [
            Callout(True, f"{what}.", place(self._line, code=True), ""),
            Facts([("region", self.region), ("effect", self.difference), ("error", error)]),
            Paragraph(self._note),
        ]
        return Page("Not the same as eager", blocks)
