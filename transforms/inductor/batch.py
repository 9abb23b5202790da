"""Compile distinct regions: each is built in the background while the next is lowered."""

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from torchquilt._compat import core, inductor
from torchquilt.errors import QuiltError
from torchquilt.regions.canonical import canonical, digest
from torchquilt.regions.region import Region
from torchquilt.regions.scope import Scope, log
from torchquilt.regions.symbols import depends_on_data
from torchquilt.transforms.inductor.cache import DiskCache, own_code
from torchquilt.transforms.inductor.code import (
    CompiledRegion,
    features_of,
    host_features,
    supplied,
)
from torchquilt.transforms.inductor.general import InductorCallable
from torchquilt.transforms.inductor.gpu import GpuCode, gpu_inputs, gpu_kinds
from torchquilt.transforms.inductor.layouts import layouts_of
from torchquilt.transforms.inductor.lower import lower
from torchquilt.transforms.inductor.sizes import Assumptions, sizes_of
from torchquilt.transforms.inductor.source import split
from torchquilt.transforms.inductor.surroundings import Surroundings
from torchquilt.transforms.inductor.toolchain import Toolchain
from torchquilt.transforms.inductor.triton_kernel import TritonKernel
from torchquilt.transforms.toolkit.transform import Stage

Code = CompiledRegion | InductorCallable
#: Options under which Inductor generates something other than a Python wrapper of plain kernels.
_GENERAL = ("cpp_wrapper", "fx_wrapper", "freezing", "max_autotune", "max_autotune_gemm")
#: Parts of the names of ops that hold code which a region's structure does not describe.
_HOLD_CODE = ("triton_kernel_wrapper", "flex_attention")
_MAX_BUILDS = 8
_ASSUMED = "assumed"


def devices_of(region: Region) -> set[str]:
    """The types of the devices that ``region`` touches."""
    return {device.type for device in _devices(region)}


def _devices(region: Region) -> set[torch.device]:
    values = (each.meta.get("val") for n in region.nodes for each in (n, *n.all_input_nodes))
    return {value.device for value in values if isinstance(value, torch.Tensor)}


@dataclass
class _Expected:
    """The regions of one model that are compiled before they are asked for."""

    #: By ``Batch._identity``: what finishes one, or its error. None if it is on disk or was taken.
    started: dict[Hashable, Callable[[], Code] | Exception | None] = field(default_factory=dict)
    later: Sequence[Region] = ()


