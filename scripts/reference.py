"""Write docs/api.md from the public docstrings. With --pin, also tests/public_api.txt."""

import dataclasses
import enum
import inspect
import re
import sys
from pathlib import Path

import torchquilt
import torchquilt.testing
from torchquilt.plugins import hookspecs

ROOT = Path(__file__).parents[1]
SPACES = {"tq": torchquilt, "tq.testing": torchquilt.testing}

#: What the layers call in each other. It has no underscore, but it is not promised to users.
INTERNAL = {
    *("Capture()", "Capture.is_lent", "Capture.replay", "Capture.release", "Compiled()"),
    *("Port()", "Port.of", "Region()", "Region.around", "Report()", "Stage.as_code"),
    *("Program.arrange", "Program.refresh", "Program.catch_up", "Pipeline.run_stages"),
    *("Kernel.as_code", "ReplacePattern.rewrite"),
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
            yield f"{prefix}.{name}", called, text or "", [*members(value)] if is_class else []
    for name, hook in vars(hookspecs).items():
        if hasattr(hook, "torchquilt_spec"):
            yield f"hook {name}", signature(hook), inspect.getdoc(hook), []


def pins():
    """A line per public name."""
    return [
        line
        for name, called, _, inner in entries()
        for line in [name + called, *(f"{name}.{member}{args}" for member, args, _ in inner)]
    ]


def markdown(text):
    text = inspect.cleandoc(text).replace("``", "`")
    text = re.sub(r"^ {4}(\*{0,2}\w[\w, ]*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^(Args|Attributes):\n", r"\1:\n\n", text, flags=re.MULTILINE)


def reference():
    """The page."""
    parts = ["# API reference\n\nBuilt from the docstrings by `python scripts/reference.py`."]
    for name, called, text, inner in entries():
        parts += [f"## {name}", *[f"`{name.split()[-1]}{called}`"] * bool(called), markdown(text)]
        rows = [
            f"- `{member}{args}`" + (": " + " ".join(markdown(doc).split()) if doc else "")
            for member, args, doc in inner
        ]
        parts += ["Members:\n\n" + "\n".join(rows)] * bool(rows)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(reference())
    if "--pin" in sys.argv:
        (ROOT / "tests/public_api.txt").write_text("\n".join(pins()) + "\n")
