"""Follow Dynamo instruction by instruction, and note what the traced code does with each value."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchquilt._compat import dynamo

#: Instructions that only move values about. What any other one takes is read in full.
MOVES = (
    *("LOAD_", "STORE_FAST", "STORE_DEREF", "RETURN_", "POP_TOP", "COPY", "SWAP", "PUSH_NULL"),
    *("PRECALL", "KW_NAMES", "BUILD_TUPLE", "BUILD_LIST", "JUMP", "RESUME", "NOP", "EXTENDED_ARG"),
)
#: These reach an object's attributes only through its Python methods, and never its identity.
_POLITE = (
    *(isinstance, issubclass, type, callable, super, bool, len, iter, next),
    *(enumerate, zip, reversed, list, tuple, dict),
)
_POLITE_METHODS = ("items", "keys", "values", "append", "extend", "insert", "copy", "update")
#: ``parameters()`` and the like compare a module's own members only, to skip aliases.
_OWN_BOOKKEEPING = {inspect.getfile(torch.nn.Module), inspect.getfile(torch.nn.ModuleList)}


@dataclass
class Uses:
    """Dynamo's variables, by what was done with them."""

    #: An attribute of it was asked for. With no variable: perhaps of anything.
    asked: list[tuple[Any, str]] = field(default_factory=list)
    #: What came of it, by the position in ``asked``, where that is known.
    answers: dict[int, Any] = field(default_factory=dict)
    #: One key of it was looked up.
    indexed: list[tuple[Any, Any]] = field(default_factory=list)
    #: If it is a container, any of its items may have been read.
    opened: list[Any] = field(default_factory=list)
    #: It went to code that was run and not traced, which may have read anything, even its address.
    exposed: list[Any] = field(default_factory=list)
    #: The two sides of each ``is``.
    compared: list[tuple[Any, Any]] = field(default_factory=list)
    #: It served as a key, or was looked for among others.
    hashed: list[Any] = field(default_factory=list)
    #: Two sources that led to one object: the later, then the one that its variable has.
    aliases: list[tuple[Any, Any]] = field(default_factory=list)
    #: The code that was traced, and the cells of closures that it read.
    codes: set[types.CodeType] = field(default_factory=set)
    cells: set[str] = field(default_factory=set)
    #: How many instructions were followed.
    steps: int = 0
    #: While it is set, what Dynamo traces is not the block's own code.
    paused: bool = False

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Note the uses in the trace that is made meanwhile."""
        base = dynamo.symbolic_convert.InstructionTranslatorBase
        take_step, make_call = base.step, base.call_function
        guard_alias = dynamo.builder.make_dupe_guard

        def make_dupe_guard(source: Any, earlier: Any) -> Any:
            self.aliases += [(source, earlier)] * (not self.paused)
            return guard_alias(source, earlier)

        with (
            dynamo.replaced(dynamo.builder, "make_dupe_guard", make_dupe_guard),
            dynamo.replaced(base, "step", lambda tx: self.step(tx, take_step)),
            dynamo.replaced(base, "call_function", lambda tx, *c: self.call(tx, make_call, *c)),
        ):
            yield

    def step(self, tx: Any, take_step: Callable[[Any], Any]) -> Any:
        """Take one instruction."""
        if tx.instruction_pointer is None:
            return take_step(tx)
        self.steps += 1
        self.codes.add(tx.f_code)
        instruction, question = tx.instructions[tx.instruction_pointer], len(self.asked)
        self._instruction(tx, instruction)
        goes_on = take_step(tx)
        if instruction.opname == "LOAD_ATTR" and tx.instruction_pointer and tx.stack:
            self.answers[question] = tx.stack[-1]
        return goes_on

    def call(self, tx: Any, make_call: Any, function: Any, args: Any, kwargs: Any) -> None:
        """Make one call."""
        given, steps = [*args, *kwargs.values()], self.steps
        try:
            make_call(tx, function, args, kwargs)
        finally:
            self._call(tx, function.unwrap(), given, traced=self.steps > steps)

    def _instruction(self, tx: Any, instruction: Any) -> None:
        name, top = instruction.opname, tx.stack[-2:]
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            self.asked.append((top[-1], instruction.argval))
            self.opened += top[-1:] * (instruction.argval != "get")
        elif name == "LOAD_SUPER_ATTR":
            self.asked.append((None, instruction.argval))
        elif name == "LOAD_DEREF":
            self.cells.add(instruction.argval)
        elif name == "RETURN_VALUE" and tx is tx.output.root_tx:
            # Dynamo guards a constant when it is first used, and to return it is no use.
            dynamo.variables.LazyVariableTracker.realize_all(top[-1])
        elif name == "IS_OP":
            self.compared += [(top[0], top[1])] * _is_users(tx)
        elif name == "BINARY_SUBSCR":
            self._look_up(tx, *top)
        elif name == "CONTAINS_OP":
            self._look_up(tx, top[1], top[0], search=True)
        elif name in ("COMPARE_OP", "BINARY_OP"):
            if not all(map(is_tensor, top)):
                self.opened += (inside := within(top))
                formats = name == "BINARY_OP" and _is_constant(top[0])
                if formats or (name == "COMPARE_OP" and not any(map(_is_constant, top))):
                    self.exposed += inside * _is_users(tx)
        elif name in ("BUILD_SET", "SET_ADD", "BUILD_MAP", "MAP_ADD", "STORE_SUBSCR"):
            self.opened += tx.stack
            self.hashed += within(_keys(name, instruction.argval, tx.stack)) * _is_users(tx)
        elif name != "CALL" and not name.startswith(MOVES):
            self.opened += tx.stack[-3:]

    def _look_up(self, tx: Any, container: Any, key: Any, search: bool = False) -> None:
        is_dict = isinstance(container, dynamo.variables.ConstDictVariable)
        if _is_constant(key) and (is_dict or not search):
            self.indexed.append((container, key.realize().as_python_constant()))
            return
        self.opened += within([container, key])
        if not is_tensor(container) and not _is_constant(key) and _is_users(tx):
            self.hashed += within([key] if is_dict or not search else [key, container])

    def _call(self, tx: Any, function: Any, given: list[Any], traced: bool) -> None:
        kinds = dynamo.variables
        is_python = isinstance(function, kinds.functions.BaseUserFunctionVariable)
        if is_python and (traced or function.get_code().co_flags & inspect.CO_GENERATOR):
            return
        if traced and isinstance(function, kinds.UserDefinedObjectVariable):
            return
        members = vars(function)
        builtin = members.get("fn", members.get("value", getattr(type(function), "_fn", None)))
        owner, method = members.get("obj"), members.get("name")
        if method in ("__getattr__", "__getattribute__"):
            builtin = getattr
            given = [vars(owner).get("objvar", owner), *given][-2:]
        if builtin is vars and given:
            self.asked.append((given[0], "__dict__"))
        elif builtin in (getattr, hasattr) and len(given) > 1 and _is_constant(given[1]):
            self.asked.append((given[0], given[1].realize().as_python_constant()))
            self.opened.append(given[0])
        elif method == "get" and given and isinstance(owner, kinds.ConstDictVariable):
            self._look_up(tx, owner, given[0])
        else:
            inside = within([function, *given])
            self.opened += inside
            # It may be ``operator.attrgetter`` or the like.
            texts = (each.value for each in inside if type(each) is kinds.ConstantVariable)
            self.asked += [
                (None, t) for text in texts if type(text) is str for t in text.split(".")
            ]
            polite = any(builtin is each for each in _POLITE) or method in _POLITE_METHODS
            if not (traced or polite) and _is_users(tx):
                self.exposed += inside
                self.hashed += inside * (builtin in (id, hash) or method in ("add", "index"))


def _keys(name: str, count: int, stack: list[Any]) -> list[Any]:
    """The values on ``stack`` that the instruction ``name`` takes as keys."""
    if name == "STORE_SUBSCR" and is_tensor(stack[-2]):
        return []
    if name in ("BUILD_SET", "BUILD_MAP"):
        stride = 1 + (name == "BUILD_MAP")
        return stack[len(stack) - stride * count :: stride]
    return [stack[-2 if name == "MAP_ADD" else -1]]


def _is_users(tx: Any) -> bool:
    return tx.f_code.co_filename not in _OWN_BOOKKEEPING


def is_tensor(variable: Any) -> bool:
    """Whether ``variable`` is a tensor that Dynamo has looked at."""
    return issubclass(type(variable.unwrap()), dynamo.variables.TensorVariable)


def _is_constant(variable: Any) -> bool:
    variable = variable.unwrap()
    if issubclass(type(variable), dynamo.variables.LazyVariableTracker):
        return variable.peek_type() in (types.NoneType, bool, int, float, str)
    return type(variable) is dynamo.variables.ConstantVariable


def within(variables: list[Any]) -> list[Any]:
    """``variables``, and those that they hold. None is made to look at its value."""
    found = [each for each in variables if is_tensor(each)]
    others = [each for each in variables if not is_tensor(each)]
    dynamo.variables.VariableTracker.visit(found.append, others)
    return found
