"""Build the simulator for the torch that is installed here: python build.py HEADERS FOLDER

FOLDER gets the simulator, and a library by the name of each NVIDIA library that torch links. Those
hold a function that does nothing for each one that torch needs and the simulator does not have.
"""

import collections
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("purelib"))
NVIDIA_LIBRARY = re.compile(r"lib(cu|nv|nccl)")
NVIDIA_FUNCTION = re.compile(
    r"cu[A-Z]|cuda[A-Z]|cu(blas|dnn|fft|solver|sparse|pti|rand)|p?nccl|nv(rtc|shmem|ml)"
)


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def link(library, *arguments):
    run("cc", "-shared", "-fPIC", "-o", library, f"-Wl,-soname,{library.name}", *arguments)


def needed_functions(headers):
    """For each NVIDIA library, the functions that are wanted of it by the name of their version."""
    needed = collections.defaultdict(lambda: collections.defaultdict(set))
    for library in (PACKAGES / "torch" / "lib").glob("*.so"):
        listing, homes = run("objdump", "-p", library), {}
        for name in filter(NVIDIA_LIBRARY.match, re.findall(r"NEEDED\s+(\S+)", listing)):
            needed[name]["NONE"] |= set()
        for name, lines in re.findall(r"required from (\S+):\n((?:    .*\n)+)", listing):
            if NVIDIA_LIBRARY.match(name):
                homes |= dict.fromkeys(re.findall(r"(\S+)\n", lines), name)
        for line in run("nm", "--dynamic", "--undefined-only", library).splitlines():
            function, _, version = line.split()[-1].partition("@")
            if version in homes:
                needed[homes[version]][version].add(function)
            elif not version and NVIDIA_FUNCTION.match(function):
                needed["libcudart.so.13"]["NONE"].add(function)
    needed["libcuda.so.1"]["NONE"] |= set(
        re.findall(r"\bcu[A-Z]\w+", (headers / "cuda.h").read_text())
    )
    return needed


def build_stubs(library, versions, simulated):
    defined, source, script = set(simulated), [], []
    for version, functions in versions.items():
        names = sorted(functions - defined)
        defined |= functions
        source += [f"long {name}(void) {{ return 0; }}\n" for name in names]
        script.append(f"{version} {{ global: {''.join(f'{name}; ' for name in names)}none; }};\n")
    (source_file := library.with_name("stubs.c")).write_text("".join(source))
    (script_file := library.with_name("stubs.map")).write_text("".join(script))
    simulator = library.with_name("libsimulator.so")
    link(library, source_file, f"-Wl,--version-script,{script_file},--no-as-needed", simulator)


def start_with_torch():
    """torch loads the entry points of this group as it is imported, in child processes too."""
    (folder := PACKAGES / "simulated_gpu-0.dist-info").mkdir(exist_ok=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated-gpu\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(
        "[torch.backends]\nsimulated_gpu = tests.simulated_gpu.values:start\n"
    )


def main(headers, folder):
    folder.mkdir(exist_ok=True)
    simulator, sources = folder / "libsimulator.so", Path(__file__).parent.glob("cuda/*.c")
    link(simulator, "-O1", "-Wall", "-Wl,-Bsymbolic", "-isystem", headers, *sources)
    simulated = re.findall(r" T (\w+)", run("nm", "--dynamic", simulator))
    for name, versions in needed_functions(headers).items():
        build_stubs(folder / name, versions, simulated)
    (folder / "libcuda.so").unlink(missing_ok=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    start_with_torch()


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
