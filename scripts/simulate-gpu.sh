#!/usr/bin/env bash
# simulate-gpu.sh [--without-values] ARGS: `python ARGS` under torch's CUDA build, on a simulated GPU.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
version=${SIMULATED_TORCH:-2.11.0}
venv=${SIMULATED_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/torchquilt-simulated-gpu/$version}

export SIMULATED_GPU=values
if [ "${1:-}" = --without-values ]; then
  SIMULATED_GPU=counts
  shift
fi

# Checkouts share the environment. It is changed only by one at a time, and only when it must be.
mkdir -p "$venv"
exec {lock}>"$venv/lock"
flock "$lock"

if [ ! -d "$venv/headers" ]; then
  echo "Installing torch $version for CUDA into $venv" >&2
  "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/pip" install --quiet --no-deps --no-compile "torch===$version"
  "$venv/bin/pip" install --quiet --no-deps --target "$venv/headers" \
    'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-crt==13.0.*'
fi

installed=$venv/installed-$(sed -n '/^dependencies/,/^\[tool/p' "$root/pyproject.toml" | cksum | tr ' ' -)
if [ ! -f "$installed" ]; then
  echo "Installing torchquilt[test] into $venv" >&2
  # NVIDIA's libraries would be loaded in place of ours, so pip must not learn that torch needs them.
  sed -i -E '/^Requires-Dist: (nvidia|cuda)-/d' "$venv"/lib/*/site-packages/torch-*.dist-info/METADATA
  "$venv/bin/pip" install --quiet --no-compile --editable "$root[test]"
  touch "$installed"
fi

cuda=$venv/cuda-$(cat "$root"/tests/simulated_gpu/{build.py,cuda/*} | cksum | tr ' ' -)
if [ ! -f "$cuda/built" ]; then
  "$venv/bin/python" -P "$root/tests/simulated_gpu/build.py" "$venv/headers/nvidia/cu13/include" "$cuda"
  touch "$cuda/built"
fi
exec {lock}>&-

export PATH=$venv/bin:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
export LD_LIBRARY_PATH=$cuda${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} TRITON_LIBCUDA_PATH=$cuda
# What is tuned here must never serve a real GPU.
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$venv/inductor}
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$venv/triton}
export TORCHQUILT_CACHE_DIR=${TORCHQUILT_CACHE_DIR:-$venv/torchquilt}
export TORCHINDUCTOR_COMPILE_THREADS=1
# The packages were installed with no bytecode, and each process would compile torch's again.
export PYTHONPYCACHEPREFIX=$venv/bytecode PYTHONDONTWRITEBYTECODE=
# Seeing a GPU, transformers would fetch kernels for it from the hub, and run them.
export USE_HUB_KERNELS=NO
exec python "$@"
