"""Split Inductor's generated module into a lean Python wrapper, C++, and Triton kernels."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

_PRELUDE = """\
#include <torch/csrc/inductor/cpp_prefix.h>
#include <cstdio>
#include <cstring>

namespace {
thread_local char quilt_message[1024];

[[gnu::cold]] const char* quilt_report(const char* what) {
    std::snprintf(quilt_message, sizeof quilt_message, "%s", what);
    return quilt_message;
}

inline double quilt_real(int64_t word) {
    double value;
    std::memcpy(&value, &word, sizeof value);
    return value;
}

// An exception that leaves an OpenMP construct ends the process. The first is carried out here.
struct QuiltFault {
    std::atomic<bool> raised{false};
    char what[512];
    [[gnu::cold]] void note(const std::exception& error) {
        if (!raised.exchange(true)) std::snprintf(what, sizeof what, "%s", error.what());
    }
    ~QuiltFault() noexcept(false) {
        if (raised && !std::uncaught_exceptions()) throw std::runtime_error(what);
    }
};
}
"""
_ENTRY = """
extern "C" const char* {name}(const int64_t* words) {{
    try {{
        {name}_body({arguments});
    }} catch (const std::exception& error) {{
        return quilt_report(error.what());
    }}
    return nullptr;
}}
"""
_DEFINITION = re.compile(r'extern "C"\s+void\s+kernel\(')
_CONSTRUCT = re.compile(r"\s*#pragma omp (?:parallel |for|single)(?:.*collapse\((\d+)\))?")
_CATCH = "} catch (const std::exception& error) { quilt_fault.note(error); } }"


class Sources(NamedTuple):
    """The parts of one generated module."""

    wrapper: str
    kernels: dict[str, list[str]]
    cpp: str
    #: By its name in the wrapper: the function that a kernel is, and the module that defines it.
    triton: dict[str, tuple[str, str]]


def split(module: str, supplied: Collection[str]) -> Sources:
    """Keep what ``call`` needs of ``module``. The names in ``supplied`` come from elsewhere."""
    definitions: dict[str, list[ast.stmt]] = {}
    kernels: dict[str, list[str]] = {}
    bodies: dict[str, str] = {}
    triton: dict[str, tuple[str, str]] = {}
    for statement in ast.parse(module).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"), given)):
                kernels[name], bodies[name] = map(ast.literal_eval, given)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "triton"), [called, text])):
                triton[name] = ast.literal_eval(called), ast.literal_eval(text)
            case _:
                for name in _bound_by(statement):
                    definitions.setdefault(name, []).append(statement)
    needed: set[ast.stmt] = set()
    names = ["call"]
    while names:
        if (name := names.pop()) not in supplied:
            for statement in definitions.pop(name, ()):
                needed.add(statement)
                names += (node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
    lines = module.splitlines()
    kept = sorted(needed, key=lambda statement: statement.lineno)
    wrapper = "\n".join(line for each in kept for line in lines[each.lineno - 1 : each.end_lineno])
    cpp = _translation_unit(kernels, bodies) if kernels else ""
    return Sources(wrapper + "\n", kernels, cpp, triton)


def _bound_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.Import(aliases) | ast.ImportFrom(_, aliases):
            return [(alias.asname or alias.name).partition(".")[0] for alias in aliases]
        case ast.Assign([ast.Name(name)]) | ast.FunctionDef(name) | ast.ClassDef(name):
            return [name]
    return []


def _translation_unit(kernels: Mapping[str, Sequence[str]], bodies: Mapping[str, str]) -> str:
    """Every kernel behind an entry that takes an array of words and returns an error or NULL."""
    parts = [_PRELUDE]
    for name, types in kernels.items():
        body = re.sub(r"(?m)^#include <torch/csrc/inductor/cpp_prefix.h>\n", "", bodies[name])
        body, found = _DEFINITION.subn(f"static void {name}_body(", body)
        if found != 1:
            raise ValueError(f"the kernel {name} does not have the expected form")
        arguments = ", ".join(
            f"quilt_real(words[{i}])"
            if kind.split()[-1] in ("float", "double")
            else f"({kind})words[{i}]"
            for i, kind in enumerate(types)
        )
        parts += [_carry_faults_out(body), _ENTRY.format(name=name, arguments=arguments)]
    return "".join(parts)


def _carry_faults_out(kernel: str) -> str:
    """Catch a failed index check inside the OpenMP construct around it, and raise it after."""
    if "TORCH_CHECK" not in kernel or "#pragma omp parallel" not in kernel:
        return kernel
    lines = kernel.split("\n")
    constructs = [(i, _CONSTRUCT.match(line + " ")) for i, line in enumerate(lines)]
    for start, found in reversed(constructs):
        if found is None:
            continue
        # Collapsed loops must stay perfectly nested, so the innermost one's body is wrapped.
        braces = (i for i in range(start, len(lines)) if lines[i].strip() == "{")
        opening = [next(braces) for _ in range(int(found[1] or 1))][-1]
        closing = lines.index(lines[opening].replace("{", "}"), opening)
        # A thread that skipped a barrier would hang the others: only the innermost is wrapped.
        if not any("#pragma omp for" in x or "omp single" in x for x in lines[opening:closing]):
            lines[opening] += " try {"
            lines[closing] = lines[closing].replace("}", _CATCH)
    lines[lines.index("{")] += "\n    QuiltFault quilt_fault;"
    return "\n".join(lines)
