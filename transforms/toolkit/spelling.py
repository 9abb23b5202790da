"""One name and one set of arguments for an op, however the user spelled it."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchquilt._compat import core, passes
from torchquilt._compat.fields import overload_of, schema_of
from torchquilt.errors import QuiltError
from torchquilt.transforms.toolkit.propagate import value_of

_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
_ALIASES = {
    **_OPERATORS,
    **{f"i{name}": f"{op}_" for name, op in _OPERATORS.items()},
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "invert": "bitwise_not",
    "absolute": "abs",
    "multiply": "mul",
    "subtract": "sub",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "special_expit": "sigmoid",
    "special_erf": "erf",
    "special_softmax": "softmax",
    "linalg_matmul": "matmul",
}
_KEYWORDS = {"input": "self", "axis": "dim", "keepdims": "keepdim", "training": "train"}
_NO_DEFAULT = inspect.Parameter.empty


class Spelling(NamedTuple):
    """A call: the op's plain name, every argument by name, and the defaults among them."""

    name: str
    arguments: dict[str, Any]
    defaults: dict[str, Any]

    def given(self) -> dict[str, Any]:
        """The arguments that differ from their defaults."""
        return {
            key: value
            for key, value in self.arguments.items()
            if key not in self.defaults or not same_constant(value, self.defaults[key])
        }


def op_name(op: Any) -> str:
    """``"gelu"`` for ``F.gelu``, ``nn.GELU``, ``torch.ops.aten.gelu.default`` or ``"aten.gelu"``.

    An op from another namespace keeps it, as in ``"mylib::fused"``.
    """
    if isinstance(op, passes.CustomOpDef):
        op = overload_of(op)
    if isinstance(op, core.OpOverload | core.OpOverloadPacket):
        op = str(op)
    if isinstance(op, str):
        parts = re.split(r"\.|::", re.sub(r"^(torch\.ops|torch\.nn\.functional|torch|F)\.", "", op))
        if len(parts) > 1 and parts[0] != "aten":
            return f"{parts[0]}::{parts[1]}"
        name = parts[min(len(parts) - 1, 1)]
    elif isinstance(op, type) and issubclass(op, torch.nn.Module):
        public = (each for each in dir(torch.nn.functional) if each == each.strip("_"))
        functions = {each.replace("_", ""): each for each in public}
        name = functions.get(op.__name__.lower(), op.__name__)
    else:
        name = getattr(op, "__name__", type(op).__name__)
        if not is_torch_op(op):  # the user's own `gelu` is not torch's
            return f"{getattr(op, '__module__', '')}::{name}"
    name = name[2:-2] if name.startswith("__") else name
    return _ALIASES.get(name, name)


def is_torch_op(op: Any) -> bool:
    """Whether ``op`` is one of torch's own functions, methods, operators or modules, or an op."""
    if isinstance(op, core.OpOverload | core.OpOverloadPacket | passes.CustomOpDef):
        return True
    if isinstance(op, torch.nn.Module | core.HigherOrderOperator):
        return False
    module = getattr(op, "__module__", None) or getattr(op, "__objclass__", type(op)).__module__
    return callable(op) and module.partition(".")[0] in ("torch", "_operator", "builtins", "math")


def check_ops(owner: str, ops: Sequence[Any]) -> None:
    """Refuse what cannot name an op."""
    for op in ops or [None]:
        if not (isinstance(op, str) or callable(op)):
            raise QuiltError(
                f"{owner} takes ops, such as torch.relu, torch.ops.aten.mm or 'softmax', and got "
                f"{repr(op) if ops else 'none'}."
            )


