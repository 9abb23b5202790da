"""Write docs/api.md from the public docstrings. With --pin, also tests/public_api.txt."""

import collections
import dataclasses
import enum
import functools
import inspect
import itertools
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torchquilt
import torchquilt.testing
from torchquilt.plugins import hookspecs
from torchquilt.regions.display import Table
from torchquilt.regions.program import PassRecord
from torchquilt.regions.scope import Scope

ROOT = Path(__file__).parents[1]
SPACES = {"tq": torchquilt, "tq.testing": torchquilt.testing}

#: What the layers call in each other. It has no underscore, but it is not promised to users.
INTERNAL = {
    *("Capture()", "Capture.is_lent", "Capture.replay", "Capture.release", "Compiled()"),
    *("Port()", "Port.of", "Region()", "Region.around", "Report()", "Stage.as_code"),
    *("Program.arrange", "Program.refresh", "Program.catch_up", "Pipeline.run_stages"),
    *("CaptureKey.beside", "Kernel.as_code", "ReplacePattern.rewrite"),
}
#: Types in attributes that a constructor sets, where no annotation of the class shows them.
HELD = {"tq.Program": [PassRecord, Scope], "tq.Compiled": [Table]}
#: Types whose members are all internal.
OPAQUE = {"TorchBackend", "Scope"}

HEAD = """\
# API reference

Built from the docstrings by `python scripts/reference.py`. A type without `tq.` in its heading is
only handed out: there is no need to import or make one."""
#: The page's sections, each with a pattern for `module:name`. What matches none is in the first.
FIRST_TASK = "Compile a model"
TASKS = {
    "Choose passes": r"^transforms\.(?!toolkit)|:tq\.Pipeline$",
    "Look inside and measure": r"^(views|planning|measuring)|:tq\.(Region|Port|Capture)$",
    "Compile ahead and save": r"^(artifact|ahead|loading)",
    "Write a pass": r"^(transforms|regions)",
    "Write a plugin or a driver": r"^(plugins(?!\.testing)|runners)|hookimpl",
    "Test a pass or a driver": r":tq\.testing\.",
    "Errors and warnings": r"^errors",
}


class Shown(str):
    def __repr__(self):
        return self


