"""Compile a region with Inductor's own entry point: for what ``lower`` does not cover."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchquilt._compat import inductor
from torchquilt.regions.region import Region
from torchquilt.transforms.inductor.layouts import conform, layouts_of
from torchquilt.transforms.inductor.tracing import alone, settings_for
from torchquilt.transforms.inductor.writes import with_reads_copied


class InductorCallable:
    """What ``compile_fx`` returned, held to the traced strides. It lives in this process only."""

    def __init__(self, region: Region, options: Mapping[str, Any]) -> None:
        self._inputs, self._outputs = layouts_of(region.inputs), layouts_of(region.outputs)
        self.code: str | None = None
        settings = settings_for(region, options)
        own = with_reads_copied(region.graph_module)
        with (
            alone(region, settings) as (_, inputs),
            # That cache would skip the step at which the source is seen.
            inductor.autograd_config.patch(enable_autograd_cache=False),
        ):
            self._call: Callable[..., Sequence[Any]] = inductor.compile_fx(
                own, inputs, inner_compile=self._compile
            )

    def __call__(self, *args: Any) -> Sequence[Any]:
        return conform(self._call(*conform(args, self._inputs)), self._outputs)

    def _compile(self, *args: Any, **kwargs: Any) -> Any:
        compiled = inductor.compile_fx_inner(*args, **kwargs)
        self.code = getattr(compiled, "source_code", None)
        return compiled
