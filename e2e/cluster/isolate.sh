#!/bin/bash
# Gives the node a /sys and cgroups of its own, then starts it. Only start.sh runs this.
set -euo pipefail
source "$(dirname "$0")/env.sh"

mount_cgroup_v1() {
  local controller dir alias
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controller _; do
    dir=${controller#name=} dir=/sys/fs/cgroup/${dir:-unified}
    grep -q "^$dir/" "$STATE/cgroups" || continue
    mkdir "$dir"
    case $controller in
      "") mount -t cgroup2 cgroup2 "$dir" ;;
      name=*) mount -t cgroup -o "none,$controller" cgroup "$dir" ;;
      *) mount -t cgroup -o "$controller" cgroup "$dir" ;;
    esac
    if [[ $controller == *,* ]]; then
      for alias in ${controller//,/ }; do ln -s "$dir" "/sys/fs/cgroup/$alias"; done
    fi
  done </proc/self/cgroup
}

mount_cgroup_v2() {
  local controllers
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  # The root can hand controllers to the pods only once it holds no process itself.
  mkdir /sys/fs/cgroup/node
  echo $$ >/sys/fs/cgroup/node/cgroup.procs
  read -ra controllers </sys/fs/cgroup/cgroup.controllers
  echo "${controllers[@]/#/+}" >/sys/fs/cgroup/cgroup.subtree_control
}

[[ $HOME == "$STATE" && $(ip -o link | wc -l) == 1 ]] || die "run make cluster-up instead"
mount -n -t tmpfs tmpfs /run # first: mount(8) keeps its own records in /run
umount -R /sys
mount -t sysfs -o ro sysfs /sys
if has_only_cgroup_v2; then mount_cgroup_v2; else mount_cgroup_v1; fi
exec unshare --pid --fork --kill-child --mount-proc catatonit -- "$SCRIPTS/node.sh"