def node_name(node: Node) -> str:
    """The plain name of the op that ``node`` calls; empty if it calls none."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name = op_name(node.target)
    return f"{name}_" if node.kwargs.get("inplace") is True else name


def spelling_of(node: Node) -> Spelling:
    """The call that ``node`` makes."""
    name, target = node_name(node), node.target
    kwargs = {_KEYWORDS.get(key, key): value for key, value in node.kwargs.items()}
    args = list(node.args)
    own_defaults: dict[str, Any] = {}
    if inspect.isfunction(target) and (bound := _bind_python(target, node)):
        (kwargs, own_defaults), args = bound, []
        if kwargs.pop("inplace", False) and not name.endswith("_"):
            name += "_"
    elif args and (node.op == "call_method" or hasattr(target, "__objclass__")):
        kwargs["self"] = args.pop(0)
    for strict in (True, False):
        for op in overloads(name, target):
            if found := _bind_schema(schema_of(op), args, kwargs, strict):
                return Spelling(name, *found)
    return Spelling(name, {**{str(i): arg for i, arg in enumerate(args)}, **kwargs}, own_defaults)


def arguments_of(node: Node) -> dict[str, Any]:
    """Every argument of the call that ``node`` makes, by name, with the defaults filled in.

    The names are torch's, except that ``input`` is always ``self``, and ``training`` is ``train``.
    """
    return spelling_of(node).arguments


def same_constant(left: Any, right: Any) -> bool:
    """Whether two arguments that are not nodes mean the same: ``-1`` and ``[-1]`` do."""
    left, right = (list(x) if isinstance(x, tuple | list) else [x] for x in (left, right))
    return bool(left == right)


def _bind_python(function: Any, node: Node) -> tuple[dict[str, Any], dict[str, Any]] | None:
    signature = inspect.signature(function)
    parameters = signature.parameters
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters.values()):
        return None
    try:
        bound = signature.bind(*node.args, **node.kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    public = {key: _KEYWORDS.get(key, key) for key in bound.arguments if not key.startswith("_")}
    defaults = {new: parameters[key].default for key, new in public.items()}
    return (
        {new: bound.arguments[key] for key, new in public.items()},
        {key: value for key, value in defaults.items() if value is not _NO_DEFAULT},
    )


def overloads(name: str, target: Any) -> list[Any]:
    """The dispatcher's ops that a call of ``target``, whose plain name is ``name``, may reach."""
    if isinstance(target, core.OpOverload):
        return [target]
    namespace, _, bare = name.rpartition("::")
    if not isinstance(target, core.OpOverloadPacket):
        target = None if namespace else getattr(torch.ops.aten, bare, None)
    ops = [getattr(target, each) for each in target.overloads()] if callable(target) else []
    return [op for op in ops if any("Tensor" in str(out.type) for out in schema_of(op).returns)]


def _bind_schema(
    schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any], strict: bool
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    formal = {_KEYWORDS.get(each.name, each.name): each for each in schema.arguments}
    free = [key for key, each in formal.items() if not each.kwarg_only and key not in kwargs]
    if len(free) == 1 and str(formal[free[0]].type) == "List[int]" and len(args) > 1:
        args = [list(args)]  # x.view(2, 3)
    if len(args) > len(free) or not formal.keys() >= kwargs.keys():
        return None
    given = {**dict(zip(free, args, strict=False)), **kwargs}
    defaults = {key: each.default_value for key, each in formal.items() if each.has_default_value()}
    if not given.keys() | defaults.keys() >= formal.keys():
        return None
    if not all(_fits(value, str(formal[key].type), strict) for key, value in given.items()):
        return None
    return {key: given[key] if key in given else defaults[key] for key in formal}, defaults


def _fits(argument: Any, kind: str, strict: bool) -> bool:
    """Tell overloads apart. Unless ``strict``, a number may stand for a tensor, as in ``2 * x``."""
    value = value_of(argument)
    if value is None:
        return isinstance(argument, Node) or "Optional" in kind
    if isinstance(value, torch.Tensor):
        return "Tensor" in kind or not strict
    if isinstance(value, tuple | list):
        return "List" in kind
    if isinstance(value, str):
        return "str" in kind or "Device" in kind
    if isinstance(value, torch.dtype) and kind not in ("int", "Optional[int]"):
        return False
    return not strict or ("Tensor" not in kind and isinstance(value, bool) == ("bool" in kind))
