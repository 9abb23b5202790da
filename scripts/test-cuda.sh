#!/usr/bin/env bash
# Run the CUDA tests: on a GPU if there is one, otherwise simulated. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
pytest=(-m pytest -q -m "cuda and not slow")

if ! gpu=$(nvidia-smi --query-gpu=name --format=csv,noheader 2>/dev/null); then
  echo "No GPU was found. The CUDA tests run on a simulated one." >&2
  exec scripts/simulate-gpu.sh "${pytest[@]}" --numprocesses=logical --maxprocesses=4 --dist=worksteal "$@"
fi

echo "The CUDA tests run on a GPU: $gpu" >&2
python=${PYTHON:-python3}
# A GPU machine often has torch, and no network to install another.
if ! "$python" -c "import hypothesis, pytest, torch, transformers" 2>/dev/null; then
  source scripts/setup.sh test
  python=python
fi
"$python" -c "import torch; torch.cuda.init()"  # or every test would skip
exec "$python" "${pytest[@]}" "$@"
