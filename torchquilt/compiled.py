"""What the user calls, inspects and saves."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsIndex, overload

import torch

from torchquilt.artifact import copying, saving
from torchquilt.artifact.archive import Target
from torchquilt.artifact.sources import TracedSource, traced_sources
from torchquilt.errors import QuiltError, QuiltWarning
from torchquilt.front.backend import Backend
from torchquilt.front.dispatch import Dispatcher
from torchquilt.front.forward import Forward
from torchquilt.front.methods import checked_names
from torchquilt.front.model_class import class_for, class_for_functions
from torchquilt.front.tracer import Tracer
from torchquilt.plugins import registry
from torchquilt.regions.region import Region
from torchquilt.regions.scope import Scope, Stats
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.views.model import page
from torchquilt.views.observers import DumpDir, observers
from torchquilt.views.report import Report

_NO_MODEL: Any = object()


class Compiled(torch.nn.Module):
    """A compiled model or function. ``tq.compile`` makes it.

    For a module, it is an instance of that module's class too, and shares the module's
    attributes, weights and hooks. Methods such as ``generate`` therefore run the compiled
    ``forward``, and whatever is done to one of the two is done to the other.
    """

    __slots__ = ("_quilt_dispatcher", "_quilt_forward")
    _quilt_dispatcher: Dispatcher
    #: What the user has put in place of ``forward``.
    _quilt_forward: Callable[..., Any] | None

    def __init__(self) -> None:
        raise QuiltError("Make a Compiled with tq.compile, tq.aot_compile or tq.load.")

    def __init_subclass__(cls) -> None:
        """Keep the model's library from registering our subclass of its class."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model."""
        if self._quilt_forward is not None:
            return super().__call__(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return self._quilt_dispatcher.tracer.model(*args, **kwargs)
        return self._quilt_dispatcher(args, kwargs)

    forward = Forward()

    @property
    def original(self) -> Any:
        """The module or function that was compiled."""
        return self._quilt_dispatcher.tracer.model

    @property
    def pipeline(self) -> Pipeline:
        """The passes that its graphs go through."""
        return self._quilt_dispatcher.tracer.backend.pipeline

    @property
    def regions(self) -> Mapping[str, Region]:
        """Name to region, in execution order. Read-only."""
        return self._quilt_dispatcher.tracer.backend.regions

    @property
    def stats(self) -> Stats:
        """The counters, as they are now."""
        return self._quilt_dispatcher.tracer.backend.stats

    def explain(self) -> Report:
        """What was built and why: print it, show it in a notebook, or call ``to_dict()``."""
        return Report(self._scope, self.pipeline)

    def save(self, path: Target, *, weights: bool = True, derived_only: bool = False) -> None:
        """Write what has been compiled so far to a path or a binary file, for ``tq.load``.

        With ``weights=False`` the file holds no model, and ``tq.load`` takes one as ``model=``.
        With ``derived_only=True`` it holds the rounded or packed weights that passes derived, in
        place of those that no graph reads any more. Only the saved code can run that model.
        """
        options = {"weights": bool(weights), "derived_only": bool(derived_only)}
        saving.save(self._quilt_dispatcher, path, **options)
        if self._quilt_forward is not None:
            message = "The forward that was set on the compiled model is not saved. Set it again."
            warnings.warn(message, QuiltWarning, stacklevel=2)

    def guard_check(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether a compiled signature accepts this call, in the present modes. Runs nothing."""
        return self._quilt_dispatcher.signatures.accepts(args, kwargs)

    def disable_guard_check(self) -> None:
        """Stop checking calls. A call that differs from its signature then gives a wrong result.

        With several signatures, what tells them apart is still checked.
        """
        self._quilt_dispatcher.signatures.enforce()
        self._quilt_dispatcher.checking = False

    def source_info(self) -> list[TracedSource]:
        """The traced functions: ``module``, ``name``, ``file``, ``line``, ``checksum``."""
        return traced_sources(self._quilt_dispatcher.tracer)

    @property
    def _dispatcher(self) -> Dispatcher:
        return self._quilt_dispatcher

    @property
    def _scope(self) -> Scope:
        scope = self._quilt_dispatcher.tracer.backend.scope
        scope.build_deferred()
        return scope

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        """Tell transformers' ``generate`` not to put ``torch.compile`` around us."""
        return False

    def __repr__(self) -> str:
        return page(self.original, self._scope, self.pipeline).text()

    def _repr_html_(self) -> str:
        return page(self.original, self._scope, self.pipeline).html()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # A replaced forward may lead back to this object, so it is state and not an argument.
        arguments = copying.packed(self._quilt_dispatcher)
        return rebuild_compiled, arguments, self._quilt_forward, None, None, rebuild_forward

    def __copy__(self) -> Compiled:
        options = self._quilt_dispatcher.tracer.options
        copied: Compiled = compile(copy.copy(self.original), self.pipeline, **options)
        object.__setattr__(copied, "_quilt_forward", self._quilt_forward)
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        # The model may lead back to this object, as a hook that is one of its methods does.
        copied = memo[id(self)] = object.__new__(type(self))
        _fill(copied, copying.deep_copy(self._quilt_dispatcher, memo))
        rebuild_forward(copied, copy.deepcopy(self._quilt_forward, memo))
        return copied


_CompiledFunction = class_for_functions(Compiled)


def wrap(dispatcher: Dispatcher) -> Compiled:
    """The ``Compiled`` that runs ``dispatcher``'s model."""
    model = dispatcher.tracer.model
    is_module = isinstance(model, torch.nn.Module)
    cls = class_for(dispatcher.tracer, Compiled) if is_module else _CompiledFunction
    return _fill(object.__new__(cls), dispatcher)


def _fill(compiled: Compiled, dispatcher: Dispatcher) -> Compiled:
    model = dispatcher.tracer.model
    if isinstance(model, torch.nn.Module):
        object.__setattr__(compiled, "__dict__", vars(model))
    else:
        torch.nn.Module.__init__(compiled)
        names = (name for name in functools.WRAPPER_ASSIGNMENTS if hasattr(model, name))
        vars(compiled).update({name: getattr(model, name) for name in names}, __wrapped__=model)
    object.__setattr__(compiled, "_quilt_dispatcher", dispatcher)
    object.__setattr__(compiled, "_quilt_forward", None)
    return compiled


def rebuild_compiled(model: Any, pipeline: Any, carried: dict[str, Any]) -> Compiled:
    """Unpickle a compiled model. Pickles name this function and the next."""
    return wrap(copying.unpacked(model, pipeline, carried))


def rebuild_forward(compiled: Compiled, forward: Any) -> None:
    """Put back what had replaced ``compiled.forward``."""
    compiled.forward = forward


@overload
def compile(
    *,
    transforms: registry.Transforms = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    dump_dir: DumpDir = None,
    methods: Iterable[str] = (),
) -> Callable[[Callable[..., Any]], Compiled]: ...


@overload
def compile(
    model: Callable[..., Any],
    transforms: registry.Transforms = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    dump_dir: DumpDir = None,
    methods: Iterable[str] = (),
) -> Compiled: ...


def compile(
    model: Callable[..., Any] = _NO_MODEL,
    transforms: registry.Transforms = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    dump_dir: DumpDir = None,
    methods: Iterable[str] = (),
) -> Compiled | Callable[[Callable[..., Any]], Compiled]:
    """Compile a module or a function. Nothing is traced before the first call.

    Also a decorator, with or without keyword arguments.

    Args:
        model: the module or function. It is not changed.
        transforms: passes, as objects or registered names. By default ``ShareRepeats``,
            ``Inductor`` and ``CUDAGraphRunner``.
        dynamic: True traces all sizes as dynamic, False none, None those that are seen to change.
        fullgraph: make a graph break an error.
        dump_dir: a folder for each graph before and after each pass.
        methods: names of other methods that call submodules, such as ``training_step``, to compile.
    """
    if model is _NO_MODEL:
        options: Any = {"dynamic": dynamic, "fullgraph": fullgraph, "dump_dir": dump_dir}
        return lambda model: compile(model, transforms, methods=methods, **options)
    if isinstance(model, type):
        raise QuiltError(f"tq.compile got the class {model.__name__}. Pass {model.__name__}(...).")
    if not callable(model):
        raise QuiltError(
            f"tq.compile takes a torch.nn.Module or a function, not {type(model).__name__}. "
            "Pass the model first; as a decorator, write @tq.compile(transforms=[...])."
        )
    if dynamic is not None and not isinstance(dynamic, bool):
        raise QuiltError(f"dynamic={dynamic!r} is not understood. Use True, False or None.")
    model = model.original if isinstance(model, Compiled) else model
    names = checked_names(model, methods, vars(Compiled))
    backend = Backend(registry.pipeline_of(transforms), observers(dump_dir))
    tracer = Tracer(model, backend, dynamic=dynamic, fullgraph=fullgraph, methods=names)
    return wrap(Dispatcher(tracer))
