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
    "or use a cluster of your own (see docs/chart.md):" \
    "  helm install specdecode charts/specdecode --set image.registry=YOUR_REGISTRY"
}

# birth PID: the boot and the start time, which tell a process from a later one with its pid.
birth() { echo "$(</proc/sys/kernel/random/boot_id)/$(cut -d' ' -f22 "/proc/$1/stat" 2>/dev/null)"; }

# Prints the host pid of the namespaces' init; fails if the cluster is down.
init_pid() {
  local pid born
  [[ -f $STATE/init.pid ]] && read -r pid born <"$STATE/init.pid" &&
    [[ $(birth "$pid") == "$born" ]] &&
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