def signature(function):
    """The signature with no annotations and no ``self``, the same on every Python."""
    try:
        given = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    parameters = [
        p.replace(annotation=p.empty, default=shown(p.default))
        for p in given.parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def shown(default):
    if default is inspect.Parameter.empty:
        return default
    return Shown("..." if repr(default).startswith("<") else repr(default))


def members(cls):
    """The public members that ``cls`` itself defines: name, signature and docstring."""
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    is_pass = issubclass(cls, torchquilt.Transform) and cls is not torchquilt.Transform
    for name, member in vars(cls).items():
        if name.startswith("_") or name in fields or f"{cls.__name__}.{name}" in INTERNAL:
            continue
        if (
            name.startswith("test_")
            or name == "stage"
            or (is_pass and hasattr(torchquilt.Transform, name))
        ):
            continue
        if isinstance(member, enum.Enum):
            yield name, "", ""
        elif inspect.isroutine(member) or inspect.isdatadescriptor(member):
            called = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            yield name, signature(getattr(cls, name)) if called else "", member.__doc__ or ""


class Entry(NamedTuple):
    """One heading of the page."""

    name: str
    called: str
    text: str
    members: list
    value: Any


def entries():
    """Each public name, with its signature, its docstring and its members."""
    for prefix, space in SPACES.items():
        for name in sorted(
            {*space.__all__, *getattr(space, "_NEED_HYPOTHESIS", ())} - {"__version__", "KINDS"}
        ):
            value = getattr(space, name)
            is_class = inspect.isclass(value)
            plain = is_class and issubclass(value, enum.Enum | BaseException)
            called = (
                "" if plain or name == "hookimpl" or f"{name}()" in INTERNAL else signature(value)
            )
            text = inspect.getdoc(value) if name != "hookimpl" else "Marks a plugin's hook."
            inner = [*members(value)] if is_class else []
            yield Entry(f"{prefix}.{name}", called, text or "", inner, value)
    for name, hook in vars(hookspecs).items():
        if hasattr(hook, "torchquilt_spec"):
            yield Entry(f"hook {name}", signature(hook), inspect.getdoc(hook), [], hook)


def pins():
    """A line per public name."""
    return [
        line
        for name, called, _, inner, _ in entries()
        for line in [name + called, *(f"{name}.{member}{args}" for member, args, _ in inner)]
    ]


def fields_of(cls):
    """The annotation of each public field of a dataclass, a named tuple or a typed dict."""
    if not (dataclasses.is_dataclass(cls) or issubclass(cls, tuple | dict)):
        return {}
    return {k: v for k, v in inspect.get_annotations(cls).items() if not k.startswith("_")}


@functools.cache
def our_classes():
    """Our classes by name. An annotation may name one that its module imports only for mypy."""
    modules = [module for name, module in sys.modules.items() if name.startswith("torchquilt.")]
    found = collections.defaultdict(list)
    for module in modules:
        for name, cls in vars(module).items():
            if inspect.isclass(cls) and cls.__module__ == module.__name__:
                found[name].append(cls)
    return found


def handed_out(entry):
    """Our classes among what ``entry`` returns, holds in a field, or passes to a user's code."""
    value, functions, annotations = entry.value, [entry.value], []
    if inspect.isclass(value):
        annotations += fields_of(value).values()
        functions = [getattr(value, name, None) for name, *_ in entry.members]
    for function in functions:
        function = getattr(function, "fget", None) or getattr(function, "func", function)
        given = getattr(function, "__annotations__", {}) if inspect.isroutine(function) else {}
        annotations += given.values() if entry.name.startswith("hook") else [given.get("return")]
    known = vars(sys.modules[value.__module__])
    yield from HELD.get(entry.name, ())
    for name in re.findall(r"\w+", " ".join(map(str, annotations))):
        classes = our_classes().get(name, [])
        yield from (cls for cls in classes if known.get(name, cls) is cls)


def with_their_types(listed):
    """``listed``, each followed by the types that it hands out and that ``tq`` has no name for."""
    seen = {id(entry.value) for entry in listed}

    def followed(entry):
        yield entry
        for cls in handed_out(entry):
            if id(cls) not in seen:
                seen.add(id(cls))
                name, fields = cls.__name__, fields_of(cls)
                inner = [] if name in OPAQUE else [m for m in members(cls) if m[0] not in fields]
                text = f"{inspect.cleandoc(cls.__doc__ or '')}\n\nIt comes from `{entry.name}`."
                text += f" Its fields are `{'`, `'.join(fields)}`." * bool(fields)
                yield from followed(Entry(name, "", text, inner, cls))

    return {entry.name: list(followed(entry)) for entry in listed}


def task_of(entry):
    """The section that ``entry`` belongs in."""
    place = f"{entry.value.__module__.removeprefix('torchquilt.')}:{entry.name}"
    return next((task for task, homes in TASKS.items() if re.search(homes, place)), FIRST_TASK)


def markdown(text):
    text = inspect.cleandoc(text).replace("``", "`")
    text = re.sub(r"^ {4}(\*{0,2}\w[\w, ]*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^(Args|Attributes):\n", r"\1:\n\n", text, flags=re.MULTILINE)


def section(entry):
    """The text under one heading."""
    name, called, text, inner, _ = entry
    parts = [f"### {name}", *[f"`{name.split()[-1]}{called}`"] * bool(called), markdown(text)]
    rows = [
        f"- `{member}{args}`" + (": " + " ".join(markdown(doc).split()) if doc else "")
        for member, args, doc in inner
    ]
    return "\n\n".join(parts + ["Members:\n\n" + "\n".join(rows)] * bool(rows))


def reference():
    """The page."""
    order = [FIRST_TASK, *TASKS]
    listed = sorted(entries(), key=lambda e: (order.index(task_of(e)), inspect.isclass(e.value)))
    families, contents, body = with_their_types(listed), [], []
    for task, group in itertools.groupby(listed, task_of):
        group = list(group)
        names = ", ".join(f"`{entry.name.split()[-1].rpartition('.')[2]}`" for entry in group)
        contents.append(f"| [{task}](#{task.lower().replace(' ', '-')}) | {names} |")
        body += [f"## {task}", *(section(each) for e in group for each in families[e.name])]
    table = "\n".join(["| task | names |", "| --- | --- |", *contents])
    return "\n\n".join([HEAD, table, *body]) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(reference())
    if "--pin" in sys.argv:
        (ROOT / "tests/public_api.txt").write_text("\n".join(pins()) + "\n")
