"""Wire regions together into one callable."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from operator import itemgetter
from types import CodeType
from typing import Any

from torch.fx import Node

from torchquilt._compat import views
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.regions.scope import Scope


def link(
    name: str,
    inputs: Sequence[str],
    regions: Sequence[Region],
    outputs: Sequence[Any],
    callables: Sequence[RegionCallable] = (),
    consuming: bool = False,
    watched: Callable[[list[Any]], list[Any]] | None = None,
    scope: Scope | None = None,
) -> Callable[[list[Any]], list[Any]]:
    """A function that runs ``regions`` in order. It takes one list, and empties it.

    ``inputs`` are wires; each of ``outputs`` is a node or a constant. Every value is dropped
    after its last use, so that a backward frees its saved activations as it goes; if
    ``consuming``, inside the regions too. ``callables``, if given, stand in for the regions' own.
    ``watched``, if given, runs instead while ``torch.profiler`` is on or ``scope`` has a watcher.
    """
    namespace: dict[str, Any] = {"watched": watched, "scope": scope, "is_on": views.is_profiling}
    variables: dict[str, str] = {}

    def listed(wires: Sequence[str]) -> str:
        return "".join(variables.setdefault(wire, f"v{len(variables)}") + ", " for wire in wires)

    returned = {output.name for output in outputs if isinstance(output, Node)}
    last_use = {port.wire: i for i, region in enumerate(regions) for port in region.inputs}
    # A sole region takes its inputs in one step. Naming each of hundreds of weights is slow.
    direct = len(regions) == 1 and len(regions[0].inputs) > 1 and returned.isdisjoint(inputs)
    lines = ["given = pick(args)" if direct else f"[{listed(inputs)}] = args", "args.clear()"]
    if watched:
        lines.insert(0, f"if {'scope.watcher or ' * bool(scope)}is_on(): return watched(args)")
    for i, region in enumerate(regions):
        function = callables[i] if callables else region.callable
        namespace[f"r{i}"] = consumer(function) if consuming else function
        read, made = ([port.wire for port in ports] for ports in (region.inputs, region.outputs))
        if direct:
            position = {wire: n for n, wire in enumerate(inputs)}
            namespace["pick"] = itemgetter(*map(position.__getitem__, read))
            lines += ["given = list(given)"] if consuming else []
            lines.append(f"[{listed(made)}] = r0({'' if consuming else '*'}given)")
            continue
        dead = [wire for wire in read if last_use[wire] == i and wire not in returned]
        free = [f"del {listed(dead)}"] if dead else []
        if consuming:
            call = f"[{listed(made)}] = r{i}(given)"
            lines += [f"given = [{listed(read)}]", *free, call, "del given"]
        else:
            lines += [f"[{listed(made)}] = r{i}({listed(read)})", *free]
    namespace.update((f"c{i}", out) for i, out in enumerate(outputs) if not isinstance(out, Node))
    results = [variables[o.name] if isinstance(o, Node) else f"c{i}" for i, o in enumerate(outputs)]
    lines.append(f"return [{', '.join(results)}]")
    exec(_compiled("\n    ".join(["def run(args):", *lines]), f"<quilt {name}>"), namespace)
    run: Callable[[list[Any]], list[Any]] = namespace.pop("run")
    return run


def link_watchable(
    name: str,
    inputs: Sequence[str],
    regions: Sequence[Region],
    outputs: Sequence[Any],
    scope: Scope | None = None,
    consuming: bool = False,
    callables: Sequence[RegionCallable] = (),
) -> Callable[[list[Any]], list[Any]]:
    """``link``, with each region's name in ``torch.profiler``, and open to a scope's watcher."""
    callables = callables or [region.callable for region in regions]

    @cache
    def detour() -> Callable[[list[Any]], list[Any]]:
        calls = [_Watched(*pair, scope) for pair in zip(regions, callables, strict=True)]
        return link(name, inputs, regions, outputs, calls, consuming)

    return link(name, inputs, regions, outputs, callables, consuming, lambda a: detour()(a), scope)


class _Watched:
    def __init__(self, region: Region, function: RegionCallable, scope: Scope | None) -> None:
        self._region, self._function, self._scope = region, function, scope

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._run(args, lambda: self._function(*args))

    def consume(self, args: list[Any]) -> Sequence[Any]:
        return self._run(args, lambda: consumer(self._function)(args))

    def _run(self, args: Sequence[Any], work: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        watcher = self._scope and self._scope.watcher
        with views.ProfilerRange(self._region.name):
            return watcher(self._region, self._function, args) if watcher else work()


def consumer(function: RegionCallable) -> Callable[[list[Any]], Sequence[Any]]:
    """``function`` as one that takes a list, and empties it if its class has ``consume``."""
    if consume := vars(type(function)).get("consume"):
        return partial(consume, function)
    return lambda args: function(*args)


@lru_cache(maxsize=16)
def _compiled(source: str, file: str) -> CodeType:
    """Each capture of a run of regions links it again."""
    return compile(source, file, "exec")


class Joined:
    """Calls a run of regions. ``relink(callables)`` gives the same run with other callables."""

    def __init__(
        self, name: str, inputs: Sequence[str], regions: Sequence[Region], outputs: Sequence[Any]
    ) -> None:
        self.regions = tuple(regions)
        self.callables = tuple(region.callable for region in regions)
        self.relink = partial(link, name, inputs, self.regions, outputs)
        self._link = partial(link_watchable, name, inputs, self.regions, outputs)
        self._run = self._link(callables=self.callables)

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._run(list(args))

    def consume(self, args: list[Any]) -> Sequence[Any]:
        """The same, for a list that it empties."""
        return self._consume(args)

    @cached_property
    def _consume(self) -> Callable[[list[Any]], list[Any]]:
        return self._link(callables=self.callables, consuming=True)


def join(regions: Sequence[Region]) -> Region:
    """One region that calls consecutive ``regions`` in turn, with the callables they have now."""
    first, last = regions[0], regions[-1]
    nodes = [node for region in regions for node in region.nodes]
    inside = set(nodes)
    inputs: dict[str, Any] = {}
    for port in (port for region in regions for port in region.inputs):
        if port.node not in inside and (port.wire not in inputs or port.mutated):
            inputs[port.wire] = port
    outputs = [
        port
        for region in regions
        for port in region.outputs
        if port.node is not None and not inside.issuperset(port.node.users)
    ]
    name = first.name if first is last else f"{first.name}-{last.name.rpartition('.')[2]}"
    joined = Region(name, first._owner, nodes, inputs.values(), outputs)
    joined.parts = tuple(regions)
    joined.callable = Joined(name, list(inputs), regions, [port.node for port in outputs])
    return joined
