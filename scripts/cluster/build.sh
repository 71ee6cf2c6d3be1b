#!/usr/bin/env bash
# Usage: build.sh STATE operator|worker [BUILDAH-BUILD-OPTION...]
# Builds that Dockerfile, pushes the image to the node's registry and prints its reference.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
(($# >= 2)) || die "usage: build.sh STATE operator|worker [BUILDAH-BUILD-OPTION...]"
STATE=$(realpath "$1") name=tokenyard-$2
[[ -f $STATE/enter && -f $STATE/registry-auth.json ]] || die "no full node is up in $STATE"

# The build has the caller's network, for pip. Only the push enters the node.
ca=${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}
"${BUILDAH[@]}" build --layers --pull-never -f "$ROOT/Dockerfile.$2" -t "localhost/$name" \
  --secret "id=ca,src=$ca" "${@:3}" "$ROOT" &>"$STATE/logs/build-$2.log" ||
  die "$(tail -n 20 "$STATE/logs/build-$2.log")"

# The tag follows the content, so pods are replaced exactly when the source has changed.
id=$("${BUILDAH[@]}" inspect --type image --format '{{.FromImageID}}' "localhost/$name")
image=$REGISTRY/$name:dev-${id:0:12}
"$STATE/enter" "${BUILDAH[@]}" push -q --tls-verify=false --authfile "$STATE/registry-auth.json" \
  --compression-level 1 "$id" "docker://$image"
echo "$image"
