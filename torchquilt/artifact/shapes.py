"""The traced value of a node as JSON, and a fake one again: shapes, dtypes and dynamic sizes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchquilt._compat import core, saving
from torchquilt.regions.symbols import SYMBOLIC

_SCALARS = {"SymInt": int, "SymFloat": float, "SymBool": bool}


def outline(value: Any, symbols: dict[str, Any]) -> Any:
    """``value`` as JSON. ``symbols`` gets the size at which each of its symbols was traced."""
    if isinstance(value, SYMBOLIC):
        expr, env = value.node.expr, value.node.shape_env
        for symbol in expr.free_symbols:
            hint = env.backed_var_to_val.get(symbol)
            symbols[saving.sympy.srepr(symbol)] = int(hint) if hint and hint.is_Integer else None
        return {"symbolic": [type(value).__name__, saving.sympy.srepr(expr)]}
    if isinstance(value, tuple | list):
        return [outline(item, symbols) for item in value]
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        sizes = outline([value.shape, value.stride()], symbols)
        return {"tensor": [str(value.dtype).removeprefix("torch."), str(value.device), *sizes]}
    return value if type(value) in (bool, int, float) else None


class Fakes:
    """Makes the values of one graph."""

    def __init__(self, symbols: dict[str, int | None]) -> None:
        self._env = env = saving.ShapeEnv()
        self._mode = core.FakeTensorMode(shape_env=env)
        for text, hint in symbols.items():
            symbol = _expression(text)
            env.var_to_range[symbol] = saving.ValueRanges.unknown_int()
            if not symbol.is_integer:
                env.var_to_range[symbol] = saving.ValueRanges.unknown()
            elif hint is not None:
                env.add_backed_var_to_val(symbol, hint)
                if hint >= 2:
                    env.var_to_range[symbol] = saving.ValueRanges(2, saving.int_oo)

    def __call__(self, data: Any) -> Any:
        match data:
            case list():
                return tuple(map(self, data))
            case {"symbolic": [kind, text]}:
                expr, scalar = _expression(text), _SCALARS[kind]
                known = expr.xreplace(self._env.backed_var_to_val)
                hint = None if getattr(known, "free_symbols", None) else scalar(known)
                return getattr(torch, kind)(saving.SymNode(expr, self._env, scalar, hint))
            case {"tensor": [dtype, device, shape, strides]}:
                with self._env.suppress_guards():
                    meta = torch.empty_strided(
                        self(shape), self(strides), dtype=getattr(torch, dtype), device="meta"
                    )
                    return core.FakeTensor(self._mode, meta, torch.device(device))
        return data


@functools.lru_cache(maxsize=4096)
def _expression(text: str) -> Any:
    return eval(text, {**vars(saving.sympy), **vars(saving.size_functions)})
