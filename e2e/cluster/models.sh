#!/bin/bash
# Fills the pods' model cache from the host's, downloading what that lacks.
set -euo pipefail
source "$(dirname "$0")/env.sh"

POD_USER=65532
mkdir -p "$CACHE/models"
for name in HuggingFaceTB/SmolLM2-{135M,360M}-Instruct; do
  copy=$CACHE/models/models--${name/\//--}
  [[ ! -d $copy ]] || continue
  say "Fetching $name"
  snapshot=$("$REPO/.venv/bin/python" -c 'import sys
from specdecode_runtime.checkpoint.source import resolve
print(resolve(sys.argv[1]))' "hf://$name")
  # A copy, because pods write to their cache and are not root.
  rm -rf "$copy.partial"
  mkdir -p "$copy.partial/snapshots"
  cp -r "$snapshot/../../refs" "$copy.partial"
  cp -rL --reflink=auto "$snapshot" "$copy.partial/snapshots"
  mv "$copy.partial" "$copy"
done
chown -R $POD_USER:$POD_USER "$CACHE/models"
