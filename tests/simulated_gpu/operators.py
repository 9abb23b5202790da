"""Values for ATen ops: each runs its real host code, then its CPU kernel on the same addresses."""

import contextlib
import functools
import warnings

import torch

from tests.simulated_gpu import cpu_kernels, jobs, library, random_state

#: Ops with a CUDA kernel that compute nothing. The last reads a value that is there already.
_NO_KERNEL = (
    *("empty", "resize", "set_", "view", "as_strided", "_reshape_alias", "_efficientzero"),
    *("is_", "record_stream", "_pin", "_fused_sdp_choice", "_local_scalar_dense"),
)
#: Ops that launch kernels, although they are registered for all devices at once.
_FOR_ALL_DEVICES = ("copy_", "convolution_backward")
#: cuSOLVER is not simulated. Many of its ops wait for the device, so here all of them do.
_SOLVERS = ("linalg_", "_linalg_", "cholesky", "_cholesky", "triangular_solve", "geqrf", "ormqr")
_NOT_SOLVERS = ("linalg_vector_norm", "linalg_cross", "linalg__powsum")


@contextlib.contextmanager
def computed():
    """Put a kernel of ours in front of each CUDA kernel."""
    with torch.library._scoped_library("aten", "IMPL") as overrides:
        with warnings.catch_warnings(action="ignore"):  # torch warns of an override
            for op, kernel in _kernels():
                overrides.impl(op, kernel, "CUDA", with_keyset=True)
        yield


@functools.cache
def _kernels():
    found = []
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        launches = name in _FOR_ALL_DEVICES or (
            torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
            and not name.startswith(_NO_KERNEL)
            and name != "unfold"
        )
        if namespace == "aten" and launches:
            name, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            found.append((op, torch.compiler.disable(_Kernel(op).run)))
    return found


class _Kernel:
    """What runs in place of one op's CUDA kernel."""

    def __init__(self, op):
        self.op, self.name = op, op.overloadpacket.__name__
        self.host_code = torch.library.get_kernel(op, "CUDA").call_boxed
        if op in (torch.ops.aten.pow.Scalar, torch.ops.aten.pow.Scalar_out):
            self.host_code = _power_of_a_number
        self.is_solver = self.name.startswith(_SOLVERS) and self.name not in _NOT_SOLVERS
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags

    def run(self, keys, *args, **kwargs):
        simulator = library.load()
        with jobs.unobserved():
            tensors = self._numbers_as_tensors(args)
        if not simulator.simulator_enter_op(self.name != "copy_"):
            return self.host_code(keys, *tensors, **kwargs)
        stopped = self.is_solver
        try:
            cpu_kernels.check_attention_seed(self.op, args)
            if self.is_solver:
                torch.cuda.current_stream().synchronize()
            else:
                results = self.host_code(keys, *tensors, **kwargs)
        except RuntimeError:
            if not (stopped := simulator.simulator_leave_op()):
                raise
        finally:
            simulator.simulator_leave_op()
        if not torch._C._should_allow_numbers_as_tensors(self.name):
            args = tensors
        if stopped:
            return self._compute_with_shapes(args, kwargs)
        with jobs.unobserved():
            self._enqueue(args, kwargs, results)
        return results

    @functools.cached_property
    def _tensor_places(self):
        return [i for i, each in enumerate(self.op._schema.arguments) if str(each.type) == "Tensor"]

    def _numbers_as_tensors(self, args):
        """The ``2`` of ``x + 2`` comes here as a number, but the host code takes only a tensor."""
        args = list(args)
        for i in self._tensor_places:
            if i < len(args) and isinstance(args[i], int | float | complex):
                other = next(filter(torch.is_tensor, args), args[i])
                exact = torch.complex128 if isinstance(args[i], complex) else torch.float64
                exact = torch.int64 if isinstance(args[i], int) else exact
                number = torch.tensor(args[i], dtype=exact, device="cpu")
                args[i] = number.to(torch.result_type(other, args[i]))
        return args

    def _named(self, args, kwargs):
        names = (argument.name for argument in self.op._schema.arguments)
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def _bind(self, args, kwargs, convert):
        """The CPU kernel with its arguments. It holds no CUDA tensor, so a graph may keep it."""
        state = None
        if self.is_random and not self.name.endswith("_backward"):
            named = self._named(args, kwargs)
            if "attention" not in self.name or named.get("dropout_p"):
                state = random_state.state_of(named.get("generator"))
        args, kwargs = map(convert, args), {name: convert(x) for name, x in kwargs.items()}
        kernel = functools.partial(cpu_kernels.for_op(self.op), *args, **kwargs)
        return functools.partial(_draw, kernel, state) if state else kernel

    def _enqueue(self, args, kwargs, results):
        def convert(value):
            # A kernel takes a 0-d CPU tensor by value, so a graph does not see it change.
            by_value = torch.is_tensor(value) and value.is_cpu and self.name != "copy_"
            return value.clone() if by_value else jobs.on_host(value)

        kernel = self._bind(args, kwargs, convert)
        in_place = any(result.alias_info for result in self.op._schema.returns)
        targets = [] if in_place else _flat(jobs.on_host(results))
        stream = torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())
        jobs.enqueue(functools.partial(_store, kernel, targets), stream)

    def _compute_with_shapes(self, args, kwargs):
        """For host code that did not finish: the CPU kernel also says how large the results are."""
        named = self._named(args, kwargs)
        written = [
            named[argument.name]
            for argument in self.op._schema.arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
        with jobs.unobserved():
            copies = {id(tensor): jobs.on_host(tensor).clone() for tensor in _flat(written)}
            found = self._bind(args, kwargs, lambda x: copies.get(id(x), jobs.on_host(x)))()
        originals = {id(copies[id(tensor)]): tensor for tensor in _flat(written)}

        def to_device(value):
            if isinstance(value, list | tuple):
                return type(value)(map(to_device, value))
            if not torch.is_tensor(value):
                return value
            if (tensor := originals.get(id(value))) is None:
                tensor = torch.empty_like(value, device="cuda")
            elif tensor.shape != value.shape:
                tensor.resize_(value.shape)
            with jobs.unobserved():
                tensor.data_ptr()  # as host code does before it writes
                jobs.on_host(tensor).copy_(value)
            return tensor

        to_device(list(copies.values()))
        return to_device(found)


def _power_of_a_number(keys, base, exponent, **out):
    """torch's own wraps the number in a CUDA tensor of a kind that cannot pass through Python."""
    dtype = torch.result_type(base, exponent)
    return torch.pow(exponent.new_full((), base, dtype=dtype), exponent, **out)


def _flat(value):
    return (
        [x for item in value for x in _flat(item)] if isinstance(value, list | tuple) else [value]
    )


def _draw(kernel, state):
    with random_state.drawing_from(*state.read()):
        return kernel()


def _store(kernel, targets):
    # Some results serve only a device's own backward, and have another size on the CPU.
    for target, value in zip(targets, _flat(kernel()), strict=False):
        if torch.is_tensor(target) and value is not None and target.numel() == value.numel():
            target.copy_(value.reshape(target.shape))
