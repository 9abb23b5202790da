"""Compile distinct regions: each is built in the background while the next is lowered."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torchquilt._compat import inductor
from torchquilt.errors import QuiltError
from torchquilt.regions.canonical import canonical, digest
from torchquilt.regions.region import Region
from torchquilt.regions.scope import Scope, log
from torchquilt.transforms.inductor.cache import DiskCache, own_code
from torchquilt.transforms.inductor.code import CompiledRegion, host_features, supplied
from torchquilt.transforms.inductor.general import InductorCallable
from torchquilt.transforms.inductor.layouts import layouts_of
from torchquilt.transforms.inductor.lower import lower
from torchquilt.transforms.inductor.source import split
from torchquilt.transforms.inductor.toolchain import Toolchain
from torchquilt.transforms.transform import Stage

Code = CompiledRegion | InductorCallable
#: Options under which Inductor generates something other than a Python wrapper of C++ kernels.
_GENERAL = ("cpp_wrapper", "fx_wrapper", "freezing", "max_autotune", "max_autotune_gemm")
_MAX_BUILDS = 8


def devices_of(region: Region) -> set[str]:
    """The types of the devices that ``region`` touches."""
    values = (each.meta.get("val") for n in region.nodes for each in (n, *n.all_input_nodes))
    return {value.device.type for value in values if isinstance(value, torch.Tensor)}


def surroundings(options: Mapping[str, Any]) -> str:
    """A hash of everything besides the region that decides what Inductor generates."""
    return digest(
        canonical(
            [
                sorted(options.items()),
                inductor.config.save_config_portable(),
                torch.get_num_threads(),
                torch.get_default_dtype(),
                torch.are_deterministic_algorithms_enabled(),
                torch.backends.mkldnn.enabled,
                os.environ.get("ATEN_CPU_CAPABILITY"),
            ]
        )
    )


class Batch:
    """One round of compiling, with ``options`` for Inductor."""

    def __init__(self, scope: Scope, options: Mapping[str, Any], context: str) -> None:
        self._scope = scope
        self._options = options
        self._disk = DiskCache()
        self._toolchain: Toolchain | None = None
        passes = [p for p in scope.state.get("pipeline", ()) if p.stage <= Stage.COMPILE]
        self._context = digest(canonical([context, passes, own_code(), host_features()]))

    def run(self, regions: Sequence[Region]) -> Iterator[tuple[Region, Code | Exception, bool]]:
        """Each region, with its code or what went wrong, and whether that came from the disk."""
        waiting = []
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_BUILDS), "torchquilt") as pool:
            # The largest first: its build then has the most lowering to hide behind.
            for region in sorted(regions, key=lambda each: -len(each.nodes)):
                if (stored := self._load(region)) is not None:
                    yield region, stored, True
                    continue
                self._scope.stats.compiled_regions += 1
                started = _attempt(self._start, region, pool)
                if isinstance(started, Exception):
                    yield region, started, False
                else:
                    waiting.append((region, started))
            for region, finish in waiting:
                yield region, _attempt(finish), False

    def _is_plain_cpu(self, region: Region) -> bool:
        general = any(self._options.get(n, getattr(inductor.config, n, False)) for n in _GENERAL)
        return sys.platform == "linux" and not general and devices_of(region) <= {"cpu"}

    def _key(self, region: Region) -> str | None:
        """None for a dynamic region: its code is valid under guards that only its graph has."""
        if region.is_dynamic or inductor.config.force_disable_caches:
            return None
        return "\n".join([self._context, *region.structure])

    def _load(self, region: Region) -> CompiledRegion | None:
        data = (key := self._key(region)) and self._disk.get(key)
        try:
            return CompiledRegion.from_data(data) if data else None
        except QuiltError as error:
            log.info("the cached code of %s is compiled again: %s", region.name, error)
            return None

    def _start(self, region: Region, pool: ThreadPoolExecutor) -> Callable[[], Code]:
        if not self._is_plain_cpu(region):
            compiled = InductorCallable(region, self._options)
            return lambda: compiled
        if self._toolchain is None:
            with inductor.config.patch(dict(self._options)):
                self._toolchain = Toolchain()
            pool.submit(self._toolchain.header_flags)
        module, constants = lower(region, self._options)
        sources = split(module, {*supplied(), *constants})
        build = pool.submit(self._toolchain.build, sources.cpp) if sources.kernels else None

        def finish() -> CompiledRegion:
            library = build.result() if build else b""
            code = CompiledRegion(*sources, library, constants, layouts_of(region.inputs))
            if key := self._key(region):
                self._disk.put(key, code.to_data())
            return code

        return finish


def _attempt(step: Callable[..., Any], *args: Any) -> Any:
    """Inductor fails with errors of every type. The caller reports this one, and runs ATen ops."""
    try:
        return step(*args)
    except Exception as error:
        log.debug("Inductor failed", exc_info=True)
        return error
