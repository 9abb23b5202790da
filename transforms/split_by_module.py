"""The pass that cuts along the model's own modules."""

from dataclasses import dataclass
from typing import Any

from torchquilt.regions.partition import partition
from torchquilt.regions.program import Program
from torchquilt.regions.source import ModuleChoice, modules_of
from torchquilt.transforms.toolkit.find import check_modules, module_call
from torchquilt.transforms.toolkit.matching import PatternTransform, nearest
from torchquilt.transforms.toolkit.transform import Stage


@dataclass(frozen=True, init=False, repr=False)
class SplitByModule(PatternTransform):
    """Makes each call of one of ``modules`` a region, and its gradient another.

    A module is a class, a class's name, or a path such as ``"layers.*.mlp"``. Where chosen
    modules nest, the inner one is cut out of the outer one.
    """

    stage = Stage.PARTITION
    modules: tuple[ModuleChoice, ...]

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], list | tuple):
            modules = tuple(modules[0])
        check_modules("SplitByModule", modules)
        object.__setattr__(self, "modules", modules)

    def apply(self, program: Program) -> Program:
        nodes = [node for region in program.regions.values() for node in region.nodes]
        calls = {node: call for node in nodes if (call := module_call(node, self.modules))}
        if calls:
            partition(program, calls.get, self._why)

        def cause() -> str:
            seen = {call for node in nodes for call in modules_of(node)}
            wanted = [getattr(each, "__name__", str(each)) for each in self.modules]
            return nearest("submodule", wanted, (n for c in seen for n in (c.path, c.type_name)))

        self.report(program, len(set(calls.values())), cause)
        return program

    def _why(self, call: Any) -> str:
        return f"{self.as_code()}: " + (call.path if call else "outside the modules")
