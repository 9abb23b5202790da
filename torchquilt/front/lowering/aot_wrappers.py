"""What AOTAutograd puts around a graph's compiled code, noted so that it can be put on again."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt._compat import autograd, dynamo, saving
from torchquilt._compat.lock import compile_lock
from torchquilt.front.lowering.backward import Backward, Boxed

#: torch's last step in lowering a graph, without and with a backward.
_MAKERS = ("_aot_stage2c_make_inference_function", "_aot_stage2c_make_autograd_function")
#: Their arguments, and fields of their config, that matter only while compiling.
_SPENT = ("bw_compiler", "lazy_backward_info", "try_save_cache_entry", "entry", "compiled_bw_func")
_SPENT_CONFIG = (
    *("fw_compiler", "bw_compiler", "inference_compiler", "partition_fn", "decompositions"),
    "aot_autograd_arg_pos_to_source",
)
_COMPILED = ("compiled_fw", "compiled_fw_func")
_BACKWARD = "compiled_bw_func"


@dataclass
class Runtime:
    """One call of a maker. Its arguments are torch's own types, and pickle within one release."""

    maker: str
    arguments: dict[str, Any]
    autocast: bool
    #: torch's record of a backward that is still to be compiled.
    pending: Any = None

    def around(self, forward: Boxed, saved: int, backward: Backward) -> Callable[..., Any]:
        """The callable for the whole graph, with its mutations, views, subclasses and gradient.

        The last ``saved`` results of ``forward`` are for the backward.
        """
        given = self.arguments
        config, metadata = given["aot_config"], given["fw_metadata"]
        wrappers = [saving.EffectTokensWrapper()]
        if any(hasattr(each, "attrs") for each in metadata.subclass_fw_graph_out_meta):
            # It asks only whether there is a description of subclasses.
            wrappers.append(autograd.SubclassWrapper(False, None, True, saved or None))
        for wrapper in wrappers:
            forward = wrapper.post_compile(forward, config, runtime_metadata=metadata)
        given = {name: forward if name in _COMPILED else value for name, value in given.items()}
        with torch.autocast("cpu", enabled=self.autocast):
            made = _make(getattr(saving.graph_compile, self.maker), given, backward)[0]
        return lambda *inputs: made(list(inputs))

    @contextlib.contextmanager
    def compiling_backward(self) -> Iterator[torch.fx.GraphModule]:
        """The backward's graph, in the state in which torch would compile it on first use."""
        with (
            compile_lock(),
            autograd.tracing(self.pending.saved_context),
            dynamo.compile_context(self.pending.saved_compile_context),
            dynamo.utils.get_metrics_context(),
            saving.DisableAutocast(),
            torch.no_grad(),
        ):
            yield self.pending.bw_module


def _make(maker: Callable[..., Any], given: dict[str, Any], backward: Backward) -> Any:
    """Call a maker with our backward, which torch would otherwise compile without its lock."""
    if _BACKWARD not in given:
        return maker(**given)
    made = maker(**{**given, _BACKWARD: backward.boxed()})
    functions = reversed(torch.autograd.Function.__subclasses__())
    backward.watch(next(f for f in functions if vars(f).get("metadata") is given["fw_metadata"]))
    return made


@contextlib.contextmanager
def noting(note: Callable[[Runtime], None], backward: Backward) -> Iterator[None]:
    """Tell ``note`` of each graph that AOTAutograd finishes. An outer graph finishes last."""

    def make(name: str, maker: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(maker).bind(*args, **kwargs).arguments
        kept = {k: None if k in _SPENT or k in _COMPILED else v for k, v in given.items()}
        config = given["aot_config"]
        spent = {field: None for field in _SPENT_CONFIG if hasattr(config, field)}
        kept["aot_config"] = dataclasses.replace(config, **spent)
        if "flat_args" in kept:
            kept["flat_args"] = []
        note(Runtime(name, kept, saving.any_autocast(), given.get("lazy_backward_info")))
        return _make(maker, given, backward)

    with contextlib.ExitStack() as stack:
        stack.enter_context(compile_lock())
        for name in _MAKERS:
            maker = getattr(saving.graph_compile, name, None)
            if maker is not None:
                noted = functools.wraps(maker)(functools.partial(make, name, maker))
                stack.enter_context(dynamo.replaced(saving.graph_compile, name, noted))
        yield
