#!/bin/bash
# Starts an empty single-node Kubernetes in its own net, mount, PID, cgroup, UTS and IPC
# namespaces. Nothing links it to the host's network: e2e/kx COMMAND reaches it.
set -euo pipefail
source "$(dirname "$0")/env.sh"

# Prints the cluster's cgroup in every hierarchy: a child of the caller's own.
child_cgroups() {
  local controller path
  if has_only_cgroup_v2; then
    path=$(cut -d: -f3- /proc/self/cgroup)
    echo "/sys/fs/cgroup${path%/}/$CGROUP"
    return
  fi
  while IFS=: read -r _ controller path; do
    controller=${controller#name=} controller=/sys/fs/cgroup/${controller:-unified}
    [[ ! -d $controller ]] || echo "$controller${path%/}/$CGROUP"
  done </proc/self/cgroup
}

make_cgroups() {
  local dir file
  child_cgroups >"$STATE/cgroups"
  while read -r dir; do
    [[ ! -d $dir ]] || find "$dir" -depth -type d -delete # left by a cluster that was killed
    mkdir "$dir"
    if has_only_cgroup_v2; then
      echo +cpu +cpuset +memory +pids 2>/dev/null >"$dir/../cgroup.subtree_control" ||
        unsupported "needs systemd, or a cgroup that can delegate cpu, cpuset, memory and pids"
    elif [[ -f $dir/cpuset.mems ]]; then
      for file in cpuset.cpus cpuset.mems; do cat "$dir/../$file" >"$dir/$file"; done
    fi
  done <"$STATE/cgroups"
}

"$SCRIPTS/down.sh"
rm -rf "$STATE"
mkdir -p "$STATE/log"
touch "$STATE"/{cgroups,log/node.log}
trap '(($? == 0)) || { tail -5 "$STATE/log/node.log" >&2; "$SCRIPTS/down.sh"; }' EXIT

scope=()
if has_only_cgroup_v2 && [[ -d /run/systemd/system ]]; then
  # In v2 a cgroup that holds processes, as the caller's does, cannot hand controllers down.
  scope=(systemd-run --quiet --scope --collect --property=Delegate=yes --unit="$CGROUP-$$")
else
  make_cgroups
fi

say "Starting Kubernetes"
(
  while read -r dir; do echo "$BASHPID" >"$dir/cgroup.procs"; done <"$STATE/cgroups"
  exec "${scope[@]}" env -i HOME="$STATE" \
    setsid unshare --net --mount --cgroup --uts --ipc "$SCRIPTS/isolate.sh"
) </dev/null >"$STATE/log/node.log" 2>&1 &
launcher=$!
wait_for 30 pgrep -P "$launcher" -x catatonit
pid=$(pgrep -P "$launcher" -x catatonit)
echo "$pid $(birth "$pid")" >"$STATE/init.pid"

settled() { [[ -e $STATE/ready ]] || ! init_pid; }
wait_for 240 settled
is_up || die "The cluster did not start (logs: $STATE/log)."
