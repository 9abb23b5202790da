"""Put a callable that torch cannot trace into a graph, as one op."""

import json
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchquilt._compat import core
from torchquilt.errors import QuiltError
from torchquilt.regions.canonical import canonical, digest, dotted_name
from torchquilt.transforms.toolkit.naming import call_code, name_of, named

#: The callables that graphs name. An op's arguments are data, and cannot hold a function.
_FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Kernel:
    """A callable from outside torch, such as NumPy, ``ctypes`` or a Triton launch.

    Args:
        function: takes contiguous tensors, sizes and attributes (numbers, strings, dtypes, lists
            of them), changes none of them, and returns a tensor or a tuple of tensors.
        like: torch code that takes the same arguments and returns the same shapes and dtypes.
            It runs only on fake tensors.
        backward: ``backward(*output_gradients, *args, **kwargs)`` returns the gradient of each
            tensor argument. It may be outside code too. Without it, ``.backward()`` is an error.

    It can be saved if ``function`` and ``backward`` can be imported.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        like: Callable[..., Any],
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self.function, self.like, self.backward = function, like, backward
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._keys = _key(function), _key(backward or _no_backward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        expected = self._shapes(args, kwargs)
        apply: Any = _Differentiable.apply
        results = apply(self, (args, kwargs), _leaves(expected), *tensors)
        return results[0] if isinstance(expected, torch.Tensor) else results

    def _shapes(self, args: Any, kwargs: Any) -> Any:
        leaves = _leaves((args, kwargs))
        with torch.no_grad():
            if any(
                type(leaf) not in (torch.Tensor, torch.nn.Parameter)
                for leaf in leaves
                if torch.is_tensor(leaf)
            ):
                return self.like(*args, **kwargs)
            with core.FakeTensorMode() as mode:
                args, kwargs = core.pytree.tree_map_only(
                    torch.Tensor, mode.from_tensor, (args, kwargs)
                )
                return self.like(*args, **kwargs)

    def as_code(self) -> str:
        """The call that builds this kernel."""
        backward = {"backward": self.backward} if self.backward else {}
        return call_code("Kernel", (self.function,), {"like": self.like, **backward})

    def __repr__(self) -> str:
        return self.as_code()

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.function, self.like, self.backward)


def call_outside(
    function: Callable[..., Any], args: Sequence[Any], like: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Call ``function`` as one op, with no gradient, for results shaped as those of ``like``."""
    return _emit(_key(function), args, {}, like)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, call: Any, like: Any, *tensors: torch.Tensor) -> Any:
        leaves, ctx.tree = core.pytree.tree_flatten(call)
        ctx.kernel, ctx.leaves = kernel, [... if torch.is_tensor(x) else x for x in leaves]
        ctx.save_for_backward(*tensors)
        return tuple(_emit(kernel._keys[0], call[0], call[1], like))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        kernel, tensors = ctx.kernel, ctx.saved_tensors
        saved = iter(tensors)
        leaves = [next(saved) if leaf is ... else leaf for leaf in ctx.leaves]
        args, kwargs = core.pytree.tree_unflatten(leaves, ctx.tree)
        if kernel.backward is None:
            args, kwargs = (), {"name": kernel.__name__}
        found = _emit(kernel._keys[1], (*gradients, *args), kwargs, tensors)
        needed = ctx.needs_input_grad[3:]
        return None, None, None, *(g if n else None for g, n in zip(found, needed, strict=True))


def _no_backward(*gradients: torch.Tensor, name: str) -> None:
    raise QuiltError(
        f"The kernel {name} has no backward, and a gradient was asked of it. Give it one with "
        "tq.Kernel(function, like=..., backward=...)."
    )


def _leaves(tree: Any) -> list[Any]:
    return list(core.pytree.tree_leaves(tree))


def _key(function: Callable[..., Any]) -> str:
    """The function's name and a hash of its code, so that cache keys follow both."""
    name = name_of(function)
    mark = digest(canonical(function)) if name else uuid.uuid4().hex
    key = f"{name or dotted_name(function)}#{mark}"
    _FUNCTIONS[key] = function
    return key


def _function(key: str) -> Callable[..., Any]:
    if key not in _FUNCTIONS:
        name = key.partition("#")[0]
        try:
            _FUNCTIONS[key] = named(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise QuiltError(
                f"The graph calls the kernel {name}, which cannot be imported: {error}. Define it "
                "at the top level of a module that is installed here."
            ) from error
    return _FUNCTIONS[key]


def _emit(key: str, args: Any, kwargs: Any, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Call the op. Tensors and sizes are its arguments; all else goes into a description."""
    tensors: list[torch.Tensor] = []
    sizes: list[Any] = []

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors.append(value.contiguous())
            return {"tensor": len(tensors) - 1}
        if isinstance(value, torch.SymInt):
            sizes.append(value)
            return {"size": len(sizes) - 1}
        if isinstance(value, tuple | list):
            return list(map(encode, value))
        if isinstance(value, torch.dtype):
            return {"name": name_of(value)}
        if isinstance(value, torch.SymFloat):
            return float(value)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise QuiltError(
            f"The kernel {key.partition('#')[0]} was given a {type(value).__name__}. A kernel "
            "takes tensors, numbers, strings, dtypes and lists. Bind anything else with "
            "functools.partial."
        )

    call = [encode(args), {name: encode(value) for name, value in kwargs.items()}]
    results = [[encode(each.shape), encode(each.dtype), str(each.device)] for each in like]
    made: list[torch.Tensor] = _OP(json.dumps([key, *call, results]), tensors, sizes)
    return made


def _decode(value: Any, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Any:
    match value:
        case {"tensor": index}:
            return tensors[index].detach().contiguous()
        case {"size": index}:
            return sizes[index]
        case {"name": name}:
            return named(name)
        case list():
            return tuple(_decode(item, tensors, sizes) for item in value)
    return value


def _fake(call: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
    results = _decode(json.loads(call)[3], tensors, sizes)
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in results]


def _real(call: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
    key, args, kwargs, results = json.loads(call)
    kwargs = {name: _decode(value, tensors, sizes) for name, value in kwargs.items()}
    returned = _function(key)(*_decode(args, tensors, sizes), **kwargs)
    returned = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(returned) != len(results):
        name = key.partition("#")[0]
        raise QuiltError(f"The kernel {name} returned {len(returned)} values, not {len(results)}.")
    made: list[torch.Tensor] = []
    for value, (shape, dtype, device) in zip(returned, _decode(results, (), sizes), strict=True):
        value = torch.zeros(shape, dtype=dtype, device=device) if value is None else value
        value = torch.as_tensor(value)
        if (value.shape, value.dtype, str(value.device)) != (shape, dtype, device):
            raise QuiltError(
                f"The kernel {key.partition('#')[0]} returned {value.dtype}{list(value.shape)} on "
                f"{value.device}, where the graph expects {dtype}{list(shape)} on {device}."
            )
        # Compilers take an op's results for fresh, contiguous memory of their own.
        shared = any(core.is_alias_of(value, other) for other in (*tensors, *made))
        made.append(
            value.clone(memory_format=torch.contiguous_format) if shared else value.contiguous()
        )
    return made


_LIBRARY = torch.library.Library("quilt_kernel", "FRAGMENT")
_LIBRARY.define("call(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_LIBRARY.impl("call", _real, "CompositeExplicitAutograd")
torch.library.register_fake("quilt_kernel::call", _fake, lib=_LIBRARY)
_OP = torch.ops.quilt_kernel.call.default
