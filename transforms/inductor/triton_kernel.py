"""One Triton kernel of a region: built by Inductor, and stored with its binaries."""

from __future__ import annotations

import base64
import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchquilt._compat import inductor


@dataclasses.dataclass(frozen=True, eq=False)
class TritonKernel:
    """A kernel that is ready to launch.

    Attributes:
        function: its name in ``source``.
        source: the Python module that defines it.
        tuner: Inductor's object that holds a binary for each block size, and launches the fastest.
    """

    function: str
    source: str
    tuner: Any

    @classmethod
    def build(cls, function: str, source: str) -> Callable[[], TritonKernel]:
        """Start compiling, in Inductor's workers if it has any. The result waits for the end."""
        started = inductor.AsyncCompile().triton(function, source)
        is_pending = isinstance(started, inductor.CodeCacheFuture)
        return lambda: cls(function, source, started.result() if is_pending else started)

    def to_data(self) -> dict[str, Any]:
        """JSON values. Once the kernel has run, they hold only the block size that won."""
        stored = self._with_binaries()
        binaries = stored and base64.b64encode(pickle.dumps(stored)).decode()
        return {"function": self.function, "source": self.source, "binaries": binaries}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> TritonKernel:
        """Undoes ``to_data``. It compiles only a kernel that was stored without binaries."""
        function, source = data["function"], data["source"]
        if not data["binaries"]:
            return cls.build(function, source)()
        tuner = pickle.loads(base64.b64decode(data["binaries"]))
        tuner.restore_after_unpickle(None)
        tuner.precompile(reload_kernel=functools.partial(inductor.triton_kernel, function, source))
        return cls(function, source, tuner)

    def _with_binaries(self) -> Any:
        """A tuner that pickles. None if only Triton can launch the kernel, as with a user's own."""
        if not self.tuner.is_statically_launchable():
            return None
        # The tuner may be running in another thread, so only copies are changed.
        stored = object.__new__(type(self.tuner))
        vars(stored).update(vars(self.tuner), fn=copy.copy(self.tuner.fn))
        in_use = [launcher.config for launcher in stored.launchers]
        stored.compile_results = [
            _with_binary(each)
            for each in stored.compile_results
            if not in_use or each.config in in_use
        ]
        stored.prepare_for_pickle()
        stored.fn.device_caches = {}  # it refers to the function that was copied
        # These name this machine's folders, or would compile further block sizes at each load.
        vars(stored).update(save_cache_hook=None, _reload_kernel=None, _could_rblock_scale=False)
        stored.inductor_meta = {**stored.inductor_meta, "dynamic_scale_rblock": False}
        return stored if stored.compile_results and all(stored.compile_results) else None


def _with_binary(result: Any) -> Any:
    """A copy of one compiled block size, with the binary that Inductor drops once it is loaded."""
    result = copy.copy(result)
    kernel = result.kernel = copy.copy(result.kernel)
    folder = inductor.triton_cache_dir(result.compile_meta.get("device", 0))
    path = Path(folder, inductor.triton_folder_name(kernel.hash), f"{kernel.name}.cubin")
    if not path.exists():
        return None
    kernel.cubin_raw = path.read_bytes()
    return result
