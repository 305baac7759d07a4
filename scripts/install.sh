#!/bin/bash
# Makes .venv with the given Python, and installs the project into it.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1

die() { echo "$*" >&2; exit 1; }

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
  die "specdecode needs Python 3.11 or later. Name one with: make PYTHON=python3.11"
command -v "${CXX:-c++}" >/dev/null ||
  die "The CPU kernels need a C++ compiler. On Debian or Ubuntu: apt-get install g++"
[[ -x .venv/bin/pip ]] || "$python" -m venv .venv ||
  die "$python cannot make a virtual environment. On Debian or Ubuntu: apt-get install python3-venv"

echo "==> Installing specdecode into .venv"
torch=$(.venv/bin/python scripts/requirements.py torch)
if [[ -n ${TORCH_INDEX_URL:-} ]]; then
  .venv/bin/pip install --quiet --no-deps --index-url "$TORCH_INDEX_URL" "$torch"
fi
.venv/bin/pip install --quiet "$torch" --editable '.[dev]'
