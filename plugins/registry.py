"""Look passes up by name, and turn a user's list of passes into a pipeline."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchquilt.errors import QuiltError
from torchquilt.plugins import discovery
from torchquilt.plugins.discovery import PluginInfo
from torchquilt.plugins.events import HookObserver, answers, offers
from torchquilt.regions.scope import Observer
from torchquilt.transforms.inductor import Inductor
from torchquilt.transforms.runner import CUDAGraphRunner
from torchquilt.transforms.share_repeats import ShareRepeats
from torchquilt.transforms.toolkit.pass_list import Named, check_order, plain_name
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Transform

Entry = Transform | str | tuple[str, Mapping[str, Any]] | Callable[..., Any]
Transforms = Iterable[Entry] | Transform | str | None


def pipeline_of(transforms: Transforms) -> Pipeline:
    """The pipeline for what a user passed as ``transforms``, with every name looked up."""
    if transforms is None:
        return Pipeline([ShareRepeats(), Inductor(), CUDAGraphRunner()])
    pipeline = _resolved(transforms if isinstance(transforms, Pipeline) else Pipeline(transforms))
    check_order(list(pipeline), whole=True)
    return pipeline


def observers() -> list[Observer]:
    """The observers that pass a compiled model's events on to plugins."""
    discovery.PLUGINS.infos()  # import plugins now, and not in the middle of a trace
    return [HookObserver()]


def installed() -> list[PluginInfo]:
    """Every plugin, the built-in one first, with what it offers or why it failed to load."""
    infos = discovery.PLUGINS.infos()
    for hook, field in (("register_transforms", "passes"), ("register_graph_drivers", "drivers")):
        for info, answer in answers(hook):
            change: dict[str, Any] = {field: tuple(answer) if isinstance(answer, Mapping) else ()}
            if isinstance(answer, Exception):
                change["error"] = f"{hook} raised {type(answer).__name__}: {answer}"
            infos[info.name] = dataclasses.replace(infos[info.name], **change)
    for hook in discovery.PLUGINS.hooks():
        for info, _ in discovery.PLUGINS.implementations(hook):
            hooks = (*infos[info.name].hooks, hook)
            infos[info.name] = dataclasses.replace(infos[info.name], hooks=hooks)
    return list(infos.values())


def lookup(name: str) -> Callable[..., Transform]:
    """The class registered as ``name``, or as ``plugin:name``. Case and ``_`` do not count."""
    plugin, _, bare = name.rpartition(":")
    offered = list(offers("register_transforms"))
    claims = [
        (info, key, factory)
        for info, key, factory in offered
        if plain_name(key) == plain_name(bare) and plugin in ("", info.name, info.package)
    ]
    if len({info.name for info, *_ in claims}) > 1:
        rivals = sorted({info for info, *_ in claims}, key=str)
        raise QuiltError(
            f"The plugins {' and '.join(map(str, rivals))} each register a pass named {bare!r}. "
            f"Say which you mean: {' or '.join(repr(f'{info.name}:{bare}') for info in rivals)}."
        )
    if claims:
        factory: Callable[..., Transform] = max(claims, key=lambda claim: claim[1] == bare)[2]
        return factory
    known = {plain_name(key): key for _, key, _ in offered}
    close = [repr(known[each]) for each in difflib.get_close_matches(plain_name(bare), known, 2)]
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    failed = "".join(
        f" The plugin {info} failed to load: {info.error}."
        for info in discovery.PLUGINS.infos().values()
        if info.error
    )
    raise QuiltError(
        f"No pass is registered as {name!r}. {hint}The registered passes are: "
        f"{', '.join(sorted(known.values()))}.{failed}"
    )


def _resolved(pipeline: Pipeline) -> Pipeline:
    entries = [
        _resolved(each) if isinstance(each, Pipeline) else _built(each)
        for each in pipeline.transforms
    ]
    unchanged = all(new is old for new, old in zip(entries, pipeline.transforms, strict=True))
    return pipeline if unchanged else Pipeline(entries)


def _built(entry: Transform | Named) -> Transform:
    if isinstance(entry, Transform):
        return entry
    factory = lookup(entry.name)
    if isinstance(factory, Transform) and not entry.args and not entry.options:
        return factory
    try:
        if inspect.isclass(factory) and issubclass(factory, Transform) and not entry.args:
            return factory.from_options(entry.options)
        built: object = factory(*entry.args, **entry.options)
    except TypeError as error:
        takes = f" It takes {inspect.signature(factory)}." if callable(factory) else ""
        raise QuiltError(f"Cannot build the pass {entry.name!r}: {error}.{takes}") from error
    if not isinstance(built, Transform):
        raise QuiltError(
            f"What is registered as {entry.name!r} gave a {type(built).__name__}, not a transform. "
            "register_transforms must map names to subclasses of tq.Transform."
        )
    return built