class Batch:
    """One round of compiling, with ``options`` for Inductor."""

    def __init__(self, scope: Scope, options: Mapping[str, Any], context: Surroundings) -> None:
        self._scope = scope
        self._options = options
        self._disk = DiskCache()
        self._is_portable = context.is_portable
        self._toolchain: Toolchain | None = None
        #: A dynamic region's code is valid only under these, so they are stored with it.
        self._assumptions: dict[Region, Assumptions] = {}
        passes = [p for p in scope.state.get("pipeline", ()) if p.stage <= Stage.COMPILE]
        self._context = digest(canonical([context.digest, passes, own_code(), host_features()]))
        self._expected = scope.state.setdefault(_Expected, _Expected())

    def expect(self, now: Sequence[Region], later: Sequence[Region] = ()) -> None:
        """Start on ``now``, for a later ``run`` that meets equal regions. It starts ``later``."""
        started, self._expected.later = self._expected.started, later
        pool = _pool()
        for region in now:
            if (identity := self._identity(region)) not in started and self._is_plain(region):
                is_stored = self._load(region) is not None
                started[identity] = None if is_stored else _attempt(self._start, region, pool)
        pool.shutdown(wait=False)

    def run(self, regions: Sequence[Region]) -> Iterator[tuple[Region, Code | Exception, bool]]:
        """Each region, with its code or what went wrong, and whether that came from the disk."""
        waiting = []
        sized = (r for r in regions if r.is_dynamic and not any(map(depends_on_data, r.nodes)))
        self._assumptions = {region: Assumptions(region) for region in sized if sizes_of(region)}
        with _pool() as pool:
            # The largest first: its build then has the most lowering to hide behind.
            for region in sorted(regions, key=lambda each: -len(each.nodes)):
                early = self._expected.started.get(identity := self._identity(region))
                self._expected.started[identity] = None
                if not early and (stored := self._load(region)) is not None:
                    yield region, stored, True
                    continue
                self._scope.stats.compiled_regions += 1
                started = early or _attempt(self._start, region, pool)
                if isinstance(started, Exception):
                    yield region, started, False
                else:
                    waiting.append((region, started))
            self.expect(self._expected.later if waiting else ())
            for region, finish in waiting:
                yield region, _attempt(finish), False

    def _identity(self, region: Region) -> Hashable:
        """A forked child must not wait for a build, whose thread it lacks."""
        return os.getpid(), self._context, region.structure

    def _is_plain(self, region: Region) -> bool:
        """Whether its code is a Python wrapper of C++ and Triton kernels, which can be stored."""
        general = any(self._options.get(n, getattr(inductor.config, n, False)) for n in _GENERAL)
        if sys.platform != "linux" or general:
            return False
        if (devices := devices_of(region)) <= {"cpu"}:
            return True
        targets = (n.target for n in region.nodes if isinstance(n.target, core.HigherOrderOperator))
        holds_code = any(part in target.name() for target in targets for part in _HOLD_CODE)
        chooses = self._options.get("triton.multi_kernel", inductor.config.triton.multi_kernel)
        return devices <= {"cpu", "cuda"} and not (torch.version.hip or holds_code or chooses)

    def _key(self, region: Region) -> str | None:
        """None if its code is not kept."""
        is_described = not region.is_dynamic or region in self._assumptions
        if not is_described or inductor.config.force_disable_caches or not self._is_portable:
            return None
        ranges = [self._assumptions[region].ranges] if region.is_dynamic else []
        kinds = gpu_kinds(_devices(region)).values()
        return "\n".join([self._context, *kinds, *ranges, *region.structure])

    def _load(self, region: Region) -> CompiledRegion | None:
        data = (key := self._key(region)) and self._disk.get(key)
        if data and region.is_dynamic and not self._assumptions[region].adopt(data.pop(_ASSUMED)):
            return None
        try:
            return CompiledRegion.from_data(data) if data else None
        except QuiltError as error:
            log.info("the cached code of %s is compiled again: %s", region.name, error)
            return None

    def _start(self, region: Region, pool: ThreadPoolExecutor) -> Callable[[], Code]:
        if not self._is_plain(region):
            compiled = InductorCallable(region, self._options)
            return lambda: compiled
        kinds = gpu_kinds(_devices(region))
        if kinds:
            inductor.start_workers()
        else:
            self._prepared_toolchain(pool)
        module, constants = lower(region, self._options)
        wrapper, kernels, cpp, triton = split(module, {*supplied(), *constants})
        build = pool.submit(self._prepared_toolchain(pool).build, cpp) if kernels else None
        with inductor.config.patch(dict(self._options)):
            builds = {name: TritonKernel.build(*each) for name, each in triton.items()}

        def finish() -> CompiledRegion:
            library = build.result() if build else b""
            built = {name: wait() for name, wait in builds.items()}
            gpu = GpuCode(kinds, built, gpu_inputs(region)) if kinds else None
            features = features_of(library, gpu)
            layouts = layouts_of(region.inputs)
            code = CompiledRegion(wrapper, kernels, cpp, library, constants, layouts, features, gpu)
            if key := self._key(region):
                data = code.to_data()
                if assumptions := self._assumptions.get(region):
                    assumptions.settle()
                    data[_ASSUMED] = assumptions.to_text()
                self._disk.put(key, data)
            return code

        return finish

    def _prepared_toolchain(self, pool: ThreadPoolExecutor) -> Toolchain:
        if self._toolchain is None:
            with inductor.config.patch(dict(self._options)):
                self._toolchain = Toolchain()
            pool.submit(self._toolchain.header_flags)
        return self._toolchain


def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_BUILDS), "torchquilt")


def _attempt(step: Callable[..., Any], *args: Any) -> Any:
    """Inductor fails with errors of every type. The caller reports this one, and runs ATen ops."""
    try:
        return step(*args)
    except Exception as error:
        log.debug("Inductor failed", exc_info=True)
        return error
