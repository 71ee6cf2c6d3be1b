#!/usr/bin/env bash
# Usage: vllm-stand-in.sh
# Makes a stand-in for vllm/vllm-openai from the packages in .venv, and prints its name. It takes 10 GB.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
image=localhost/vllm-stand-in:$("$PYTHON" "$ROOT/scripts/project.py" vllm)
echo "$image"
! "${BUILDAH[@]}" inspect --type image "$image" &>/dev/null || exit 0

container=$("${BUILDAH[@]}" from --pull-never docker.io/library/python:3.11-slim)
trap '"${BUILDAH[@]}" rm "$container" >/dev/null' EXIT
"${BUILDAH[@]}" run "$container" python3 -m venv --without-pip /opt/venv
"${BUILDAH[@]}" config --env PATH=/opt/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"

# Linking into the container's own layer saves one copy of it all.
packages=$(dirname "$("${BUILDAH[@]}" mount "$container")")/diff/opt/venv/lib/python3.11/site-packages
cp -al "$(site_packages)/." "$packages" 2>/dev/null || cp -a --remove-destination "$(site_packages)/." "$packages"
rm -rf "${packages:?}"/*tokenyard*
"${BUILDAH[@]}" commit -q "$container" "$image" >/dev/null
