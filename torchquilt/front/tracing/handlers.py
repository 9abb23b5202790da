"""Keep an op that can fail on its data out of the graph, where the model would catch its error.

A graph runs outside every ``try`` of the code that it was traced from.
"""

import builtins
import contextlib
import dis
import functools
import re
import types
from collections.abc import Iterator
from typing import Any

from torchquilt._compat import dynamo
from torchquilt.front.tracing.python_state import Objection

#: torch's ops that check the values of a tensor, and not only its shape.
_CHECKS_VALUES = re.compile(
    r"linalg_(?!.*(_ex|norm|cross|vecdot|multi_dot|matmul)$)|cholesky|p?inverse|svd|lu($|_)|lobpcg"
    r"|multinomial|bernoulli|poisson|normal|_?assert|embedding|one_hot|bincount|repeat_interleave"
    r"|index|gather|scatter|take|put|masked_scatter|max_unpool|searchsorted|histc|(nan)?quantile"
    r"|nll_loss|cross_entropy|ctc_loss|binary_cross_entropy$|multi(label)?_margin_loss"
    r"|floor_?div|remainder|f?mod$"
)
_OF_TORCH = ("torch", "_operator", "builtins", "math")
#: What those ops raise.
_ERRORS = (RuntimeError, IndexError)


@contextlib.contextmanager
def handlers_honoured(object_to: Objection) -> Iterator[None]:
    """For the length of one trace, under the compile lock."""
    add = dynamo.OutputGraph.create_proxy

    def create_proxy(output: Any, kind: str, target: Any, *rest: Any, **named: Any) -> Any:
        is_op = kind in ("call_function", "call_method")
        if is_op and _is_handled(tx := output.current_tx):
            name = str(getattr(target, "__name__", target))
            if _can_fail_on_data(name, target, rest[0] if rest else named.get("args", ())):
                object_to(tx, f"the model catches errors that {name} can raise")
        return add(output, kind, target, *rest, **named)

    with dynamo.replaced(dynamo.OutputGraph, "create_proxy", create_proxy):
        yield


def _can_fail_on_data(name: str, target: Any, args: Any) -> bool:
    if name in ("getitem", "setitem"):
        indices = args[1] if isinstance(args[1], tuple | list) else [args[1]]
        return any(hasattr(index, "node") for index in indices)
    home = getattr(target, "__module__", None) or "torch"
    if home.startswith("torch._ops."):
        known = home == "torch._ops.aten"
    else:
        known = home.partition(".")[0] in _OF_TORCH and "higher_order" not in home
    return not known or _CHECKS_VALUES.match(name) is not None


def _is_handled(tx: Any) -> bool:
    """Whether this frame, or one that it was called from, would catch an op's error now."""
    while tx is not None:
        offset = tx.current_instruction.offset
        if tx.f_code.co_exceptiontable and offset is not None:
            for name in _caught_at(tx.f_code, offset):
                # What is not a global, such as an attribute of a module, may be anything.
                if _catches(tx.f_globals.get(name, getattr(builtins, name, BaseException))):
                    return True
        tx = tx.parent
    return False


def _catches(kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(map(_catches, kind))
    if not isinstance(kind, type):
        return True
    related = issubclass(kind, _ERRORS) or any(issubclass(error, kind) for error in _ERRORS)
    return related and kind not in (NotImplementedError, RecursionError)


@functools.lru_cache(maxsize=4096)
def _caught_at(code: types.CodeType, offset: int) -> frozenset[str]:
    """The names in the ``except`` clauses around an instruction."""
    entries, instructions = _handlers_of(code)
    names: set[str] = set()
    for _ in entries:  # a handler lies in the range of the next one out
        entry = next((each for each in entries if each.start <= offset < each.end), None)
        if entry is None:
            break
        offset = entry.target
        names.update(_clauses(instructions, offset, "suppress" in code.co_names))
    return frozenset(names)


@functools.lru_cache(maxsize=256)
def _handlers_of(code: types.CodeType) -> tuple[list[Any], list[dis.Instruction]]:
    bytecode: Any = dis.Bytecode(code)
    return bytecode.exception_entries, [i for i in bytecode if i.opname != "EXTENDED_ARG"]


def _clauses(instructions: list[dis.Instruction], offset: int, suppresses: bool) -> Iterator[str]:
    """The names that the handler at ``offset`` tests for. ``finally`` tests for none.

    Nor does ``with``, unless the function ``suppresses`` errors with ``contextlib``.
    """
    rest = iter([each for each in instructions if each.offset >= offset])
    if next(rest).opname != "PUSH_EXC_INFO":
        return
    while True:
        loads = []
        for following in rest:
            if not following.opname.startswith(("LOAD_", "BUILD_TUPLE", "NOP", "NOT_TAKEN")):
                break
            loads += [following.argval] * following.opname.startswith("LOAD_")
        is_bare = following.opname == "POP_TOP" and not loads
        if is_bare or (suppresses and following.opname == "WITH_EXCEPT_START"):
            yield "BaseException"
        if following.opname != "CHECK_EXC_MATCH":
            return
        yield from map(str, loads)
        next_clause = next(rest).argval
        rest = iter([each for each in instructions if each.offset >= next_clause])
