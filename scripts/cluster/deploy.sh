#!/usr/bin/env bash
# Usage: deploy.sh STATE
# Builds the light image from the checkout, and installs or upgrades the chart with it.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
(($# == 1)) || die "usage: deploy.sh STATE"
STATE=$(realpath "$1")
packages=$(site_packages)
exec 9>"$STATE/deploy.lock" && flock 9

# Pods cannot write bytecode into the mount, and without it an engine takes three times as long to start.
compile_packages() {
  [[ ! $ROOT/.venv/.compiled -nt $ROOT/.venv/.installed ]] || return 0
  # Importing what an engine does takes a tenth of the time of compiling everything.
  PYTHONDONTWRITEBYTECODE='' TOKENYARD_CPU=1 "$PYTHON" &>"$STATE/logs/compile.log" -c 'import \
    tokenyard_worker.bridge.engine, tokenyard_worker.bridge.scheduler, tokenyard_worker.cpu.kernels, \
    vllm.model_executor.models.llama, vllm.v1.engine.core, vllm.v1.worker.cpu_worker' || true
  touch "$ROOT/.venv/.compiled"
}
compile_packages &

echo "Building the light image"
image=$("$HERE/build.sh" operator)
"$HERE/push.sh" "$STATE" "$image"

# The light image stands in for the worker's, with vLLM mounted from .venv. PYTHONPATH comes before the
# image's own packages, so the engine gets the version of tokenizers that vLLM needs.
cat >"$STATE/values.yaml" <<END
images: {light: "$image", worker: "$image"}
pullSecret: {name: registry, namespaces: [default, "test-*"]}
hubMirror: http://$HUB
podTemplates:
  workers:
    spec:
      volumes: [{name: vllm, hostPath: {path: "$packages", type: Directory}}]
      containers:
        - name: engine
          env: [{name: PYTHONPATH, value: /opt/vllm}]
          volumeMounts: [{name: vllm, mountPath: /opt/vllm, readOnly: true}]
END
ensure() { "$STATE/enter" kubectl create "$@" --dry-run=client -o yaml | "$STATE/enter" kubectl apply -f - >/dev/null; }
ensure namespace tokenyard
ensure secret docker-registry registry -n tokenyard --from-file ".dockerconfigjson=$STATE/registry-auth.json"
"$STATE/enter" helm upgrade --install tokenyard "$ROOT/charts/tokenyard" -n tokenyard -f "$STATE/values.yaml" >/dev/null
echo "$image" >"$STATE/image"
"$STATE/enter" kubectl rollout status deployment -n tokenyard --timeout 300s >/dev/null
wait
echo "The operator runs $image. Try: $1/enter kubectl apply -f manifests/examples/cpu.yaml"
