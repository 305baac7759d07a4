#!/bin/bash
# Builds $REGISTRY/specdecode-TARGET:$TAG for each of $TARGETS, with Docker or Podman.
# runtime-deepep is built only if $TARGETS names it, for the GPUs in $TORCH_CUDA_ARCH_LIST.
set -euo pipefail
cd "$(dirname "$0")/.."
registry=${REGISTRY:-localhost}
tag=${TAG:-$(sed -n 's/^appVersion: "\(.*\)"/\1/p' charts/specdecode/Chart.yaml)}

for engine in docker podman; do
  "$engine" info >/dev/null 2>&1 || continue
  for target in ${TARGETS:-operator runtime-cpu runtime-cuda}; do
    "$engine" build --target "$target" --tag "$registry/specdecode-$target:$tag" \
      ${TORCH_INDEX_URL:+--build-arg "TORCH_INDEX_URL=$TORCH_INDEX_URL"} \
      ${TORCH_CUDA_ARCH_LIST:+--build-arg "TORCH_CUDA_ARCH_LIST=$TORCH_CUDA_ARCH_LIST"} .
  done
  exit
done

if [[ -n ${REGISTRY:-}${TAG:-}${TARGETS:-} ]]; then
  echo "REGISTRY, TAG and TARGETS need Docker or Podman, and neither answers." >&2
  exit 1
fi
echo "Neither Docker nor Podman answers, so this builds only the local cluster's two images."
make --no-print-directory host install
e2e/cluster/images.sh
ls e2e/cache/images/*.tar
