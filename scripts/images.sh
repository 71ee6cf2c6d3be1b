#!/bin/sh
# Usage: REGISTRY=... images.sh PYTHON
# Builds and pushes the images with Docker or buildah. docs/images.md lists the variables.
set -eu
cd "$(dirname "$0")/.."
: "${REGISTRY:?name where to push, as in: make images REGISTRY=registry.example.com/team}"
TAG=${TAG:-$("$1" scripts/project.py version)}
if [ -z "${BUILDER:-}" ]; then
  if docker info >/dev/null 2>&1; then BUILDER=docker; else BUILDER=buildah; fi
  command -v $BUILDER >/dev/null || { echo "make images needs a running Docker engine, or buildah." >&2; exit 1; }
fi

for name in ${IMAGES:-operator worker}; do
  image=$REGISTRY/tokenyard-$name:$TAG
  if [ "$name" = worker ]; then base=${WORKER_BASE:-}; else base=${OPERATOR_BASE:-}; fi
  # shellcheck disable=SC2086 # These variables hold several words.
  $BUILDER build --file "Dockerfile.$name" --tag "$image" ${base:+--build-arg "BASE=$base"} ${BUILD_FLAGS:-} .
  $BUILDER push "$image"
done
echo "Point the chart at them: --set images.light=$REGISTRY/tokenyard-operator:$TAG" \
  "--set images.worker=$REGISTRY/tokenyard-worker:$TAG"
