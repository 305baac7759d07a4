#!/bin/bash
# Serves the CPU example and streams an answer through its Service. Runs under e2e/kx.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cd "$REPO"

say "kubectl apply -f examples/smollm-cpu.yaml"
kubectl apply -f examples/smollm-cpu.yaml
kubectl wait --for=condition=Ready sdd/smollm --timeout=5m ||
  die "$(kubectl get sdd/smollm -o jsonpath='{.status.conditions[?(@.type=="Ready")].message}')"
wait_for 30 busybox wget -qO- http://smollm:8000/ready # kube-proxy follows the pod by a moment

say "Streaming from http://smollm:8000, on the $(kubectl get sdd/smollm -o jsonpath='{.status.kernels}') kernels"
.venv/bin/python examples/chat.py http://smollm:8000 "Explain in three sentences why the sky is blue."

kubectl wait --for=jsonpath='{.status.speculation.acceptLength}' sdd/smollm --timeout=1m >/dev/null
sleep 3 # one more scrape, so that the figure covers the whole answer
say "kubectl get sdd"
kubectl get sdd
cat <<END

The cluster stays up. Ask something else, or stop it:
  e2e/kx .venv/bin/python examples/chat.py http://smollm:8000 "Write a haiku about rain."
  make cluster-down
END
