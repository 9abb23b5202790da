"""Start compiling regions that are expected, before their program exists."""

from collections.abc import Sequence

from torchquilt._compat import core, dynamo
from torchquilt.regions.region import Region
from torchquilt.regions.repeats.modules import works
from torchquilt.regions.scope import Scope
from torchquilt.runners.cpu.library import library
from torchquilt.transforms.inductor.batch import Batch, devices_of
from torchquilt.transforms.inductor.safety import why_unsafe
from torchquilt.transforms.inductor.surroundings import surroundings
from torchquilt.transforms.inductor.toolchain import has_compiler
from torchquilt.transforms.inductor.transform import Inductor


def start_early(
    compiler: Inductor, scope: Scope, now: Sequence[Region], later: Sequence[Region]
) -> None:
    """Start on ``now``. ``later`` are started when the compiler would otherwise only wait."""
    now, later = ([each for each in group if _is_wanted(each)] for group in (now, later))
    if now and has_compiler():
        library.prepare()
        with core.unset_fake_temporarily(), dynamo.lazy_graph_modules(False):
            Batch(scope, compiler.settings, surroundings(compiler.settings)).expect(now, later)


def _is_wanted(region: Region) -> bool:
    """On a GPU, the cuts between blocks move. Dynamic sizes would be guarded for a mere guess."""
    is_plain = devices_of(region) == {"cpu"} and not region.is_dynamic
    return is_plain and any(map(works, region.nodes)) and not why_unsafe(region)
