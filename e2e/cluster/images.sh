#!/bin/bash
# Builds targets of the Dockerfile into e2e/cache/images/TARGET.tar, with no Docker and no
# registry. TARGET.tag holds the image's tag, which changes only when its content does.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cd "$REPO"

PYTHON_VERSION=3.11 # Debian bookworm's
BASE=localhost/python-stand-in:$PYTHON_VERSION
WHEELS=$CACHE/wheels

# In a mount namespace of its own, so that an interrupted build leaves no mount behind.
builder() {
  BUILDAH_ISOLATION=chroot unshare --mount buildah --root "$CACHE/containers" \
    --runroot "$CACHE/containers-run" "$@"
}

# Debian with python and pip on PATH, which is all that the Dockerfile asks of its base.
make_base() {
  builder inspect --type image $BASE >/dev/null 2>&1 && return
  say "Making a Python base image"
  local container
  # shellcheck disable=SC2016 # mmdebstrap expands $1
  TMPDIR=$CACHE logged base unshare --mount --pid --fork --mount-proc mmdebstrap \
    --variant=apt --include=python3,python3-venv,libpython3-dev --dpkgopt=force-unsafe-io \
    --customize-hook='chroot "$1" python3 -m venv /usr/local' bookworm "$CACHE/base.tar"
  container=$(builder from scratch)
  builder add -q "$container" "$CACHE/base.tar" / >/dev/null
  builder config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  builder commit -q --rm "$container" $BASE >/dev/null
  rm "$CACHE/base.tar"
}

# The host's pip fetches the wheels, so that its mirrors and certificates apply.
fetch_wheels() {
  local wanted pip=(.venv/bin/pip download --dest "$WHEELS" --only-binary=:all:
    --python-version "$PYTHON_VERSION")
  wanted=$(.venv/bin/python scripts/requirements.py build operator runtime && echo cmake && echo ninja)
  [[ $(cat "$WHEELS/requirements.txt" 2>/dev/null) != "$wanted" ]] || return 0
  say "Downloading the images' Python packages"
  local torch
  torch=$(.venv/bin/python scripts/requirements.py torch)
  logged wheels "${pip[@]}" --no-deps ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$torch"
  logged wheels "${pip[@]}" --find-links "$WHEELS" "$torch" -r <(echo "$wanted")
  echo "$wanted" >"$WHEELS/requirements.txt"
}

build() {
  local target=$1 out=$CACHE/images/$1 tag
  say "Building the $target image"
  logged "$target" builder build --layers --network=host --target "$target" --iidfile "$out.id" \
    --tag "localhost/specdecode-$target" --volume "$WHEELS:/wheels:ro" --build-arg BASE=$BASE \
    --build-arg PIP_NO_INDEX=1 --build-arg PIP_FIND_LINKS=/wheels .
  tag=$(cut -c8-19 "$out.id")
  [[ $(cat "$out.tag" 2>/dev/null) != "$tag" ]] || return 0
  rm -f "$out".{tag,tar}
  builder push -q "localhost/specdecode-$target" \
    "docker-archive:$out.tar:localhost/specdecode-$target:$tag"
  echo "$tag" >"$out.tag"
}

mkdir -p "$CACHE/images"
make_base
fetch_wheels
for target in operator runtime-cpu; do build $target; done
