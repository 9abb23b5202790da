# Sourced by the other scripts: makes .venv, installs the extras named in $1, and activates it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

venv=${TORCHQUILT_VENV:-.venv}
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
PATH="$(cd "$venv/bin" && pwd):$PATH"

stamp="$venv/installed-$1"
wanted="$PWD $(cksum < pyproject.toml)"
if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing torchquilt[$1] into $venv" >&2
  # Pinned and first, so that no other package brings a different build of torch.
  python -m pip show --quiet torch 2>/dev/null || python -m pip install --quiet "torch==${TORCH:-2.13.0}"
  python -m pip install --quiet --editable ".[$1]"
  echo "$wanted" > "$stamp"
fi
