"""Dynamic sizes: the nodes behind ``SymInt``, and the making of their symbols."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torchquilt._compat import lazy_names
from torchquilt._compat.dynamo import replaced

if TYPE_CHECKING:
    from torch._subclasses import fake_tensor as fake_tensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode as get_proxy_mode
    from torch.fx.experimental.sym_node import SymNode as SymNode
    from torch.fx.experimental.symbolic_shapes import DimDynamic as DimDynamic

_find = lazy_names(globals())

#: The operations whose result depends on nothing but their two integers.
_ARITHMETIC = ("_add", "_sub", "_mul", "_eq", "_ne", "_lt", "_le", "_gt", "_ge")
_INDEX = re.compile(r"\['?\d+'?\]")


def __getattr__(name: str) -> Any:
    return _find(name)


@contextlib.contextmanager
def arithmetic_remembered() -> Iterator[None]:
    """Work out each sum, product, comparison and text of dynamic sizes once.

    Every fake tensor computes its extent and its contiguity anew, so nearly all are repeats.
    """
    kind, is_recorded = _find("SymNode"), _find("get_proxy_mode")

    def remembering(compute: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        results: dict[Any, dict[str, Any]] = {}

        def operate(a: Any, b: Any) -> Any:
            are_known = type(b) is kind and type(a._hint) is int and type(b._hint) is int
            if not are_known or a.fx_node or a.shape_env is None or is_recorded():
                return compute(a, b)
            # A new replacement may simplify the result. One that changes does so when it is read.
            key = a.shape_env, len(a.shape_env.replacements), a._expr, b._expr, a._hint, b._hint
            if (members := results.get(key)) is None:
                members = results[key] = dict(vars(compute(a, b)))
            result = object.__new__(kind)  # a tracer tells nodes apart by their identity
            result.__dict__ = members.copy()
            return result

        return operate

    text = functools.lru_cache(maxsize=None, typed=True)(format)
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(kind, "str", lambda node: text(node.expr)))
        for name in _ARITHMETIC:
            stack.enter_context(replaced(kind, name, remembering(getattr(kind, name))))
        yield


def symbols_shared(shape_env: Any) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, a size of ``layers[3].keys`` takes the symbol of an equal one in ``layers[0]``.

    torch guards the two to stay equal, as it does the sizes that it takes for equal by itself.
    """
    create, kinds = shape_env.create_symbol, _find("DimDynamic")

    def create_symbol(
        val: Any,
        source: Any,
        dynamic_dim: Any = kinds.DUCK,
        constraint_dim: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        is_free = dynamic_dim is kinds.DYNAMIC and type(val) is int and shape_env.duck_shape
        if (
            not is_free
            or source.is_ephemeral()
            or (symbol := _like(shape_env, val, source)) is None
        ):
            return create(val, source, dynamic_dim, constraint_dim, *args, **options)
        with replaced(shape_env, "val_to_var", {val: symbol}):
            return create(val, source, kinds.DUCK, None, *args, **options)

    return replaced(shape_env, "create_symbol", create_symbol)


def _like(shape_env: Any, size: int, source: Any) -> Any:
    """The symbol of an equal size whose source differs only in an index."""

    def pattern(each: Any) -> Any:
        return _INDEX.sub("[]", each.name), getattr(each, "idx", None)

    values = vars(shape_env).get("backed_var_to_val") or vars(shape_env).get("var_to_val", {})
    for symbol, sources in shape_env.var_to_sources.items():
        if sources and values.get(symbol) == size and pattern(sources[0]) == pattern(source):
            return symbol
    return None
