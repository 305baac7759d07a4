#!/bin/bash
# Installs Kubernetes, Helm and Prometheus from conda-forge into e2e/tools. Needs no root.
set -euo pipefail
source "$(dirname "$0")/env.sh"

packages=(kubernetes-helm=4.2.0 prometheus=2.34.0)
[[ $(uname) != Linux ]] || packages+=(kubernetes-{server,node,client}"=1.34.3" coredns=1.8.4)

[[ $(cat "$TOOLS/installed" 2>/dev/null) != "${packages[*]}" ]] || exit 0
conda=$(command -v micromamba || command -v mamba || command -v conda) ||
  unsupported "takes Kubernetes and Helm from conda-forge: put micromamba, mamba or conda on PATH"
say "Installing ${packages[*]}"
rm -rf "$TOOLS"
logged tools "$conda" create -y -p "$TOOLS" --override-channels -c conda-forge "${packages[@]}"
echo "${packages[*]}" >"$TOOLS/installed"
