"""Make a compiled model from a saved file."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from torchquilt.artifact import archive
from torchquilt.artifact.loading import restore
from torchquilt.compiled import Compiled, wrap
from torchquilt.errors import ArtifactError, QuiltWarning
from torchquilt.front.signatures import OnMiss, is_strict


def load(
    path: archive.Source,
    *,
    model: Callable[..., Any] | None = None,
    on_miss: OnMiss = "raise",
    mmap: bool = False,
) -> Compiled:
    """Load what ``Compiled.save`` wrote. This runs code from the file, so trust its source.

    On another torch, Python, CPU or GPU it warns, and the model is compiled again as it is called.

    Args:
        path: a path, a binary file, or the file's bytes.
        model: the model to run, with its own weights. Needed if it was saved with weights=False.
        on_miss: for a call that no saved signature accepts, ``"raise"`` a ``GuardError``, or
            ``"compile"`` it. With ``"compile"``, changed source is traced again too.
        mmap: use the file's pages as the CPU weights, with no copy, as ``torch.load`` can. The
            file must then not be overwritten in place while the model lives.
    """
    strict = is_strict(on_miss)
    model = model.original if isinstance(model, Compiled) else model
    if model is not None and (isinstance(model, type) or not callable(model)):
        raise ArtifactError(f"model= takes a module or a function, not {type(model).__name__}.")
    dispatcher, reason = restore(path, model, strict=strict, mapped=bool(mmap))
    if reason is not None:
        warnings.warn(
            f"The saved code is not used, because {reason}. The model is rebuilt: it is traced "
            "and compiled again as it is called. Save it again here to avoid that.",
            QuiltWarning,
            stacklevel=2,
        )
    return wrap(dispatcher)
