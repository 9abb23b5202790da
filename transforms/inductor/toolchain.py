"""Build one translation unit with Inductor's compiler, flags and precompiled header."""

import shlex
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

from torchquilt._compat import inductor
from torchquilt.regions.scope import log

_HEADER = "torch/csrc/inductor/cpp_prefix.h"
# The kernels are vectorised and tiled already, so most of -O3 and all debug records only cost time.
_CHEAPER = ("-O2", "-g0", "-w", "-pipe")


class BuildFailed(Exception):
    """The C++ compiler refused the generated code."""


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor would use exists. Runs nothing."""
    names = inductor.config.cpp.cxx
    return any(
        name and shutil.which(name) for name in ([names] if isinstance(names, str) else names)
    )


class Toolchain:
    """Make it where Inductor's options are in force. ``build`` may then run on any thread."""

    def __init__(self) -> None:
        # Inductor would compile a vector program per instruction set that the CPU reports. A
        # compiler that lacks one fails on the real kernels too, and that is handled.
        asked = inductor.config.cpp.vec_isa_ok
        with inductor.config.patch({"cpp.vec_isa_ok": True if asked is None else asked}):
            isa = inductor.pick_vec_isa()
        # These are the settings of Inductor's own kernels, so that the header is built once.
        self._settings: dict[str, Any] = {
            "include_pytorch": False,
            "shared": True,
            "device_type": "cpu",
            "extra_flags": (),
            "use_relative_path": False,
            "vec_isa": isa,
        }
        options = inductor.CppOptions(**self._settings)
        self._identity = inductor.CppBuilder("o", "i", options).get_command_line()
        command = inductor.CppBuilder("kernels", "kernels.cpp", options).get_command_line()
        self._command = [*shlex.split(command), *_CHEAPER]
        if shutil.which("ld.gold"):  # it reads libtorch's symbols several times as fast
            self._command.append("-fuse-ld=gold")
        self._precompiles = inductor.config.cpp_cache_precompile_headers and shutil.which("openssl")
        self._precompile = inductor.precompile_header
        self._refused = inductor.CppCompileError
        self._lock = threading.Lock()

    def header_flags(self) -> list[str]:
        """Flags that include the precompiled header. The first call on a machine builds it."""
        with self._lock:
            if not self._precompiles:
                return []
            try:
                header = self._precompile(
                    _HEADER, self._identity, min_optimize=False, **self._settings
                )
            # Its folder may be full, and Inductor does not quote paths that have spaces or quotes.
            except (self._refused, OSError, ValueError) as error:
                log.info("kernels are built more slowly, with no precompiled header: %s", error)
                self._precompiles = False
                return []
        return ["-include", header]

    def build(self, cpp: str) -> bytes:
        """The shared library of ``cpp``."""
        command = [*self._command, *self.header_flags()]
        with tempfile.TemporaryDirectory(prefix="torchquilt-") as folder:
            Path(folder, "kernels.cpp").write_text(cpp, encoding="utf-8")
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise BuildFailed(errors[0] if errors else f"{command[0]} exited {done.returncode}")
            return Path(folder, "kernels.so").read_bytes()
