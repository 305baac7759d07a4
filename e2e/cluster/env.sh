# shellcheck shell=bash disable=SC2034
# Shared by every script of the local cluster.
REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
SCRIPTS=$REPO/e2e/cluster
STATE=$REPO/e2e/state # of the running cluster; its logs stay until the next start
CACHE=$REPO/e2e/cache # images, wheels and models, kept between clusters
TOOLS=$REPO/e2e/tools
# One name a checkout, so that two checkouts can each run a cluster.
CGROUP=specdecode-$(cksum <<<"$REPO" | cut -d' ' -f1)
export PATH=$TOOLS/bin:$PATH:/usr/sbin:/sbin
export KUBECONFIG=$STATE/admin.conf KUBECACHEDIR=$STATE/kube-cache

say() { echo "==> $*"; }
die() { printf '%s\n' "$@" >&2; exit 1; }

# unsupported REASON
unsupported() {
  die "The local cluster $1." \
    "Without it you can run the server alone:" \
    "  make install && .venv/bin/specdecode serve --model-path HuggingFaceTB/SmolLM2-360M-Instruct" \
    "or use a cluster of your own (see docs/kubernetes.md):" \
    "  helm install specdecode charts/specdecode --set image.registry=YOUR_REGISTRY"
}

# Prints the host pid of the namespaces' init; fails if the cluster is down.
# The start time is compared so that a recycled pid is never mistaken for it.
init_pid() {
  local pid started
  [[ -f $STATE/init.pid ]] && read -r pid started <"$STATE/init.pid" &&
    [[ $(cut -d' ' -f22 "/proc/$pid/stat" 2>/dev/null) == "$started" ]] &&
    [[ -e /proc/$pid/ns/mnt ]] && echo "$pid" # a zombie has no namespaces
}

is_up() { init_pid >/dev/null && [[ -e $STATE/ready ]]; }

has_only_cgroup_v2() { ! grep -qv '^0::' /proc/self/cgroup; }

# wait_for SECONDS COMMAND...
wait_for() {
  local deadline=$((SECONDS + $1)); shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "timed out: $* (logs: $STATE/log)" >&2; return 1; }
    sleep 0.3
  done
}

# logged NAME COMMAND...: shows the command's output only if it fails.
logged() {
  local log=$CACHE/$1.log; shift
  mkdir -p "$CACHE"
  "$@" >"$log" 2>&1 || { tail -n 40 "$log" >&2; die "failed: $* (log: $log)"; }
}
