#!/bin/bash
# Brings the local cluster to the state of this checkout. A running cluster is kept and updated.
set -euo pipefail
source "$(dirname "$0")/env.sh"

"$SCRIPTS/models.sh"
"$SCRIPTS/images.sh"
is_up || "$SCRIPTS/start.sh"
"$REPO/e2e/kx" "$SCRIPTS/deploy.sh"
say "The cluster is up. Try: e2e/kx kubectl get pods -A"
