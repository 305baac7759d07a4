#!/bin/bash
# Checks that this machine can run the local cluster, and installs the packages that it lacks.
set -euo pipefail
source "$(dirname "$0")/env.sh"

[[ $(uname) == Linux ]] || unsupported "needs Linux"
((EUID == 0)) || unsupported "needs root"
unshare --net --mount --pid --cgroup --fork true 2>/dev/null ||
  unsupported "needs to make namespaces, which is not allowed here (an unprivileged container?)"
[[ -e /proc/sys/net/bridge ]] || modprobe br_netfilter 2>/dev/null ||
  unsupported "needs the kernel module br_netfilter"

# By program, not by package: a host with Docker has containerd under another package name.
missing=()
for need in containerd runc iptables buildah catatonit openssl mmdebstrap etcd:etcd-server \
  ip:iproute2 pgrep:procps /usr/lib/cni/bridge:containernetworking-plugins \
  /usr/share/keyrings/debian-archive-keyring.gpg:debian-archive-keyring \
  /usr/share/doc/busybox-static:busybox-static; do
  [[ -e ${need%:*} ]] || command -v "${need%:*}" >/dev/null || missing+=("${need#*:}")
done
((${#missing[@]})) || exit 0
command -v apt-get >/dev/null || unsupported "needs Debian or Ubuntu, to install ${missing[*]}"
say "Installing ${missing[*]}"
apt-get update -qq || echo "Some package lists did not update; trying with the rest." >&2
DEBIAN_FRONTEND=noninteractive logged packages \
  apt-get install -y --no-install-recommends "${missing[@]}"
