#!/bin/bash
# Loads the images, offers the model cache as a claim, and installs the chart. Runs under e2e/kx.
set -euo pipefail
source "$(dirname "$0")/env.sh"

tag() { cat "$CACHE/images/$1.tag"; }

say "Loading the images"
for target in operator runtime-cpu; do
  [[ $(ctr -n k8s.io images ls -q) == *"localhost/specdecode-$target:$(tag $target)"* ]] ||
    ctr -n k8s.io images import "$CACHE/images/$target.tar" >/dev/null
done

kubectl apply -f - >/dev/null <<END
apiVersion: v1
kind: PersistentVolume
metadata: {name: model-cache}
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 10Gi}
  hostPath: {path: "$CACHE/models", type: Directory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: model-cache, namespace: default}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 10Gi}}
  storageClassName: ""
  volumeName: model-cache
END

say "Installing the chart"
logged chart helm upgrade --install specdecode "$REPO/charts/specdecode" \
  --namespace specdecode-system --create-namespace --wait --timeout 3m \
  --values "$SCRIPTS/values.yaml" --set-string "image.operatorTag=$(tag operator)" \
  --set-string "image.cpuTag=$(tag runtime-cpu)"
# Helm installs a CRD once and never upgrades it.
kubectl apply --server-side --force-conflicts -f "$REPO/crds" >/dev/null
