#!/bin/bash
# Runs the e2e tests with these pytest arguments. A cluster that was up before stays up.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cd "$REPO"

is_up || trap '"$SCRIPTS/down.sh"' EXIT
"$SCRIPTS/up.sh"
e2e/kx .venv/bin/pytest e2e "$@"
