"""The model itself: its pickle, and the outline that another model must match to stand in."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
import types
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torchquilt._compat.fields import TENSOR_HOOKS
from torchquilt.artifact.pickles import UNPICKLABLE, Pickler, Unpickler
from torchquilt.artifact.script import MAIN, stand_in
from torchquilt.artifact.weights import Tensors
from torchquilt.errors import ArtifactError
from torchquilt.guards import libraries
from torchquilt.regions.canonical import dotted_name


def module_in(model: Any) -> torch.nn.Module | None:
    """The module that ``model`` is, or is a method of."""
    owner = model.__self__ if inspect.ismethod(model) else model
    return owner if isinstance(owner, torch.nn.Module) else None


def name_of_model(value: Any) -> str:
    """The name of a function or class, or of an object's class."""
    named = value if inspect.isroutine(value) or isinstance(value, type) else type(value)
    return dotted_name(named).replace("__mp_main__", MAIN)


def named_tensors(model: Any) -> dict[str, torch.Tensor]:
    """The parameters and all buffers, tied ones under each of their names."""
    if (module := module_in(model)) is None:
        return {}
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, module.named_buffers(remove_duplicate=False)))


def hooked(model: Any, stored: Tensors) -> list[str]:
    """The names of the tensors that have gradient hooks, which no pickle of a tensor holds."""

    def has_hooks(tensor: torch.Tensor) -> bool:
        tables = (getattr(tensor, table) or {} for table in TENSOR_HOOKS)
        hooks = (hook for table in tables for hook in table.values())
        # That is the mark of torch.utils.hooks.unserializable_hook.
        return any(not hasattr(hook, "__torch_unserializable__") for hook in hooks)

    tensors = named_tensors(model) | stored.by_key
    return [name for name, tensor in tensors.items() if has_hooks(tensor)]


def outline(model: Any) -> dict[str, str]:
    """What stands at each path of the module tree."""
    found = {"": name_of_model(model)}
    if (module := module_in(model)) is not None:
        for path, each in module.named_modules(remove_duplicate=False):
            cls: Any = type(each)
            heir = next(base for base in cls.__mro__ if "forward" in vars(base))
            inherited = "" if heir is cls else f" with the forward of {heir.__name__}"
            found.setdefault(path or "the module", name_of_model(cls) + inherited)
    first: dict[int, str] = {}
    for name, tensor in named_tensors(model).items():
        kind = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        tied = first.setdefault(id(tensor), name)
        found[name] = kind if tied == name else f"{kind}, tied to {tied}"
    return found


def first_difference(saved: Mapping[str, str], model: Any) -> str | None:
    """Where ``model`` first differs from the outline ``saved``."""
    given = outline(model)
    pairs = itertools.zip_longest(saved, given)
    for path in dict.fromkeys(path for pair in pairs for path in pair if path is not None):
        if saved.get(path) != given.get(path):
            was, now = saved.get(path, "absent"), given.get(path, "absent")
            return f"{path or 'the model'} is {was} in the file, but {now} in the model"
    return None


def pickled(
    model: Any, script: types.ModuleType, left_out: Collection[str] = ()
) -> tuple[bytes, Tensors, dict[str, Any]]:
    """The model's pickle, its tensors, and what it needs of the script that is running."""
    for by_value in (True, False):
        tensors = Tensors(named_tensors(model), left_out)
        pickler = Pickler(tensors, script, by_value=by_value)
        try:
            data = pickler.dumps(model)
        except UNPICKLABLE as error:
            if by_value and pickler.script_names:
                continue  # the script's own globals may be what cannot be stored
            raise ArtifactError(
                f"The model cannot be saved, because it cannot be pickled: {error}. Save it with "
                "weights=False, and pass it to tq.load as model=."
            ) from error
        break
    names = sorted({name.partition(".")[0] for name in pickler.script_names})
    return (
        data,
        tensors,
        {
            "file": _file_of(script),
            "names": names,
            "globals": sorted(pickler.script_globals),
            "by_value": by_value and bool(names or pickler.holds_script_code),
        },
    )


def unpickled(
    data: bytes, tensors: Mapping[str, torch.Tensor], needs: Mapping[str, Any]
) -> tuple[Any, types.ModuleType]:
    """The model, and the module that stands for the saving process's ``__main__``.

    That is this process's own if it defines the same things, and a new one otherwise.
    """
    script = sys.modules[MAIN]
    related = needs["names"] or needs["file"] == _file_of(script)
    same = related and all(name in vars(script) for name in (*needs["names"], *needs["globals"]))
    if needs["by_value"] and not same:
        script = stand_in()
    with torch.inference_mode(False):
        model = Unpickler(data, tensors, script).load()
    libraries.register(module_in(model))
    return model, script


def _file_of(script: types.ModuleType) -> str:
    return str(getattr(script, "__file__", f"{script.__name__} of process {os.getpid()}"))
